"""Work out what each resolved package needs of the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.model.requirements import marker_applies, without_marker_and_address
from dsenv.resolve.pypi import PypiResolver
from dsenv.resolve.resolution import Resolution
from dsenv.util.threads import in_parallel


def declared_requirements(
    resolver: PypiResolver, resolution: Resolution, python: Version
) -> dict[str, list[Requirement]]:
    """Return everything that each package declares, including what only its extras need."""
    declared = in_parallel(lambda package: resolver.requirements_of(package, python), resolution.values())
    return dict(zip(resolution, declared, strict=True))


def active_needs(
    declared: dict[str, list[Requirement]], roots: Iterable[Requirement], platform: str, python: Version
) -> dict[str, tuple[str, ...]]:
    """Return the requirements that apply to each package, given the extras that `roots` and the others ask for."""
    needs: dict[str, set[str]] = defaultdict(set)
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
        needs[name].update(without_marker_and_address(need) for need in applying if need.name != name)
        waiting += _extras_asked_by(applying)
    return {name: tuple(sorted(needs[name])) for name in declared}


def _extras_asked_by(requirements: Iterable[Requirement]) -> Iterator[tuple[str, str]]:
    for requirement in requirements:
        for extra in requirement.extras:
            yield requirement.name, canonicalize_name(extra)
