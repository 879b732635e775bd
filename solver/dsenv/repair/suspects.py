"""Turn a failure into changes that are worth a trial, the likeliest first."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.lock.model import Lock, locked_versions
from dsenv.model.lost_names import uses_in
from dsenv.model.project import Use
from dsenv.model.requirements import parse_declared, parse_requirement
from dsenv.repair.workbench import FailedCheck
from dsenv.resolve.uv.indexes import Indexes
from dsenv.resolve.uv.names import ranges_with
from dsenv.resolve.uv.releases import Release, list_releases, series_of, short
from dsenv.stack.model import Added
from dsenv.stack.problem import Problem
from dsenv.table.conditions import is_within
from dsenv.util.threads import in_parallel

_MOST_FURTHER_SUSPECTS = 8
_MOST_OPTIONAL_NEEDS = 40
_LONGEST_ERROR = 140
_TORCH_STEPS = (0, 1, 3, 7)  # another torch is gigabytes, so the nearest come first whatever the dates say
_PLACE = re.compile(r"\S+://\S+|\(/\S*\)|(?<![\w.])/(?:[^\s/'\"]+/)+")  # a lock names no host and no folder


@dataclass(frozen=True)
class Move:
    """One of several ever larger changes to a package."""

    steps: tuple[Added, ...]  # the smallest first
    at: int = 0

    @property
    def added(self) -> Added:
        return self.steps[self.at]


class Suspects:
    def __init__(self, indexes: Indexes, problem: Problem, lock: Lock, failure: FailedCheck) -> None:
        """`problem` has the user's own requirements, and `lock` is what failed."""
        self.indexes = indexes
        self.problem = problem
        self.lock = lock
        self.failure = failure
        from_indexes = {file.name for file in lock.pypi}
        self.versions = {
            name: Version(text.partition("+")[0])
            for name, text in locked_versions(lock).items()
            if name in from_indexes
        }
        self.at_odds = failure.blame.involved[: len(failure.blame.at_odds)]

    def moves(self) -> Iterator[Move]:
        yield from self._for_lost_name()
        yield from self._for_missing_module()
        yield from self._for_advised_package()
        yield from self._for_too_new_python()
        likely = [name for name in self.at_odds if name in self.versions]
        cheap = [name for name in likely if name != "torch"]
        further = self._further_suspects()
        for name in cheap:
            yield from self._back_to(name, self._days_of_partners(name))
        for name in cheap:
            yield from self._forward(name)
        if "torch" in likely:
            yield from self._back_by("torch", _TORCH_STEPS[:2])
        for name in cheap:
            yield from self._back_by(name, (0, 3))
        for name in further:
            yield from self._back_to(name, self._days_of_partners(name))
        for name in cheap:
            yield from self._back_to(name, self._day_of_pins())
            yield from self._back_by(name, (8,))
        if "torch" in self.failure.blame.involved:
            yield from self._back_by("torch", _TORCH_STEPS)

    def pins_in_the_way(self) -> list[str]:
        """Return the user's own requirements on the packages at odds."""
        limits = [limit for limit in self.problem.request.limits if limit.specifier]
        pins = [f"{limit.name}{limit.specifier}" for name in self.at_odds for limit in limits if limit.name == name]
        return pins + self.problem.pins_on("python") if self.failure.blame.too_new_python else pins

    def _for_lost_name(self) -> Iterator[Move]:
        """The wheels tell which releases have the name or the argument, so no trial is spent on finding those."""
        involved = {name: self._locked_release(name) for name in self.at_odds if name != "torch"}
        for name, locked in involved.items():
            modules = self.indexes.read_wheel(locked.wheel).modules if locked and locked.wheel else ()
            uses = [use for use in uses_in(self.failure.blame.error, modules) if use.module in modules]
            known = (need.specifier for need in map(self.problem.table.packages.need_of, uses) if need)
            wanted = next(known, None) or next(iter(self._ranges_with(name, uses)), None)
            if wanted and not is_within(self.versions[name], wanted):
                yield Move((self._added(name, str(wanted)),))

    def _ranges_with(self, name: str, uses: list[Use]) -> Iterable[SpecifierSet]:
        return ranges_with(self.indexes, self._allowed(name), self.versions[name], uses).values() if uses else ()

    def _for_too_new_python(self) -> Iterator[Move]:
        """A newer release of the package is the smaller change, so it comes first."""
        blame = self.failure.blame
        if not blame.too_new_python:
            return
        if blame.importer in self.versions:
            yield from self._forward(blame.importer)
        reason = f"{blame.at_odds[0]} uses what Python {blame.too_new_python} removed"
        yield Move((Added(f"python<{blame.too_new_python}", reason, "fix", (blame.importer,)),))

    def _for_missing_module(self) -> Iterator[Move]:
        """Offer only a package that is known to have the module. A name that merely looks right may be a stranger's."""
        blame = self.failure.blame
        if not blame.missing:
            return
        owners = self.problem.table.packages.owners.get(blame.missing) or self._optional_needs_with(blame.missing)
        importers = (blame.importer,) if blame.importer else ()
        reason = f"{blame.importer or self.failure.check} needs the module {blame.missing}, and does not declare that"
        if owner := next((known for known in owners if known.name in self.versions), next(iter(owners), None)):
            yield Move((Added(str(owner), reason, "fix", importers, install=owner.name not in self.versions),))

    def _for_advised_package(self) -> Iterator[Move]:
        """Follow an error's advice only if the package that gave it also names that package in its extras."""
        blame = self.failure.blame
        if blame.advised and blame.advised in self._optional_needs():
            reason = f"{blame.importer} asks for {blame.advised}, and declares it only in an extra"
            yield Move((Added(blame.advised, reason, "fix", (blame.importer,), install=True),))

    def _optional_needs(self) -> list[str]:
        """Return the packages that the importer declares, and that are not in the lock."""
        importer = self._locked_release(self.failure.blame.importer)
        if not importer or not importer.wheel:
            return []
        declared = filter(None, map(parse_declared, self.indexes.read_wheel(importer.wheel).requires))
        return sorted({need.name for need in declared if not need.url} - self.versions.keys())

    def _optional_needs_with(self, module: str) -> list[Requirement]:
        """Return those packages in the importer's extras whose newest wheel has the module."""
        likeliest_first = sorted(self._optional_needs(), key=lambda name: name != module.lower().replace("_", "-"))
        names = likeliest_first[:_MOST_OPTIONAL_NEEDS]

        def has_module(name: str) -> bool:
            wheels = [release.wheel for release in self._releases(name) if release.wheel]
            return bool(wheels) and module in self.indexes.read_wheel(wheels[-1]).modules

        return [Requirement(name) for name, has in zip(names, in_parallel(has_module, names), strict=True) if has]

    def _further_suspects(self) -> list[str]:
        """Return the rest of the traceback's packages, and then what those at odds depend on, the newest first."""
        packages = [package for package in self.lock.python_packages if package.name in self.at_odds]
        needed = {parse_requirement(need).name for package in packages for need in package.links.needs}
        names = sorted(needed & self.versions.keys())
        days = dict(zip(names, in_parallel(self._day_of, names), strict=True))
        candidates = dict.fromkeys((*self.failure.blame.involved, *sorted(names, key=days.__getitem__, reverse=True)))
        free = [name for name in candidates if name in self.versions and name not in (*self.at_odds, "torch")]
        return [name for name in free if not name.startswith("nvidia-") and self._older_steps(name)][
            :_MOST_FURTHER_SUSPECTS
        ]

    def _back_to(self, name: str, days: list[str]) -> Iterator[Move]:
        """Yield, for each day, the move to the series that was the newest then."""
        steps = self._older_steps(name)
        for day in days:
            at = next((at for at, (_, first_day) in enumerate(steps) if "" < first_day <= day), None)
            if at is not None and day < self._day_of(name):
                yield Move(tuple(added for added, _ in steps), at)

    def _back_by(self, name: str, places: tuple[int, ...]) -> Iterator[Move]:
        steps = tuple(added for added, _ in self._older_steps(name))
        yield from (Move(steps, at) for at in places if at < len(steps))

    def _forward(self, name: str) -> Iterator[Move]:
        """A kept pin, or a cap of another package, may have held it back."""
        newer = [release.version for release in self._allowed(name) if release.version > self.versions[name]]
        firsts = {version.release[:2]: version for version in reversed(newer)}
        if steps := tuple(self._added(name, f">={short(version)}") for version in sorted(firsts.values())):
            yield Move(steps, len(steps) - 1)

    def _older_steps(self, name: str) -> list[tuple[Added, str]]:
        """Return a cap for each older series, the nearest first, with the day on which that series began."""
        current = self.versions[name]
        older = [release for release in self._allowed(name) if release.version < current]
        firsts = {series_of(release.version): release for release in reversed(older)}
        steps = []
        above = current
        for first in firsts.values():
            steps.append((self._added(name, f"<{short(above)}"), first.day))
            above = first.version
        return steps

    def _added(self, name: str, specifier: str) -> Added:
        error = " ".join(_PLACE.sub("", self.failure.blame.error).split())
        if len(error) > _LONGEST_ERROR:
            error = error[:_LONGEST_ERROR].rpartition(" ")[0] + " ..."
        reason = f"{self.failure.check} failed with {name} {self.versions[name]}: {error}"
        return Added(name + specifier, reason, "fix", tuple(other for other in self.at_odds if other != name))

    def _days_of_partners(self, name: str) -> list[str]:
        """Return when the other packages at odds were released, the oldest first. They worked with `name` then."""
        days = [self._day_of(other) for other in self.at_odds if other != name]
        return sorted(filter(None, days))[:1] or self._day_of_pins()

    def _day_of_pins(self) -> list[str]:
        """Return the day of the user's newest exact pin, when the project probably last worked."""
        exact = [
            wanted.name for wanted in self.problem.request.limits if any(c.operator == "==" for c in wanted.specifier)
        ]
        return sorted(filter(None, in_parallel(self._day_of, exact)))[-1:]

    def _day_of(self, name: str) -> str:
        release = self._locked_release(name)
        return release.day if release else ""

    def _locked_release(self, name: str) -> Release | None:
        releases = self._releases(name) if name in self.versions else []
        return next((release for release in releases if release.version == self.versions[name]), None)

    def _allowed(self, name: str) -> list[Release]:
        limits = [limit.specifier for limit in self.problem.request.limits if limit.name == name and not limit.marker]
        return [
            release for release in self._releases(name) if all(is_within(release.version, limit) for limit in limits)
        ]

    def _releases(self, name: str) -> list[Release]:
        return list_releases(self.indexes, self.problem, name, Version(self.lock.stack.python))
