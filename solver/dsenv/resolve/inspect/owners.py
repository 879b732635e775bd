"""Find which package has a module. A name that merely looks right may be a stranger's, so nothing is guessed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from packaging.requirements import Requirement

from dsenv.errors import DsenvError
from dsenv.model.requirements import squeezed
from dsenv.resolve.answer import Answer
from dsenv.resolve.uv.releases import list_releases

_MOST_NOTED = 40


def providers(answer: Answer) -> dict[str, str]:
    """Return the package of each top-level module. That of an sdist is known only by its name."""
    owners = answer.problem.table.packages.owners
    unread = {*answer.from_conda, *(answer.resolution.keys() - answer.wheels.keys())}
    by_name = {squeezed(name): name for name in unread}
    found = {
        module: by_name[squeezed(module)] for module in answer.problem.project.needed if squeezed(module) in by_name
    }
    found |= {module: owner.name for module in owners for owner in owners[module] if owner.name in unread}
    for package in answer.resolution.values():
        if package.entry.is_direct and not package.entry.directory and answer.problem.project.needed:
            found |= dict.fromkeys(answer.resolver.modules_at_address(package), package.name)
    for name in sorted(answer.wheels, key=lambda name: (name in answer.asked, name)):
        found |= dict.fromkeys(answer.resolver.indexes.read_wheel(answer.wheels[name]).modules, name)
    return found


def sure_owner(answer: Answer, module: str) -> Requirement | None:
    """Return a package that is not in the answer, and that the project, the table or a locked package names for it."""
    in_table = answer.problem.table.packages.owners.get(module, ())
    noted = [wanted.name for wanted in answer.problem.project.noted]
    if in_table:
        return next((owner for owner in in_table if owner.name in noted), in_table[0])
    candidates = dict.fromkeys((*_alike(module, noted), *_alike(module, _in_extras(answer)), *noted[:_MOST_NOTED]))
    for name in candidates:
        if name not in answer.resolution and _has_module(answer, name, module, is_noted=name in noted):
            return Requirement(name)
    return None


def _in_extras(answer: Answer) -> list[str]:
    return sorted({need.name for needs in answer.declared.values() for need in needs if not need.url})


def _alike(module: str, names: list[str]) -> Iterator[str]:
    yield from (name for name in names if squeezed(name) == squeezed(module))
    yield from (name for name in names if squeezed(module) in squeezed(name))


def _has_module(answer: Answer, name: str, module: str, *, is_noted: bool) -> bool:
    """A package without wheels counts only if the project itself names it, and under the module's name."""
    indexes = answer.resolver.indexes
    with suppress(DsenvError):
        releases = list_releases(indexes, answer.problem, name, answer.stack["python"].version)
        if wheels := [release.wheel for release in releases if release.wheel]:
            return module in indexes.read_wheel(wheels[-1]).modules
        return bool(releases) and is_noted and squeezed(name) == squeezed(module)
    return False
