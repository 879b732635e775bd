"""Work out what each resolved package needs of the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.model.requirements import marker_applies
from dsenv.resolve.uv.resolution import Resolution
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.util.graph import reachable
from dsenv.util.threads import in_parallel


def declared_requirements(
    resolver: PypiResolver, resolution: Resolution, python: Version
) -> dict[str, list[Requirement]]:
    """Return everything that each package declares, including what only its extras need."""
    declared = in_parallel(lambda package: resolver.requirements_of(package, python), resolution.values())
    return dict(zip(resolution, declared, strict=True))


def active_needs(
    declared: dict[str, list[Requirement]], roots: Iterable[Requirement], platform: str, python: Version
) -> dict[str, tuple[Requirement, ...]]:
    """Return the requirements that apply to each package, given the extras that `roots` and the others ask for."""

    @cache
    def applying(name: str, extra: str) -> list[Requirement]:
        needs = [need for need in declared.get(name, ()) if need.name in declared]
        return [need for need in needs if marker_applies(need.marker, platform, python, extra)]

    starts = [*((name, "") for name in declared), *_extras_asked_by(roots)]
    active: dict[str, list[Requirement]] = {name: [] for name in declared}
    for name, extra in sorted(reachable(starts, lambda node: _extras_asked_by(applying(*node)))):
        for need in applying(name, extra):
            if need.name != name and need not in active[name]:
                active[name].append(need)
    return {name: tuple(needs) for name, needs in active.items()}


def _extras_asked_by(requirements: Iterable[Requirement]) -> Iterator[tuple[str, str]]:
    for requirement in requirements:
        for extra in requirement.extras:
            yield requirement.name, canonicalize_name(extra)
