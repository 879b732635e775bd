"""Source trees from git, kept by commit."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit, urlunsplit

from dsenv.errors import InputError, SurroundingsError
from dsenv.fetch.site import without_credentials
from dsenv.util import process
from dsenv.util.files import cache_dir

_COMMIT = r"[0-9a-f]{40}|[0-9a-f]{64}"


@dataclass(frozen=True)
class GitUrl:
    """pip's `git+URL@REF#subdirectory=DIR`."""

    url: str
    ref: str = ""
    subdirectory: str = ""

    @classmethod
    def parse(cls, text: str) -> GitUrl:
        parts = urlsplit(text.removeprefix("git+"))
        path, _, ref = parts.path.partition("@")
        if parts.scheme not in ("https", "http", "ssh", "git", "file") or ref.startswith("-"):
            raise InputError(
                "bad-requirement", f"{text} is not a git address such as git+https://example.org/a.git@v1."
            )
        subdirectory = parse_qs(parts.fragment).get("subdirectory", [""])[0]
        return cls(urlunsplit((parts.scheme, parts.netloc, path, "", "")), unquote(ref), subdirectory)

    def __str__(self) -> str:
        fragment = f"#subdirectory={self.subdirectory}" if self.subdirectory else ""
        return f"git+{self.url}{'@' if self.ref else ''}{self.ref}{fragment}"


def cache_name(url: str) -> str:
    return hashlib.sha256(without_credentials(url).encode()).hexdigest()[:16]


def checkout(url: str, ref: str = "", *, offline: bool = False) -> tuple[Path, str]:
    """The tree at `ref` (default: the remote's HEAD), with submodules, and its commit id. Do not write in it."""
    from filelock import FileLock

    root = cache_dir() / "git" / cache_name(url)
    root.mkdir(parents=True, exist_ok=True)
    os.utime(root)  # pruning goes by last use
    with FileLock(root / "lock"):
        if re.fullmatch(_COMMIT, ref) and _is_clean(root / ref, ref):
            return root / ref, ref
        if offline:
            raise SurroundingsError("offline", f"{url} is needed and is not in the cache.", "Run without --offline.")
        draft = root / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        _must(draft, url, "init", "--quiet")
        _must(draft, url, "remote", "add", "--", "origin", url)
        if _git(draft, "fetch", "--depth=1", "--", "origin", ref or "HEAD").ok:
            wanted = "FETCH_HEAD"
        else:  # a short id, or a server that hands out only branches
            _must(draft, url, "fetch", "--tags", "origin")
            wanted = ref
        found = _git(draft, "rev-parse", "--verify", "--quiet", f"{wanted}^{{commit}}")
        if not found.ok:
            raise InputError("unknown-git-ref", f"{url} has no branch, tag or commit {ref or 'HEAD'}.")
        commit = found.stdout.strip()
        _must(draft, url, "checkout", "--quiet", "--detach", commit)
        _must(draft, url, "submodule", "update", "--init", "--recursive")
        _must(draft, url, "remote", "set-url", "--", "origin", without_credentials(url))
        if not _is_clean(root / commit, commit):
            shutil.rmtree(root / commit, ignore_errors=True)
            draft.rename(root / commit)
        shutil.rmtree(draft, ignore_errors=True)
        return root / commit, commit


def _is_clean(tree: Path, commit: str) -> bool:
    if not (tree / ".git").exists() or _git(tree, "rev-parse", "HEAD").stdout.strip() != commit:
        return False
    status = _git(tree, "status", "--porcelain", "--ignored")
    return status.ok and not status.stdout


def _git(folder: Path, *arguments: str) -> process.Result:
    # Inside a git hook, these would point every command at the user's own repository.
    own = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in own} | {"GIT_TERMINAL_PROMPT": "0"}
    return process.run(["git", *arguments], cwd=folder, env=env, timeout=1800, hold_locks=False)


def _must(folder: Path, url: str, *arguments: str) -> None:
    result = _git(folder, *arguments)
    if not result.ok:
        hint = "git's own credential helpers, ssh keys and url.insteadOf settings apply."
        raise SurroundingsError("git-failed", f"Cannot fetch {url} with git:\n{result.tail(5)}", hint)
