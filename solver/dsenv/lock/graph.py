"""Follow what a lock's packages need of each other."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from typing import Literal

from packaging.utils import canonicalize_name

from dsenv.lock.model import CondaFile, Lock, LockedFile, own_folders
from dsenv.util.graph import reachable

Kind = Literal["pypi", "conda"]
Key = tuple[Kind, str]


def key_of(package: LockedFile) -> Key:
    return "conda" if isinstance(package, CondaFile) else "pypi", package.name


def packages_of(lock: Lock) -> dict[Key, LockedFile]:
    """Return the packages that are installed."""
    packages: list[LockedFile] = [*lock.python_packages, *lock.conda]
    return {key_of(package): package for package in packages}


def provider(packages: Container[Key], kind: Kind, name: str) -> Key | None:
    """Return the package that stands for a name. conda may have met a requirement on one of PyPI's packages."""
    options: list[Key] = [(kind, name)]
    if kind == "pypi":
        options += [("conda", name), ("conda", name.replace("-", "_")), ("conda", name.replace("-", "."))]
    return next((option for option in options if option in packages), None)


def links_from(package: LockedFile, packages: Container[Key]) -> Iterator[tuple[Kind, str, Key | None]]:
    """Yield each of a package's requirements, after its kind, and with the package that is there for it, if any."""
    for need in package.links.needs:
        yield key_of(package)[0], need, provider(packages, key_of(package)[0], name_in(need))
    for need in package.links.native:
        yield "conda", need, provider(packages, "conda", name_in(need))


def name_in(link: str) -> str:
    """Return the package that a requirement or a conda spec on a package's line is about."""
    return re.split(r"[^\w.+-]", link, maxsplit=1)[0]


def asked_for(lock: Lock) -> dict[Key, tuple[str, ...]]:
    """Return the user's requirements on each package. Those of a folder that is installed in place count too."""
    packages = packages_of(lock)
    asked = {key: package.links.asked for key, package in packages.items() if package.links.asked}
    for folder in own_folders(lock):
        for kind, need, key in links_from(folder, packages):
            if folder.editable and key and kind == "pypi" and need not in asked.get(key, ()):
                asked[key] = (*asked.get(key, ()), need)
    return asked


def with_needs(lock: Lock, names: Iterable[str]) -> set[str]:
    """Return these Python packages, and all that they need, directly or not."""
    needs = {package.name: package.links.needs for package in lock.python_packages}
    return reachable(names, lambda name: [canonicalize_name(name_in(need)) for need in needs.get(name, ())])
