"""dsenv itself for the lock's platform, with a Python of its own: the other machine's may be too old."""

from __future__ import annotations

import shutil
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from dsenv.errors import surroundings_error
from dsenv.exporters.own_wheel import own_files
from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.uv import install_into
from dsenv.lock.model import Lock
from dsenv.model.request import Request
from dsenv.model.requirements import USUAL_PYTHON
from dsenv.model.wheel_tags import uv_platform
from dsenv.resolve.uv.query import Query
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.toolchain import python_spec
from dsenv.util.threads import in_parallel

_OLDEST_PYTHON = Version("3.10")
_LAUNCHER = """\
#!/bin/sh
exec "$(dirname "$(readlink -f "$0")")/python/bin/python" -I -m dsenv "$@"
"""


def assemble(root: Path, lock: Lock, downloads: DownloadCache) -> None:
    """Put dsenv and a Python into `root`, which can then be moved. The program is `root/dsenv`."""
    python = Version(lock.stack.python) if Version(lock.stack.python) >= _OLDEST_PYTHON else USUAL_PYTHON
    packages = root / f"python/lib/python{python}/site-packages"
    _add_python(root / "python", python, lock, downloads)
    _add_dependencies(packages, python, lock, downloads)
    for name, content in own_files().items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_bytes(content)
    (root / "dsenv").write_text(_LAUNCHER)
    (root / "dsenv").chmod(0o755)


def _add_python(folder: Path, python: Version, lock: Lock, downloads: DownloadCache) -> None:
    # Python finds its library from where it lies. The prefix is a fixed one, so that no path of ours travels.
    install_from_conda_forge(
        downloads, lock.target.platform, [python_spec(python)], lock.target.glibc, folder, Path("/opt/dsenv")
    )
    for unneeded in ("conda-meta", "include", "man", "share/man", "share/terminfo", "compiler_compat"):
        shutil.rmtree(folder / unneeded, ignore_errors=True)
    for link in folder.rglob("*"):
        if link.is_symlink() and not link.exists():
            link.unlink()


def _add_dependencies(packages: Path, python: Version, lock: Lock, downloads: DownloadCache) -> None:
    """Install dsenv's dependencies, in the versions that run here where the platform has them."""
    running = {found.name: found.version for found in metadata.distributions()}
    resolver = PypiResolver(downloads, lock.target, Request())
    resolution = resolver.resolve(
        Query(python, metadata.requires("dsenv") or [], prefer=running, only_wheels=[":all:"])
    )
    files = [package.file for package in resolution.values() if package.file]
    wheels = in_parallel(lambda file: downloads.fetch(file.url, file.name, resolver.indexes.sha256(file)), files)
    platform = uv_platform(lock.target.platform, lock.target.glibc)
    result = install_into(packages, wheels, str(python), platform, "--no-cache", "--no-installer-metadata")
    if not result.ok:
        raise surroundings_error("install-failed", f"uv could not install dsenv's own dependencies:\n{result.tail()}")
    for script in packages.glob("bin/*"):
        if script.name != "uv":  # the others name this machine's Python
            script.unlink()
