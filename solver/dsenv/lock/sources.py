"""A package's source is part of its identity: anyone can put a namesake on PyPI or conda-forge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from dsenv.errors import NoFitError
from dsenv.lock.graph import name_in
from dsenv.lock.model import CondaFile, DirectPackage, Lock, LockedFile, Locks, is_private
from dsenv.model.request import FIND_LINKS, PYPI, PYTORCH
from dsenv.util.text import bullet_list

SOURCE_CHANGED = "source-changed"
MOST_LISTED = 10
Role = tuple[str, str]  # "conda", "pypi" or "for PACKAGE" for a build's tool, and the package's name


@dataclass(frozen=True)
class Move:
    old: LockedFile
    new: LockedFile


def require_same_sources(before: Locks, after: Locks) -> None:
    """Refuse locks in which a package comes from elsewhere, unless their solve was allowed to move it.

    A package that an environment did not have keeps the private source that it has in another.
    """
    moves: list[Move] = []
    for name, lock in after.items():
        own = before.get(name)
        moves += _moves(own, [other for other in before.values() if other is not own], lock)
    if moves:
        lines = [
            f"{move.old.name} is locked from {place_of(move.old)}, and would now come from {place_of(move.new)}"
            for move in moves
        ]
        listed = bullet_list(list(dict.fromkeys(lines))[:MOST_LISTED])
        message = f"A package of the same name elsewhere may be a stranger's. Nothing was changed:{listed}"
        raise NoFitError(SOURCE_CHANGED, message, source_hint([move.old for move in moves]))


def _moves(own: Lock | None, others: Sequence[Lock], new: Lock) -> Iterator[Move]:
    old: dict[Role, LockedFile] = {}
    for other in others:
        old |= {role: package for role, package in by_role(other).items() if _is_users_choice(package)}
    old |= by_role(own) if own else {}
    for (kind, name), package in by_role(new).items():
        earlier = old.get((kind, name))
        if earlier is None and kind != "conda":  # it may have had another role
            namesakes = (entry for role, entry in old.items() if role[1] == name and role[0] != "conda")
            earlier = next(filter(_is_users_choice, namesakes), None)
        if earlier and _has_moved(earlier, package):
            names = (name, place_of(earlier), place_of(package))
            if new.released.isdisjoint(map(canonicalize_name, names)):
                yield Move(earlier, package)


def by_role(lock: Lock) -> dict[Role, LockedFile]:
    """Return every package. conda's build of a Python package stands in for PyPI's."""
    found: dict[Role, LockedFile] = {("conda", file.name): file for file in lock.conda}
    for file in lock.conda:
        if "python" in map(name_in, file.links.needs):
            found["pypi", canonicalize_name(file.name)] = file
    found |= {(f"for {recipe.package}", tool.name): tool for recipe in lock.recipes for tool in recipe.tools}
    return found | {("pypi", package.name): package for package in lock.python_packages}


def place_of(package: LockedFile) -> str:
    """Return a package's source. A new commit at one address is no new source."""
    if isinstance(package, DirectPackage):
        return package.git or package.url or package.path
    return package.source


def _is_users_choice(package: LockedFile) -> bool:
    return isinstance(package, DirectPackage) or is_private(package.source)


def _has_moved(old: LockedFile, new: LockedFile) -> bool:
    """The very same file is no stranger's, and the stack decides among the sources that dsenv picks itself."""
    if place_of(old) == place_of(new) or (old.sha256 and old.sha256 == new.sha256):
        return False
    return (_is_users_choice(old) or _is_users_choice(new)) and not new.source.startswith(f"{PYTORCH}/")


def source_hint(packages: Sequence[LockedFile]) -> str:
    """Say how to keep these packages where they were, and how to let them go."""
    first = packages[0]
    if isinstance(first, DirectPackage):
        stay = "To keep it, leave its address among your requirements."
    elif isinstance(first, CondaFile):
        stay = f'To keep it there, ask for "{first.channel}::{first.name}".'
    elif first.index == PYPI:
        stay = "To keep it, use the indexes that the lock was solved with: --index-url URL."
    elif first.index == FIND_LINKS:
        stay = "To keep it there, name the place with --find-links, and pin a release that is there."
    else:
        stay = f"To keep it there, see that the index has it, and give its address: --index {first.index}=URL."
    names = {package.name for package in packages}
    if len(names) > 3:
        names = {package.name if isinstance(package, DirectPackage) else package.source for package in packages}
    flags = " ".join(f"--change-source {name}" for name in sorted(names))
    return f"{stay} To move it on purpose, give {flags} to `dsenv solve`, `add` or `remove`."
