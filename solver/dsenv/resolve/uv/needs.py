"""Work out what each resolved package needs of the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.model.requirements import marker_applies
from dsenv.resolve.uv.resolution import Resolution
from dsenv.resolve.uv.resolver import PypiResolver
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
    needs: dict[str, list[Requirement]] = defaultdict(list)
    waiting = [(name, "") for name in declared] + list(_extras_asked_by(roots))
    done = set()
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) in done:
            continue
        done.add((name, extra))
        applying = [
            need
            for need in declared.get(name, ())
            if need.name in declared and marker_applies(need.marker, platform, python, extra)
        ]
        needs[name] += [need for need in applying if need.name != name and need not in needs[name]]
        waiting += _extras_asked_by(applying)
    return {name: tuple(needs[name]) for name in declared}


def _extras_asked_by(requirements: Iterable[Requirement]) -> Iterator[tuple[str, str]]:
    for requirement in requirements:
        for extra in requirement.extras:
            yield requirement.name, canonicalize_name(extra)
