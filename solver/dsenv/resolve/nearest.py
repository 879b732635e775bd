"""Find the nearest pins that would work in place of the user's own. Each is tried before it is named."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.requirements import name_with_extras, parse_requirement, without_local
from dsenv.resolve.answer import Answer
from dsenv.resolve.ask import Asker
from dsenv.resolve.facts import Clash, Fault, Strength
from dsenv.resolve.inspect.faults import faults_of

_STEPS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)  # the places that are tried, in each direction


def pins_without_fault(asker: Asker, answer: Answer, fault: Fault) -> Iterator[str]:
    """Yield a pin for each package that the user could move alone."""
    if not isinstance(fault, Clash):
        return
    pinned = {limit.name for limit in asker.problem.request.limits if limit.specifier}
    staying = {name: str(version) for name, version in answer.versions.items() if name in answer.resolution}
    asker = replace(asker, queries=replace(asker.queries, prefer=staying))
    for party in fault.cases[0].parties:
        if party.name in pinned:
            yield from _either_way(asker, answer, fault, party.name)


def _either_way(asker: Asker, answer: Answer, clash: Clash, name: str) -> Iterator[str]:
    """Yield the nearest newer pin without the fault, and the nearest older."""

    def mends(trial: Answer) -> bool:
        faults = faults_of(trial)
        has_fatal = any(fault.strength == Strength.FATAL and name in fault.packages for fault in faults)
        return not has_fatal and all(fault.rule != clash.rule for fault in faults)

    failing = set(map(without_local, _failing(answer, clash, name)))
    releases = [release.version for release in answer.releases(name) if release.version not in failing]
    now = without_local(answer.versions[name])
    newer = [version for version in releases if version > now]
    older = [version for version in reversed(releases) if version < now]
    for versions in (newer, older):
        if version := _first_that_works(asker, name, versions, answer, mends):
            yield f"{name}=={version}"


def _failing(answer: Answer, clash: Clash, name: str) -> set[Version]:
    """Return the versions of one package that complete a case, beside the answer's other packages."""
    failing: set[Version] = set()
    for case in clash.cases:
        if all(party.name == name or party.is_in(answer.versions) for party in case.parties):
            failing.update(*(party.releases for party in case.parties if party.name == name))
    if name == "torch":  # a release fails if the build on the answer's index does
        rows = [row for row in answer.problem.torches if row.index == answer.stack["torch"].index]
        return {row.version for row in rows if row.version in failing}
    return failing


def pin_without_conflict(asker: Asker, lines: list[str], line: str) -> str:
    """Return the nearest pin with which `lines` resolve in place of `line`, or "" if there is none."""
    wanted = parse_requirement(line)
    request = asker.problem.request
    names = {parse_requirement(text).name for text in lines}

    def among(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(text for text in texts if parse_requirement(text).name in names)

    request = replace(request, requirements=among(request.requirements), editables=among(request.editables))
    asker = replace(asker, problem=asker.problem.anew(request=request))
    free = _repinned(asker, wanted.name, "").ask([], widely=True)
    if free is None or wanted.name not in free.versions:
        return ""
    newest = without_local(free.versions[wanted.name])
    releases = [release.version for release in free.releases(wanted.name)]
    releases = [version for version in releases if version <= newest]
    above = [version for version in releases if wanted.specifier.is_disjoint(SpecifierSet(f">={version}"))]
    beyond = above or releases[::-1]
    nearer = [version for version in beyond if not free.objectors(wanted.name, version)]
    version = _first_that_works(asker, wanted.name, nearer, free, _may_be_locked)
    return f"{name_with_extras(wanted)}=={version}" if version and version not in wanted.specifier else ""


def _may_be_locked(trial: Answer) -> bool:
    """Whether the pins leave a way round each fatal fault."""
    fatal = [fault for fault in faults_of(trial) if isinstance(fault, Clash) and fault.strength == Strength.FATAL]
    return all(fault.cases[0].open_parties for fault in fatal)


def _first_that_works(
    asker: Asker, name: str, versions: list[Version], near: Answer, works: Callable[[Answer], bool]
) -> Version | None:
    """Go along the versions in growing steps, and then back to where they begin to work."""

    def is_good(version: Version) -> bool:
        trial = _repinned(asker, name, f"=={version}").ask([], near=near)
        return trial is not None and works(trial)

    start = 0
    for at in sorted({min(step, len(versions) - 1) for step in _STEPS if versions}):
        if is_good(versions[at]):
            return versions[bisect_left(versions, True, start, at, key=is_good)]
        start = at + 1
    return None


def _repinned(asker: Asker, name: str, specifier: str) -> Asker:
    """Return the asker with this range in place of whatever the user said about `name`."""

    def repin(texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            requirement = parse_requirement(text)
            yield name_with_extras(requirement) + specifier if requirement.name == name else text

    problem, request = asker.problem, asker.problem.request
    request = replace(
        request, requirements=tuple(repin(request.requirements)), constraints=tuple(repin(request.constraints))
    )
    return replace(asker, problem=problem.anew(request=request), for_plan=True, failures=[])
