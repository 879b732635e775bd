"""Prefer what a project's authors ran: the pins in their notes, and the fast-moving packages of their time.

Each limit yields to the machines, the rules, the user's pins and the code. A day that yields gives way to a later one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from datetime import date, timedelta

from packaging.version import Version

from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.requirements import is_exact, parse_requirement, without_local
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Fact, Limit, Strength, rule_name
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.uv.releases import Release, series_of, short
from dsenv.stack.model import Added, FoundBy
from dsenv.table.conditions import is_within

_LATER = (timedelta(days=120), timedelta(days=365))


def broken_limits(answer: Answer, previous: PreviousPins | None, yielded: Collection[Fact] = ()) -> Iterator[Limit]:
    """Yield the tightest limit on each package that the answer goes against, and that has not yielded."""
    settled = previous.settled() if previous else {}
    noted = {limit.packages[0]: limit for limit in _of_notes(answer, settled) if limit not in yielded}
    yield from (limit for name, limit in noted.items() if not _meets(answer, limit.added.requirement))
    days = [] if answer.problem.request.exclude_newer else _days(answer, settled)
    for rank, name in enumerate(answer.problem.table.packages.fast_moving if days else ()):
        if name in answer.wheels and name not in noted and not _is_pinned(answer, name):
            limits = (_of_day(answer, name, rank, *day, is_new=is_new or name not in settled) for *day, is_new in days)
            yield from [limit for limit in limits if limit and limit not in yielded][:1]


def _meets(answer: Answer, requirement: str) -> bool:
    wanted = parse_requirement(requirement)
    version = answer.python if wanted.name == "python" else answer.versions[wanted.name]
    return is_within(without_local(version), wanted.specifier)


def _is_pinned(answer: Answer, name: str) -> bool:
    return any(limit.name == name and is_exact(limit) for limit in (*answer.certain, *answer.problem.request.limits))


def _of_notes(answer: Answer, settled: Collection[str]) -> Iterator[Limit]:
    """A freeze names much that nobody chose. So only the packages that matter count, and what those of them need."""
    problem = answer.problem
    exact = {wanted.name for wanted in (*answer.wanted, *problem.project.noted) if is_exact(wanted)}
    old = (exact & answer.asked) - {*PACKAGE_PARTS, *problem.table.torch_family}
    partners = {need.name for name in old for need in answer.needs.get(name, ())}
    that_matter = {
        *answer.asked,
        *partners,
        *PACKAGE_PARTS,
        *problem.table.packages.fast_moving,
    } & answer.versions.keys()
    for rank, note in enumerate(problem.project.notes):
        wanted = parse_requirement(note.requirement)
        if wanted.specifier and wanted.name in (*that_matter, "python") and not _is_pinned(answer, wanted.name):
            strength = Strength.NOTICE if wanted.name in settled else Strength.NOTED
            yield _limit(strength, rank, "notes", note.requirement, f"{note.place} has {note.requirement}")


def _days(answer: Answer, settled: dict[str, str]) -> list[tuple[str, str, bool]]:
    """Return the days to keep to, the earliest first: each with its cause, and whether that is new to the lock."""
    days = []
    if as_of := answer.problem.request.as_of:
        days.append((as_of, f"the project is of {as_of}", False))
    pins = [(release, name) for name, release in _pinned_releases(answer) if release.day]
    if pins and not any(
        series_of(release.version) == series_of(answer.releases(name)[-1].version) for release, name in pins
    ):
        release, name = max(pins, key=lambda pin: pin[0].day)
        is_new = settled.get(name) != str(release.version)
        days.append((release.day, f"{name} {release.version} is of {release.day}", is_new))
    days.sort()
    return days + [(_after(day, span), cause, is_new) for day, cause, is_new in days[-1:] for span in _LATER]


def _after(day: str, span: timedelta) -> str:
    return (date.fromisoformat(day) + span).isoformat()


def _pinned_releases(answer: Answer) -> Iterator[tuple[str, Release]]:
    """Yield the fast-moving packages that the user, or the authors' notes, hold at one release."""
    for limit in (*answer.problem.request.limits, *answer.problem.project.noted):
        is_fast = limit.name in answer.problem.table.packages.fast_moving and limit.name in answer.wheels
        if is_fast and is_exact(limit) and _meets(answer, str(limit)):
            version = answer.versions[limit.name]
            yield from ((limit.name, found) for found in answer.releases(limit.name) if found.version == version)


def _of_day(answer: Answer, name: str, rank: int, day: str, cause: str, *, is_new: bool) -> Limit | None:
    """Return None if the package is in the series that was the newest on that day, or in an older one."""
    releases = answer.releases(name)
    then = max((release.version for release in releases if "" < release.day <= day), default=None)
    later: list[Version] = [found.version for found in releases if then and series_of(found.version) > series_of(then)]
    if not later or answer.versions[name] < later[0]:
        return None
    reason = f"{cause}, and {name} {short(later[0])} came out later"
    return _limit(
        Strength.OF_ITS_TIME if is_new else Strength.NOTICE, rank, "time", f"{name}<{short(later[0])}", reason
    )


def _limit(strength: Strength, rank: int, by: FoundBy, requirement: str, reason: str) -> Limit:
    name = parse_requirement(requirement).name
    added = Added(requirement, reason, by)
    return Limit(strength=strength, rank=rank, rule=rule_name(by, name), packages=(name,), reason=reason, added=added)
