"""Source trees from git, kept in the cache by commit."""

from __future__ import annotations

import math
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit, urlunsplit

from dsenv.errors import InputError, SurroundingsError
from dsenv.fetch.urls import fragment_options, without_credentials
from dsenv.fetch.waiting import timeout
from dsenv.util import process
from dsenv.util.files import cache_dir, text_digest

_COMMIT = r"[0-9a-f]{40}|[0-9a-f]{64}"
# Inside a git hook, these would point every command at the user's own repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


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
            message = f"{text} is not a git address such as git+https://example.org/a.git@v1."
            raise InputError("bad-requirement", message)
        url = urlunsplit((parts.scheme, parts.netloc, path, "", ""))
        return cls(url, unquote(ref), fragment_options(parts.fragment).get("subdirectory", ""))

    def __str__(self) -> str:
        ref = f"@{self.ref}" if self.ref else ""
        fragment = f"#subdirectory={self.subdirectory}" if self.subdirectory else ""
        return f"git+{self.url}{ref}{fragment}"


def cache_name(url: str) -> str:
    """Return the name of the repository's folder in the cache."""
    return text_digest(without_credentials(url))[:16]


def checkout(url: str, ref: str = "", *, offline: bool = False) -> Path:
    """Return the tree at `ref`, or at the remote's HEAD, with its submodules. Do not write in it."""
    from filelock import FileLock

    root = cache_dir() / "git" / cache_name(url)
    root.mkdir(parents=True, exist_ok=True)
    os.utime(root)  # pruning goes by last use
    with FileLock(root / "lock"):
        if re.fullmatch(_COMMIT, ref) and _is_clean(root / ref, ref):
            return root / ref
        if offline:
            raise SurroundingsError("offline", f"{url} is needed and is not in the cache.", "Run without --offline.")
        draft = root / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        commit = _clone(url, ref, draft)
        if not _is_clean(root / commit, commit):
            shutil.rmtree(root / commit, ignore_errors=True)
            draft.rename(root / commit)
        shutil.rmtree(draft, ignore_errors=True)
        return root / commit


def _clone(url: str, ref: str, folder: Path) -> str:
    """Check `ref` out into a new folder, and return its commit id."""

    def git(*arguments: str) -> None:
        result = run_git(folder, *arguments, url=url)
        if not result.ok:
            hint = "git's own credential helpers, ssh keys and url.insteadOf settings apply."
            raise SurroundingsError("git-failed", f"Cannot fetch {url} with git:\n{result.tail(5)}", hint)

    folder.mkdir()
    git("init", "--quiet")
    git("remote", "add", "--", "origin", without_credentials(url))
    if run_git(folder, "fetch", "--depth=1", "--", "origin", ref or "HEAD", url=url).ok:
        wanted = ["FETCH_HEAD"]
    else:  # a short id, or a server that hands out only branches
        git("fetch", "--tags", "origin")
        wanted = [ref, f"origin/{ref}"]
    found = [run_git(folder, "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}").stdout for name in wanted]
    commit = next(filter(None, found), "").strip()
    if not commit:
        raise InputError("unknown-git-ref", f"{url} has no branch, tag or commit {ref or 'HEAD'}.")
    git("checkout", "--quiet", "--detach", commit)
    git("submodule", "update", "--init", "--recursive")
    git("remote", "remove", "origin")  # its path may be a secret too
    (folder / ".git/FETCH_HEAD").unlink(missing_ok=True)
    return commit


def _is_clean(tree: Path, commit: str) -> bool:
    """Return whether the tree is at `commit`, with no file changed or added."""
    if not (tree / ".git").exists() or run_git(tree, "rev-parse", "HEAD").stdout.strip() != commit:
        return False
    status = run_git(tree, "status", "--porcelain", "--ignored")
    return status.ok and not status.stdout


def git_variables(urls: Iterable[str]) -> dict[str, str]:
    """Return the variables that give git the time-out, and the logins in `urls`. Its arguments are open to anyone."""
    variables = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": str(math.ceil(timeout()))}
    settings = []
    for parts in map(urlsplit, urls):
        if parts.username and parts.scheme in ("http", "https"):
            name = f"DSENV_GIT_LOGIN_{len(variables)}"
            variables[name] = f"username={unquote(parts.username)}\npassword={unquote(parts.password or '')}"
            key = f"credential.{parts.scheme}://{parts.netloc.rpartition('@')[2]}.helper"
            # A token may stand alone as the user, or the user's own helper may know the password.
            if parts.password:
                settings.append(f"'{key}='")
            settings.append(f"""'{key}=!f() {{ printf "%s\\n" "${name}"; }}; f'""")
    if settings:
        variables["GIT_CONFIG_PARAMETERS"] = " ".join([os.environ.get("GIT_CONFIG_PARAMETERS", ""), *settings]).strip()
    return variables


def run_git(folder: Path, *arguments: str, url: str = "") -> process.ProcessResult:
    env = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    env |= {"GIT_TERMINAL_PROMPT": "0", **git_variables([url])}
    return process.run(["git", *arguments], cwd=folder, env=env, timeout=1800, hold_locks=False)
