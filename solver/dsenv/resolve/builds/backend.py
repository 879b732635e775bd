"""Ask a package's build backend what else it needs, by the hooks of PEP 517 and PEP 660."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from dsenv.fetch import uv
from dsenv.util import process
from dsenv.util.files import unpack_archive
from dsenv.util.log import log

_SECONDS = 300
_NO_SERVER = "http://127.0.0.1:9"


def ask_backend(
    source: Path, subdirectory: str, tools: Sequence[Path], *, editable: bool, in_place: bool
) -> list[str] | None:
    """Return the requirements that the backend names, or None if it cannot tell before there is an environment.

    `source` is an sdist or a folder, which is copied unless `in_place`. `tools` are wheels for dsenv's own Python.
    """
    import venv

    import build

    with tempfile.TemporaryDirectory(prefix="dsenv-backend-") as name:
        scratch = Path(name)
        venv.create(scratch / "tools", symlinks=True)
        python = scratch / "tools/bin/python"
        if tools and not uv.run_uv("pip", "install", "-p", python, *uv.LOCAL_ONLY, *tools).ok:
            return None
        folder = source if in_place else _copy_of(source, scratch / "source")
        try:
            builder = build.ProjectBuilder(folder / subdirectory, str(python), partial(_run_hook, _variables(scratch)))
            return sorted(builder.get_requires_for_build("editable" if editable else "wheel"))
        except (build.BuildException, build.BuildBackendException) as error:
            log.debug("decided: the backend of %s cannot tell what it needs here: %s", source.name, error)
            return None


def _copy_of(source: Path, copy: Path) -> Path:
    if source.is_dir():
        return Path(shutil.copytree(source, copy, symlinks=True))
    return unpack_archive(source, copy)


def _variables(scratch: Path) -> dict[str, str]:
    """The answer must not depend on this machine, so a backend finds none of its programs, variables or network."""
    if git := shutil.which("git"):  # many ask it for their version
        os.symlink(git, scratch / "tools/bin/git")
    (scratch / "setuptools.cfg").write_text(f"[egg_info]\negg_base = {scratch}\n")  # and not into the user's folder
    return {
        "PATH": str(scratch / "tools/bin"),
        "HOME": str(scratch),
        "DIST_EXTRA_CONFIG": str(scratch / "setuptools.cfg"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUTF8": "1",
        "PYTHONWARNINGS": "ignore",  # they are for the package's authors
        "MATURIN_NO_INSTALL_RUST": "1",  # that comes from conda
        **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), _NO_SERVER),
    }


def _run_hook(
    variables: dict[str, str],
    cmd: Sequence[str],
    cwd: str | None = None,
    extra_environ: Mapping[str, str] | None = None,
) -> None:
    result = process.run(cmd, env={**variables, **(extra_environ or {})}, cwd=Path(cwd or "."), timeout=_SECONDS)
    if not result.ok:
        log.debug("run: %s", result.tail(5))
        raise subprocess.CalledProcessError(result.status, sys.executable)
