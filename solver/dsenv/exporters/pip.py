"""pylock.toml (PEP 751) and requirements.txt."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace
from pathlib import Path

import tomli_w
from packaging.markers import Marker
from packaging.pylock import Package, PackageArchive, PackageDirectory, PackageSdist, PackageVcs, PackageWheel, Pylock
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.exporters.exporter import Exporter
from dsenv.lock.model import DirectPackage, PypiFile
from dsenv.model.machine import PLATFORMS


def pylock(exporter: Exporter) -> str:
    _warn_of_toolchain(exporter)
    lock = exporter.lock
    packages = [_from_index(file, exporter.url(file)) for file in lock.pypi]
    packages += [_from_address(_seen_from_output(exporter, package)) for package in lock.direct]
    document = Pylock(
        lock_version=Version("1.0"),
        environments=[Marker(f"sys_platform == 'linux' and platform_machine == '{PLATFORMS[lock.target.platform]}'")],
        requires_python=SpecifierSet(f"=={lock.stack.python}.*"),
        created_by="dsenv",
        packages=packages,
    )
    return tomli_w.dumps(document.to_dict())


def requirements(exporter: Exporter) -> str:
    _warn_of_toolchain(exporter)
    lock = exporter.lock
    lines = [f"# For Python {lock.stack.python} on {lock.target.platform}. Install with --no-deps."]
    lines += [
        f"{exporter.pip_line(package)} --hash=sha256:{package.sha256}"
        for package in lock.python_packages
        if package.sha256
    ]
    unhashed = [exporter.pip_line(package) for package in lock.python_packages if not package.sha256]
    if unhashed:
        words = [word for line in unhashed for word in (line.split(" ", 1) if line.startswith("-e ") else [line])]
        command = f"pip install --no-deps {shlex.join(words)}"
        lines += ["# pip checks every hash or none, and these have none. Install them afterwards:", f"# {command}"]
        exporter.warn(f"A folder or a git commit has no hash, so pip must install it apart: {command}")
    return "\n".join(lines) + "\n"


def _warn_of_toolchain(exporter: Exporter) -> None:
    stack = exporter.lock.stack
    tools = f"Python {stack.python}, g++ {stack.gxx}"
    if stack.cuda:
        tools += f" and nvcc {stack.cuda}"
    exporter.warn(f"This holds the PyPI packages only. It needs {tools}: export those with --format explicit.")


def _from_index(file: PypiFile, url: str) -> Package:
    name, version = canonicalize_name(file.name), Version(file.version)
    hashes = {"sha256": file.sha256}
    if file.is_wheel:
        return Package(name=name, version=version, wheels=[PackageWheel(name=file.file, url=url, hashes=hashes)])
    return Package(name=name, version=version, sdist=PackageSdist(name=file.file, url=url, hashes=hashes))


def _seen_from_output(exporter: Exporter, package: DirectPackage) -> DirectPackage:
    """A pylock's paths start in its own folder. One that goes to stdout is taken to lie in the current one."""
    if not package.path:
        return package
    folder = exporter.output.parent if exporter.output else Path()
    return replace(package, path=os.path.relpath(exporter.base.resolve() / package.path, folder.resolve()))


def _from_address(package: DirectPackage) -> Package:
    name = canonicalize_name(package.name)
    subdirectory = package.subdirectory or None
    if package.git:
        vcs = PackageVcs(type="git", url=package.git, commit_id=package.commit, subdirectory=subdirectory)
        return Package(name=name, vcs=vcs)
    if package.sha256:
        hashes = {"sha256": package.sha256}
        url, path = package.url or None, package.path or None
        return Package(name=name, archive=PackageArchive(url=url, path=path, hashes=hashes, subdirectory=subdirectory))
    directory = PackageDirectory(path=package.path, editable=package.editable, subdirectory=subdirectory)
    return Package(name=name, directory=directory)
