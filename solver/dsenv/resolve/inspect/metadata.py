"""The faults that metadata tells of: bounds in extras, extras that a release lacks, yanked releases and namesakes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from dsenv.fetch.index import IndexFile
from dsenv.model.request import PYPI
from dsenv.model.requirements import extras_in, is_exact, marker_applies, parse_declared
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Case, Clash, Strength, rule_name
from dsenv.resolve.inspect.older_releases import Bound, cases_of_bound
from dsenv.table.conditions import is_within


def faults_in_metadata(answer: Answer) -> Iterator[Clash]:
    for name in sorted(answer.resolution.keys() & answer.versions.keys()):
        for other, bound in _broken_bounds(answer, name, answer.declared[name]).items():
            yield _of_bound(answer, name, other, bound)
        yield from _namesake(answer, name)
        yield from _yanked(answer, name)
    for wanted in answer.wanted:
        if wanted.extras and wanted.name in answer.wheels:
            yield from _lost_extras(answer, wanted)


def _broken_bounds(answer: Answer, name: str, declared: Iterable[Requirement]) -> dict[str, Bound]:
    """The extra `torch` of transformers says which torch it needs, whether or not the user asked for that extra."""
    extras, platform = answer.problem.table.packages.extras, answer.problem.target.platform
    in_use = [other for other in extras.floors if other in answer.versions]
    broken = {}
    for need in declared:
        if need.name not in in_use or need.name == name or "extra" not in str(need.marker):
            continue
        obeys_caps = need.name in extras.caps and name not in extras.stale_caps
        kept = [clause for clause in need.specifier if obeys_caps or clause.operator in (">=", ">", "!=")]
        wanted = SpecifierSet(",".join(map(str, kept)))
        if is_within(answer.versions[need.name], wanted):
            continue
        if stating := [extra for extra in in_use if marker_applies(need.marker, platform, answer.python, extra)]:
            extra = need.name if need.name in stating else stating[0]
            broken[need.name] = Bound(wanted, f"the extra `{extra}` of {{}} asks for {need.name}{wanted}")
    return broken


def _of_bound(answer: Answer, name: str, other: str, bound: Bound) -> Clash:
    def bound_of(wheel: IndexFile) -> Bound | None:
        declared = filter(None, map(parse_declared, answer.resolver.indexes.read_wheel(wheel).requires))
        return _broken_bounds(answer, name, declared).get(other)

    cases = cases_of_bound(answer, name, other, bound, bound_of)
    rule = rule_name("extra", name, other)
    return Clash(strength=Strength.PARTIAL, rule=rule, packages=(name, other), reason=cases[0].reason, cases=cases)


def _lost_extras(answer: Answer, wanted: Requirement) -> Iterator[Clash]:
    """uv passes over an extra that a release lacks, so it may go back to before the extra to dodge what that needs."""
    name, version = wanted.name, answer.versions[wanted.name]
    lacking = set(map(canonicalize_name, wanted.extras)) - _extras_of(answer, answer.wheels[name])
    if not lacking:
        return
    newer = [release.wheel for release in answer.releases(name) if release.wheel and release.version > version]
    for extra in sorted(lacking & _extras_of(answer, newer[-1]) if newer else ()):
        reason = f"{name} {version} has no extra `{extra}` yet, so nothing is installed for it"
        case = Case((answer.party(name, lambda other: other <= version),), reason)
        yield _alone(name, Strength.PARTIAL, rule_name("no-extra", name, extra), case)


def _extras_of(answer: Answer, wheel: IndexFile) -> set[str]:
    return extras_in(answer.resolver.indexes.read_wheel(wheel).requires)


def _namesake(answer: Answer, name: str) -> Iterator[Clash]:
    reason = answer.problem.table.binaries.namesakes.get(name)
    if reason and answer.resolution[name].index == PYPI:
        strength = Strength.FATAL if name in answer.asked else Strength.NOTICE
        yield _alone(name, strength, rule_name("namesake", name), Case((answer.party(name, lambda _: True),), reason))


def _yanked(answer: Answer, name: str) -> Iterator[Clash]:
    version = answer.resolution[name].version
    why = answer.resolver.yanked.get((name, version))
    if why is None:
        return
    ranges = [*answer.problem.request.limits, *(need for _, need in answer.needs_on(name))]
    is_pinned = any(need.name == name and is_exact(need) for need in ranges)
    case = Case(
        (answer.party(name, lambda other: other == answer.versions[name]),), f"{name} {version} was yanked{why}"
    )
    yield _alone(name, Strength.NOTICE if is_pinned else Strength.FATAL, rule_name("yanked", name), case)


def _alone(name: str, strength: Strength, rule: str, case: Case) -> Clash:
    return Clash(strength=strength, rule=rule, packages=(name,), reason=case.reason, is_told_bare=True, cases=(case,))
