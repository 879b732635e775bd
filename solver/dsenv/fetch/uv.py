"""Run the uv that was installed with dsenv, with dsenv's settings only."""

from __future__ import annotations

import atexit
import logging
import math
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from dsenv.errors import SurroundingsError
from dsenv.fetch import query_cache
from dsenv.fetch.waiting import timeout
from dsenv.util import process
from dsenv.util.files import cache_part
from dsenv.util.log import log

LOCAL_ONLY = ("--no-deps", "--no-index", "--offline")
# Settings about how to connect and link. The others would change what is resolved or installed.
_HARMLESS_SETTING = re.compile(
    r"UV_(HTTP_\w+|CONCURRENT_\w+|LINK_MODE|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|CREDENTIALS_DIR)"
)
# DS_BUILD_* would make DeepSpeed's setup.py compile ops, or change its version.
_HARMFUL_PREFIXES = ("UV_", "DS_BUILD_", "PYTHONPATH", "PYTHONHOME")
_DEBUG_LINE = re.compile(r"(?m)^DEBUG (.*)\n")
# Download threads all ask for the default index at once, and the sysconfig that finds uv is not thread-safe.
_ASKING = threading.Lock()


def uv_cache_dir() -> Path:
    """Return the folder of uv's cache. What is inside is uv's own business."""
    return cache_part("uv")


@cache
def passing_cache_dir() -> Path:
    """Return a cache for uv that only this user can read, and that ends with this process.

    uv stores the addresses that it has asked, and a token in a path or a query is a part of those.
    """
    folder = tempfile.mkdtemp(prefix="dsenv-uv-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def uv_identity() -> str:
    """Return what tells this uv from any other."""
    from uv import find_uv_bin

    stat = os.stat(find_uv_bin())
    return f"{find_uv_bin()} {stat.st_size} {stat.st_mtime_ns}"


def run_uv(
    *arguments: str | Path,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    config: Path | None = None,
    launcher: tuple[str, ...] = (),
) -> process.ProcessResult:
    """Run uv with the settings file `config`, or none. `launcher` is put before the command, and `env` is added."""
    from uv import find_uv_bin

    variables = {name: value for name, value in os.environ.items() if _is_inherited(name, value)}
    variables |= {"UV_CACHE_DIR": str(uv_cache_dir()), "UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1"}
    variables |= env or {}
    settings: list[str | Path] = ["--config-file", config] if config else ["--no-config"]
    command = [*launcher, find_uv_bin(), "--color", "never", *settings, *arguments]
    return process.run(command, env=variables, cwd=cwd, stdin=stdin)


def run_uv_online(*arguments: str | Path, env: Mapping[str, str], cwd: Path, config: Path) -> process.ProcessResult:
    """Do as `run_uv` does, for a command that asks the indexes. Under -v, uv's own requests are logged too."""
    if os.environ.get("DSENV_HTTP_TIMEOUT"):
        env = {**env, "UV_HTTP_TIMEOUT": str(math.ceil(timeout()))}
    if not log.isEnabledFor(logging.DEBUG):
        return run_uv(*arguments, env=env, cwd=cwd, config=config)
    result = run_uv(*arguments, env={**env, "RUST_LOG": "uv_client::cached_client=debug"}, cwd=cwd, config=config)
    for line in _DEBUG_LINE.findall(result.stderr):
        if line.startswith("Sending"):
            log.debug("request: by uv: %s", line)
    return replace(result, stderr=_DEBUG_LINE.sub("", result.stderr))


def _is_inherited(name: str, value: str) -> bool:
    if _HARMLESS_SETTING.fullmatch(name):
        return value != "symlink"  # symbolic links would tie an environment to the cache
    return not name.startswith(_HARMFUL_PREFIXES)


def install_into(
    folder: Path, wheels: Iterable[Path], python: str, platform: str, *options: str
) -> process.ProcessResult:
    """Install local wheels into a folder, for a Python that need not be here."""
    target = ("--python-version", python, "--python-platform", platform, "--target", folder)
    return run_uv("pip", "install", "-p", sys.executable, *target, *LOCAL_ONLY, *options, *wheels)


def forget_packages(names: Collection[str]) -> None:
    """Have uv drop its unpacked copies of every release of these packages. Environments keep their own hard links."""
    if names:  # without a name, uv would drop everything
        run_uv("cache", "clean", "--", *sorted(names))


def default_index_url() -> str:
    with _ASKING:
        return _ask_uv(r"--index-url (\S+)", "DSENV_INDEX_URL", "", "--emit-index-url", "--no-header")


def default_torch_index_url() -> str:
    """uv shows this address only in its log. It runs offline, and contacts nothing."""
    with _ASKING:
        return _ask_uv(r"(https://\S+)/cpu/torch/", "DSENV_TORCH_INDEX_URL", "torch", "--torch-backend", "cpu", "-v")


@cache
def _ask_uv(pattern: str, variable: str, requirements: str, *options: str) -> str:
    """Resolve `requirements` offline, and return the address that `pattern` finds in uv's output."""

    def ask() -> str:
        command = ("pip", "compile", "-", "--offline", "--no-cache", "-p", sys.executable, *options)
        found = re.search(pattern, run_uv(*command, stdin=requirements).output)
        if not found:
            raise SurroundingsError("no-index-url", "uv did not say where its default index is.", f"Set {variable}.")
        return found[1]

    return str(query_cache.cached((uv_identity(), pattern), query_cache.FOREVER, ask))
