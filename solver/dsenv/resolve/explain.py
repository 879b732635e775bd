"""Word what the loop has decided, for the lock. A fact is worded only as far as it is true of the final answer."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from packaging.version import Version

from dsenv.model.parts import PACKAGE_PARTS, Part
from dsenv.model.requirements import parse_declared, parse_requirement, without_local
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Case, Clash, Fact, Fault, Limit, Party, Strength, Undeclared
from dsenv.resolve.inspect.compiled import prebuilt_checks
from dsenv.resolve.preferences import older_packages
from dsenv.resolve.uv.releases import short
from dsenv.stack.check import Given, StackCheck, pin
from dsenv.stack.model import Added
from dsenv.stack.problem import Problem
from dsenv.table.conditions import is_within
from dsenv.util.graph import reachable

Held = dict[Fact, Answer]  # each fact that the answer obeys, with the answer that taught it


def added_requirements(answer: Answer, held: Held) -> list[Added]:
    """Return a line for each package that a fact brings in, or keeps from its next release. Caps have their own."""
    clashes = [fact for fact in held if isinstance(fact, Clash)]
    clashes.sort(key=lambda clash: clash.weight, reverse=True)
    limits: dict[str, Added] = {}
    direct = [found for clash in clashes for found in _direct_limits(answer, clash)]
    for _, limit in sorted(direct, key=lambda found: found[0]):  # the tightest, and of those the strongest
        limits.setdefault(limit.name, limit)
    for clash in clashes:
        for limit in _indirect_limits(answer, clash, held[clash]):
            limits.setdefault(limit.name, limit)
    caps = {cap.name: cap.needs for cap in answer.problem.table.caps}
    lines = [limit for limit in limits.values() if limit.name not in caps.get(limit.rule, ())]
    for fact in held:
        if isinstance(fact, Limit) and _is_at_the_limit(answer, fact.added):
            lines = [*(line for line in lines if line.requirement != fact.added.requirement), fact.added]
    for fact in held:
        if isinstance(fact, Undeclared) and _is_installed(answer, fact.packages[0], fact.release):
            lines.append(Added(fact.requirement, fact.reason, because_of=fact.packages, install=True, rule=fact.rule))
    return lines


def _is_at_the_limit(answer: Answer, added: Added) -> bool:
    """Return whether the package is there, and its next release is ruled out."""
    if added.name not in answer.versions or added.name in ("python", *PACKAGE_PARTS):
        return added.name in ("python", *PACKAGE_PARTS)
    newer = answer.newer_releases(added.name)
    return bool(newer) and newer[0] not in parse_requirement(added.requirement).specifier


def _is_installed(answer: Answer, name: str, version: Version) -> bool:
    return name in answer.resolution and answer.resolution[name].entry.version == version


def _direct_limits(answer: Answer, clash: Clash) -> Iterator[tuple[Version, Added]]:
    """Yield a limit for each party whose newer releases would complete a case, after the first such release."""
    for case in clash.cases:
        absent = [party for party in case.parties if not party.is_in(answer.versions)]
        if len(absent) == 1 and absent[0].name in answer.versions:
            name, offending = absent[0].name, absent[0].releases
            newer = _newer_releases(answer, name)
            if name in PACKAGE_PARTS and offending.issuperset(newer[-1:]):  # a recorded build may hold it further back
                newer = [version for version in newer if version in offending]
            if newer and newer[0] in offending and not answer.objectors(name, newer[0]):
                reason = case.reason_beside(newer[0] if name == "torch" else answer.versions["torch"])
                yield newer[0], _limit(answer, name, newer[0], clash, case, reason)


def _indirect_limits(answer: Answer, clash: Clash, earlier: Answer) -> Iterator[Added]:
    """Yield a limit for each asked package that went back, as its next release leads to a party that is now gone."""
    case = clash.cases[0]
    gone = [party for party in case.parties if not party.is_in(answer.versions)]
    for name in sorted(older_packages(earlier, answer) & {*answer.asked, *PACKAGE_PARTS}):
        newer = _newer_releases(answer, name)
        others = [party for party in gone if party.name != name]
        if not newer or len(others) != 1 or answer.objectors(name, newer[0]):
            continue
        is_concerned = all(newer[0] in party.releases for party in case.parties if party.name == name)
        ways = _ways_into(answer, earlier, name, newer[0], others[0]) if is_concerned else ()
        for needed, through, version in islice(ways, 1):
            reason = f"{name} {newer[0].public} needs {needed}{through}, and {case.reason_beside(version)}"
            yield _limit(answer, name, newer[0], clash, case, reason)


def _ways_into(
    answer: Answer, earlier: Answer, name: str, version: Version, party: Party
) -> Iterator[tuple[str, str, Version]]:
    """Yield each need of this release that only the party meets: its text, the way to it, and the version it gets."""

    def unmet_needs(name: str) -> Iterator[str]:
        for need in earlier.needs.get(name, ()):
            if need.name not in answer.versions or not is_within(answer.versions[need.name], need.specifier):
                yield need.name

    wheels = [release.wheel for release in answer.releases(name) if release.version == version and release.wheel]
    declared = [text for wheel in wheels for text in answer.resolver.indexes.read_wheel(wheel).requires]
    needs = [(need, "") for need in filter(None, map(parse_declared, declared)) if answer.applies(need)]
    if version == earlier.versions[name]:
        for other in sorted(reachable([name], unmet_needs)):
            through = "" if other == name else f" through {other} {earlier.versions.get(other, '')}".rstrip()
            needs += [(need, through) for need in earlier.needs.get(other, ())]
    for need, through in needs:
        if need.name == party.name:
            allowed = {release.version for release in answer.releases(need.name) if release.version in need.specifier}
            builds = [build for build in party.releases if without_local(build) in allowed]
            if builds and allowed <= set(map(without_local, builds)):
                usual = {row.version for row in answer.problem.usual_torches}
                yield f"{need.name}{need.specifier}", through, max(builds, key=lambda build: (build in usual, build))


def _newer_releases(answer: Answer, name: str) -> list[Version]:
    """Return the versions that would be preferred to the answer's and that the user's pins allow, the nearest first."""
    if name not in PACKAGE_PARTS:
        return answer.newer_releases(name)
    problem = answer.problem.among("python", [answer.stack["python"]])
    if name == "deepspeed":
        problem = problem.among("torch", [answer.stack["torch"]])
    rows = list(problem.options[name])
    rows = [
        row for row in reversed(rows[: rows.index(answer.stack[name])]) if row.release >= answer.stack[name].release
    ]
    fitting = problem.among(name, rows).fitting_rows(name)
    return [row.version for row in rows if row in fitting.get(row.release, ())]


def _limit(answer: Answer, name: str, following: Version, clash: Clash, case: Case, reason: str) -> Added:
    version = answer.versions[name]
    if without_local(following) == without_local(version):  # another build of the same release
        requirement = f"{name}=={version}"
    else:
        requirement = f"{name}<{short(following)}"
    others = tuple(party.name for party in case.parties if party.name != name and party.name in answer.versions)
    return Added(requirement, reason, because_of=others, rule=clash.rule, cause=case.cause)


def explained_problem(answer: Answer, added: list[Added], *, is_kept: bool) -> Problem:
    """Return the problem whose checks tell why the stack is what it is. One that `is_kept` needs no other cause."""
    problem = answer.problem.with_added(sorted(added, key=lambda line: line.requirement))
    spared = set()
    for name, check, _ in prebuilt_checks(answer):
        if name not in spared and check.holds(answer.stack):
            spared.add(name)
            problem = problem.adding(check)
    for part in PACKAGE_PARTS:
        best = problem.best_answer()
        if best and best[part].release != answer.stack[part].release:
            objectors = _objectors(answer, part, best[part].release)
            if objectors or not is_kept:
                problem = problem.adding(demand(part, answer.stack[part].release, objectors))
    return problem


def _objectors(answer: Answer, part: Part, release: Version) -> list[str]:
    """Return the pins that rule the release out: of packages that need another, or else on what this one needs."""
    names = answer.objectors(part, release)
    if not names:
        needed = {need.name for need in answer.needs.get(part, ()) if need.specifier} - set(PACKAGE_PARTS)
        names = sorted({limit.name for limit in answer.problem.request.limits if limit.specifier} & needed)
    return [f"{name}=={answer.resolution[name].version}" for name in names]


def demand(part: Part, release: Version, objectors: list[str]) -> StackCheck:
    """Return the pin that stands for what some packages need of torch or DeepSpeed."""
    need = f"for {', '.join(objectors)}" if objectors else "which your other packages resolve to"
    label = f"{part} {release} ({need})"
    return pin(part, Given("package", label), lambda stack: stack[part].release == release)


def described(answer: Answer, fault: Fault) -> str:
    """Say what is wrong, with the versions."""
    if fault.is_told_bare:
        return fault.reason
    versions = answer.versions | {"torch": answer.stack["torch"].release, "python": answer.stack["python"].version}
    if isinstance(fault, Limit):
        return f"{fault.added.name} is {versions[fault.added.name]}, although {fault.reason}"
    names = " and ".join(f"{name} {versions.get(name, '')}".rstrip() for name in fault.packages)
    is_fatal = fault.strength >= Strength.FATAL
    if fault.wrong_results:
        verdict = "will train wrongly" if is_fatal else "may train wrongly"
    elif len(fault.packages) == 1:
        verdict = "cannot work" if is_fatal else "may not work"
    elif is_fatal:
        verdict = "cannot work together"
    else:
        verdict = "may not work together" if fault.strength == Strength.PARTIAL else "work together only in part"
    return f"{names} {verdict}: {fault.reason}"
