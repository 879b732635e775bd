"""Preferences: facts that are kept only where they are worth what they cost the packages that the user asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from datetime import date

from packaging.version import Version

from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.requirements import without_local
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Afresh, Clash, Fact, Floor, Limit, OfStack, Strength, WheelOnly
from dsenv.resolve.inspect.compiled import prebuilt_checks
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.stack.check import StackCheck
from dsenv.util.log import log

_OUTDATED_DAYS = 180  # behind its newest release, for a newly asked package
_SUNK_DAYS = 365  # behind the first answer


def unmet_preferences(
    answer: Answer, first: Answer, held: Mapping[Fact, Answer], previous: PreviousPins | None
) -> Iterator[Fact]:
    """`first` is the loop's first answer, and `held` are the facts that have led from there to this one."""
    yield from _prebuilt_wheels(answer, previous)
    limited = {fact.added.name for fact in held if isinstance(fact, Limit)}
    floors = [*(_outdated_newcomers(answer, previous) if previous else ()), *_sunk_packages(answer, first, held)]
    yield from (floor for floor in floors if floor.package not in limited)
    yield from _best_stack(answer)
    if older_packages(first, answer) or older_packages(answer, first):
        yield from _afresh(answer, held)


def is_worth_its_cost(fact: Fact, before: Answer, after: Answer) -> bool:
    """Return whether the answer with the fact is better than the one without it."""
    if not fact.is_preference:
        return True
    if isinstance(fact, Floor):
        moved = [name for name in before.own_packages if before.versions[name] != after.versions.get(name)]
        return _depth(after, moved) < _depth(before, moved)
    if isinstance(fact, Clash):
        concerned = before.asked - set(fact.packages)
    else:  # what is built for one torch has to follow it
        table = before.problem.table
        concerned = before.own_packages - {*table.extensions, *table.binaries.built_for}
        concerned -= {name for name, version in after.versions.items() if version.local}
    if cost := sorted(concerned & older_packages(before, after)):
        log.debug("decided: %s would get older for it", ", ".join(cost))
    return not cost


def older_packages(before: Answer, after: Answer) -> set[str]:
    old, new = before.versions, after.versions
    return {name for name in old.keys() & new.keys() if without_local(new[name]) < without_local(old[name])}


def _depth(answer: Answer, names: Collection[str]) -> float:
    """Measure how far the packages are behind. One that is far behind counts for more than two that are half as far."""
    return sum(_share_above(answer, name, answer.versions[name]) ** 2 for name in names if name in answer.versions)


def _share_above(answer: Answer, name: str, version: Version) -> float:
    """Return the share of a package's allowed releases that are newer than `version`."""
    allowed = [release.version for release in answer.releases(name) if answer.may_be(name, release.version)]
    return sum(other > version for other in allowed) / max(1, len(allowed))


def _days_between(answer: Answer, name: str, older: Version, newer: Version) -> int | None:
    """Return None where the index tells no dates."""
    days = {release.version: release.day for release in answer.releases(name)}
    if not (days.get(older) and days.get(newer)):
        return None
    return (date.fromisoformat(days[newer]) - date.fromisoformat(days[older])).days


def _prebuilt_wheels(answer: Answer, previous: PreviousPins | None) -> Iterator[OfStack]:
    # A previous lock that has the package has made this choice already.
    settled = set(previous.pypi_versions()) if previous and previous.keeps("torch") else set()
    for rank, (name, check, is_linked) in enumerate(prebuilt_checks(answer)):
        if check.holds(answer.stack) and (name in answer.wheels or not is_linked):
            settled.add(name)
        elif name not in settled:
            wheel_of = name if is_linked else ""
            yield OfStack(strength=Strength.PREBUILT, rank=rank, name=check.name, check=check, wheel_of=wheel_of)


def _outdated_newcomers(answer: Answer, previous: PreviousPins) -> Iterator[Floor]:
    """The kept stack may be what holds a newly asked package far behind its newest release."""
    known = {package.name for package in previous.lock.python_packages}
    for name in sorted(answer.own_packages - known):
        version = answer.versions[name]
        newest = answer.newer_releases(name)[-1:]
        if newest:
            days = _days_between(answer, name, version, newest[0])
            if days is None or days > _OUTDATED_DAYS:
                yield Floor(strength=Strength.NEWCOMER, package=name, above=version)


def _sunk_packages(answer: Answer, first: Answer, held: Mapping[Fact, Answer]) -> Iterator[Floor]:
    """uv settles packages in turn. A later one can sink to the last release that does not object to the earlier."""
    for name in sorted(answer.own_packages & older_packages(first, answer)):
        version, newer = answer.versions[name], answer.newer_releases(name)
        since = [fact for fact, teacher in held.items() if name in older_packages(teacher, answer)]
        cases = [case for fact in since if isinstance(fact, Clash) for case in fact.cases]
        own = [case for case in cases if any(party.name == name for party in case.parties)]
        if not newer or any(case.is_met_by(answer.versions | {name: newer[0]}) for case in own):
            continue  # a fault holds it right there
        days = _days_between(answer, name, version, first.versions[name]) or 0
        if own or days > _SUNK_DAYS or _share_above(answer, name, version) > 0.5:
            is_for_wheel = any(isinstance(fact, WheelOnly) for fact in since)
            yield Floor(strength=Strength.NOT_SUNK, package=name, above=version, is_for_wheel=is_for_wheel)


def _afresh(answer: Answer, held: Mapping[Fact, Answer]) -> Iterator[Afresh]:
    """Each answer leans to the one before, so a package can stay old after its cause has gone."""
    if not any(isinstance(fact, Afresh) for fact in held):
        names = [
            name
            for name in sorted({*answer.asked, *PACKAGE_PARTS} & answer.resolution.keys())
            if answer.resolution[name].file
        ]
        pins = tuple(f"{name}=={answer.versions[name].public}" for name in names)
        yield Afresh(strength=Strength.AFRESH, pins=pins)


def _best_stack(answer: Answer) -> Iterator[OfStack]:
    """A package that nobody asked for, or a member of torch's family, may have drawn torch along with it."""
    best = answer.best_stack["torch"]
    if best.release == answer.stack["torch"].release or not answer.may_be("torch", best.version):
        return
    if answer.own_packages.isdisjoint(answer.objectors("torch", best.release)):
        check = StackCheck(
            f"torch {best.release}", frozenset({"torch"}), lambda stack: stack["torch"].release == best.release
        )
        yield OfStack(strength=Strength.BEST_STACK, name=check.name, check=check)
