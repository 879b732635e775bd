"""Find the releases of a package that have a name, by reading their wheels."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import groupby

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.project import Use
from dsenv.resolve.uv.indexes import Indexes
from dsenv.resolve.uv.releases import Release, series_of, short


def ranges_with(
    indexes: Indexes, releases: Sequence[Release], lacking: Version, uses: Collection[Use], day: str = ""
) -> dict[Use, SpecifierSet]:
    """Return, for each use that the release `lacking` does not serve, the side of it on which releases do.

    Only the last release of each series is read, in growing steps, and first that of `day`. A name that is found in
    none is left out: code may make it in a way that cannot be read.
    """
    with_wheels = [release for release in releases if release.wheel and release.version != lacking]
    sides = [
        [release for release in reversed(with_wheels) if release.version < lacking],
        [release for release in with_wheels if release.version > lacking],
    ]
    older, newer = (
        [list(run) for _, run in groupby(side, lambda release: series_of(release.version))] for side in sides
    )

    @cache
    def verdicts(version: Version) -> dict[Use, bool | None]:
        [wheel] = [release.wheel for release in with_wheels if release.version == version and release.wheel]
        return indexes.has_names(wheel, uses)

    def nearest(side: list[list[Release]], use: Use) -> int | None:
        """Return the place of the nearest series that has it."""

        def verdict(series: list[Release]) -> bool | None:
            return verdicts(max(release.version for release in series))[use]

        of_day = [at for at, series in enumerate(side) if day and side is older and series[-1].day <= day][:1]
        found = next((at for at in (*of_day, *_growing_steps(len(side))) if verdict(side[at])), None)
        return None if found is None else bisect_left(side, True, 0, found, key=lambda run: verdict(run) is not False)

    ranges = {}
    for use in uses:
        if newer and verdicts(newer[-1][-1].version)[use] and (at := nearest(newer, use)) is not None:
            ranges[use] = SpecifierSet(f">={short(newer[at][0].version)}")
        elif (at := nearest(older, use)) is not None:
            first_without = older[at - 1][-1].version if at else lacking
            ranges[use] = SpecifierSet(f"<{short(first_without)}")
        elif (at := nearest(newer, use)) is not None:
            ranges[use] = SpecifierSet(f">={short(newer[at][0].version)}")
    return ranges


def _growing_steps(count: int) -> Iterator[int]:
    step = 1
    while step < count:
        yield step - 1
        step += max(1, step // 2)
    yield from range(count)[-1:]
