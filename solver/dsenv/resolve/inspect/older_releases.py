"""Find how far back a fault of one release goes, by reading the releases before it one by one.

A later release often mends what an earlier one broke, so a bisection would draw false conclusions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.fetch.index import IndexFile
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Case, Party
from dsenv.table.conditions import is_within
from dsenv.util.threads import in_parallel

T = TypeVar("T")
_MOST_AT_ONCE = 4
NO_FLOOR = Version("0.dev0")


@dataclass(frozen=True)
class Bound:
    """What a release needs of another package, without declaring it."""

    wanted: SpecifierSet
    reason: str  # "{}" stands for the release

    def is_above(self, version: Version) -> bool:
        return self.wanted.is_disjoint(SpecifierSet(f"<={version.public}"))


def read_older(answer: Answer, name: str, read: Callable[[IndexFile], T]) -> Iterator[tuple[Version, T]]:
    """Yield what `read` makes of each wheel before the answer's, newest first. Few are read ahead."""
    older = [release for release in reversed(answer.releases(name)) if release.version < answer.versions[name]]
    wheels = [(release.version, release.wheel) for release in older if release.wheel]
    count = 1
    while wheels:
        batch, wheels = dict(wheels[:count]), wheels[count:]
        yield from zip(batch, in_parallel(read, batch.values()), strict=True)
        count = min(2 * count, _MOST_AT_ONCE)


def spans(answer: Answer, name: str, found: dict[Version, T], floor: Version) -> Iterator[tuple[Party, Version, T]]:
    """Yield each run of releases with the same finding: its party, its oldest release and the finding.

    The answer's own release is a run by itself. A run reaches down to the next, and the last one to above `floor`.
    """
    own, *older = found
    runs = [[own], *(list(run) for _, run in groupby(older, found.__getitem__))]
    for run, below in zip(runs, [*(run[0] for run in runs[1:]), floor], strict=True):
        yield _between(answer, name, below, run[0]), run[-1], found[run[0]]


def _between(answer: Answer, name: str, below: Version, newest: Version) -> Party:
    unread = answer.without_fitting_wheel(name)
    return answer.party(name, lambda version: below < version <= newest and version not in unread)


def cases_of_bound(
    answer: Answer, name: str, other: str, bound: Bound, bound_of: Callable[[IndexFile], Bound | None]
) -> tuple[Case, ...]:
    """Return the cases in which releases of `name` cannot have `other`. The answer's release has `bound`.

    Where `other` is too old, an older `name` may take it. Where it is too new, an older `name` is no way out.
    """
    version = answer.versions[other]
    bounds, floor = {answer.versions[name]: bound}, NO_FLOOR
    if bound.is_above(version):
        for release, older_bound in read_older(answer, name, bound_of):
            if older_bound is None:
                floor = release
                break
            bounds[release] = older_bound
            if not older_bound.is_above(version):
                break
    return tuple(
        Case((_beyond(answer, other, found), party), found.reason.replace("{}", f"{name} {oldest}"))
        for party, oldest, found in spans(answer, name, bounds, floor)
    )


def _beyond(answer: Answer, name: str, bound: Bound) -> Party:
    """Return the releases that break the bound on the same side as the answer's does."""
    side = bound.is_above(answer.versions[name])
    return answer.party(name, lambda version: not is_within(version, bound.wanted) and bound.is_above(version) == side)
