"""Run the uv that was installed with dsenv, with dsenv's settings only."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from dsenv.errors import SurroundingsError
from dsenv.util import process
from dsenv.util.files import cache_dir

LOCAL_ONLY = ("--no-deps", "--no-index", "--offline")
# Settings about how to connect and link. The others would change what is resolved or installed.
_KEPT = re.compile(r"UV_(HTTP_\w+|CONCURRENT_\w+|LINK_MODE|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST)")
_UNPACKED = "uv/wheels-v*/url/*/*/*"  # links to the unpacked copies
_ASKING = threading.Lock()


def run_uv(
    *arguments: str | Path,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    config: Path | None = None,
    launcher: tuple[str, ...] = (),
) -> process.Result:
    from uv import find_uv_bin

    inherited = {
        name: value
        for name, value in os.environ.items()
        # DS_BUILD_* would make DeepSpeed's setup.py compile ops, or change its version.
        # Symbolic links would tie an environment to the cache.
        if (_KEPT.fullmatch(name) and value != "symlink")
        or not name.startswith(("UV_", "DS_BUILD_", "PYTHONPATH", "PYTHONHOME"))
    }
    own = {"UV_CACHE_DIR": str(cache_dir() / "uv"), "UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1"}
    settings: list[str | Path] = ["--config-file", config] if config else ["--no-config"]
    command = [*launcher, find_uv_bin(), "--color", "never", *settings, *arguments]
    return process.run(command, env=inherited | own | dict(env or {}), cwd=cwd, stdin=stdin)


def install_into(folder: Path, wheels: Iterable[Path], python: str, platform: str, *options: str) -> process.Result:
    """Install local wheels for a Python that need not be here."""
    target = ("--python-version", python, "--python-platform", platform, "--target", folder)
    return run_uv("pip", "install", "-p", sys.executable, *target, *LOCAL_ONLY, *options, *wheels)


def unpacked_wheels() -> set[str]:
    """NAME-VERSION-TAGS of each local wheel whose files are in uv's cache."""
    return {f"{link.parent.name}-{link.name}" for link in cache_dir().glob(_UNPACKED) if link.is_dir()}


def forget_missing_archives() -> None:
    """uv fails on a local wheel whose unpacked copy was pruned, instead of unpacking it again."""
    for link in cache_dir().glob(_UNPACKED):
        if link.is_symlink() and not link.exists():
            link.with_name(f"{link.name}.rev").unlink(missing_ok=True)
            link.unlink(missing_ok=True)


def _ask(pattern: str, variable: str, stdin: str, *arguments: str) -> str:
    # Download threads all ask at once, and the sysconfig that finds uv is not safe to start from several.
    with _ASKING:
        return _answer(pattern, variable, stdin, *arguments)


@cache
def _answer(pattern: str, variable: str, stdin: str, *arguments: str) -> str:
    result = run_uv("pip", "compile", "-", "--offline", "--no-cache", "-p", sys.executable, *arguments, stdin=stdin)
    found = re.search(pattern, result.stdout + result.stderr)
    if not found:
        raise SurroundingsError("no-index-url", "uv did not say where its default index is.", f"Set {variable}.")
    return found[1]


def default_index_url() -> str:
    return _ask(r"--index-url (\S+)", "DSENV_INDEX_URL", "", "--emit-index-url", "--no-header")


def default_torch_index_url() -> str:
    """uv shows this address only in its log; offline, it contacts nothing."""
    return _ask(r"(https://\S+)/cpu/torch/", "DSENV_TORCH_INDEX_URL", "torch", "--torch-backend", "cpu", "-v")
