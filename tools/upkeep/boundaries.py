"""Find where each package rule really starts to fail, by running one check of the proof on both sides."""

from __future__ import annotations

import bisect
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from dsenv.context import Context
from dsenv.errors import NoFitError
from dsenv.install.create import Creator
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.lock.model import Lock, locked_versions
from dsenv.machine.target import make_target
from dsenv.model.request import Request
from dsenv.repair.workbench import Workbench
from dsenv.resolve.previous.sources import KeptSources
from dsenv.resolve.solve import solve_lock
from dsenv.resolve.uv.indexes import Indexes
from dsenv.resolve.uv.releases import list_releases
from dsenv.stack.model import NO_FIXES
from dsenv.stack.problem import Problem
from dsenv.table.load import read_data
from dsenv.table.model import Table
from dsenv.table.rules import Rule
from dsenv.util.progress import SILENT
from dsenv.util.schema import Element

_PYTHON = "3.11"


@dataclass(frozen=True)
class Boundary:
    """Between the releases `low` and `high` of `package`, the check starts or stops to fail."""

    name: str
    rule: Rule
    package: str
    low: Version
    high: Version
    left_out: tuple[Version, ...]
    beside: tuple[str, ...]
    gpu: str
    check: str
    fails: re.Pattern[str]

    def agrees(self, record: dict[str, Any]) -> bool:
        """Return whether the rule, as it is now, forbids the side that failed and allows the side that worked."""
        if record.get("package") != self.package or record.get("beside") != list(self.beside):
            return False
        return self._forbids(record, "fails") and not self._forbids(record, "works")

    def _forbids(self, record: dict[str, Any], side: str) -> bool:
        versions = {name: Version(text) for name, text in record["versions"].items()}
        return self.forbids(versions, Version(record[side]))

    def forbids(self, versions: dict[str, Version], release: Version) -> bool:
        return bool(self.rule.unmet(versions | {self.package: release}, has_gpu=self.gpu != "none"))


def read_boundaries(path: Path, table: Table) -> Iterator[Boundary]:
    rules = {rule.name: rule for rule in table.packages.rules}
    for key, row in Element(read_data(path), str(path), "bad-table")["boundary"].items():
        row.only("rule", "package", "between", "leave-out", "beside", "gpu", "check", "fails")
        low, high = row["between"].words(Version)
        yield Boundary(
            name=key.text(),
            rule=rules[row["rule"].choice(rules)],
            package=row["package"].text(),
            low=low,
            high=high,
            left_out=row["leave-out"].words(Version) if row["leave-out"] else (),
            beside=row["beside"].words(str),
            gpu=row["gpu"].text("none"),
            check=row["check"].text(),
            fails=row["fails"].pattern(),
        )


class BoundaryFinder:
    """One scratch environment serves every boundary, so that a trial changes only the packages that differ."""

    def __init__(self, context: Context, work: Path) -> None:
        self.context = context
        self.work = work
        self._workbench: Workbench | None = None

    def find(self, boundary: Boundary) -> dict[str, Any]:
        """Return the record of the two neighbouring releases. The rule's own bound is the first guess."""
        releases = self._releases(boundary)
        versions = locked_versions(self._lock(boundary, releases[0]))
        of_rule = {
            name: versions[name].partition("+")[0]
            for name in (*boundary.rule.when, *boundary.rule.needs)
            if name in versions
        }
        others = {name: Version(text) for name, text in of_rule.items() if name != boundary.package}

        @cache
        def error_at(place: int) -> str:
            return self._error(boundary, releases[place])

        predicted = [boundary.forbids(others, release) for release in releases]
        place = next((at for at in range(1, len(releases)) if predicted[at] != predicted[0]), 1)
        if bool(error_at(place)) == bool(error_at(place - 1)):
            fails_low = bool(error_at(0))
            if fails_low == bool(error_at(len(releases) - 1)):
                raise NoFitError("no-boundary", f"{boundary.name}: both ends {'fail' if fails_low else 'work'}.")
            low, high = (place + 1, len(releases) - 1) if bool(error_at(place)) == fails_low else (1, place - 1)
            place = bisect.bisect_left(
                range(len(releases)), True, low, high, key=lambda at: bool(error_at(at)) != fails_low
            )
        failing, working = (place, place - 1) if error_at(place) else (place - 1, place)
        return {
            "rule": boundary.rule.name,
            "package": boundary.package,
            "works": str(releases[working]),
            "fails": str(releases[failing]),
            "beside": list(boundary.beside),
            "check": boundary.check,
            "error": error_at(failing),
            "date": time.strftime("%Y-%m-%d"),
            "versions": {name: str(version) for name, version in others.items()},
        }

    def close(self) -> None:
        if self._workbench:
            self._workbench.staged.remove()

    def _releases(self, boundary: Boundary) -> list[Version]:
        problem = Problem.of(self.context.table, make_target(self.context.table, ["none"]), Request())
        indexes = Indexes(self.context.downloads, problem.request, ())
        releases = list_releases(indexes, problem, boundary.package, Version(_PYTHON))
        between = [release.version for release in releases if boundary.low <= release.version <= boundary.high]
        return [version for version in between if version not in boundary.left_out]

    def _lock(self, boundary: Boundary, release: Version) -> Lock:
        """Solve without the rule. The others stay, so that their errors do not get in the way."""
        table = self.context.table
        kept = [rule for rule in table.packages.rules if rule is not boundary.rule and not rule.wrong_results]
        rows = replace(table.packages, rules=tuple(kept))
        context = Context(replace(table, packages=rows))
        request = Request(requirements=(*boundary.beside, f"{boundary.package}=={release}"), python=_PYTHON)
        target = make_target(table, [boundary.gpu], None if boundary.gpu == "none" else "550", "2.28", "linux-64")
        return solve_lock(context, target, request, self.work, None, NO_FIXES, KeptSources())

    def _error(self, boundary: Boundary, release: Version) -> str:
        """Return the expected error, or "" if the check passes. Raise if it fails in another way."""
        with self.context.progress.step(f"{boundary.check}, with {boundary.package} {release}"):
            lock = self._lock(boundary, release)
            verdict = self._workbench_for(lock).rerun(lock, boundary.check)
        said = verdict.failure.blame.error if verdict.failure else " ".join(why for _, why in verdict.gaps)
        if boundary.fails.search(said):
            return re.sub(r"\S+://\S+|(?<![\w.:/])/(?:[^\s/'\"]+/)+", "", said)[:200]
        if not verdict.passed and not (verdict.failure and verdict.failure.blame.is_wrong_result):
            raise NoFitError("no-boundary", f"{boundary.name}: {release} fails in another way: {said}")
        return ""

    def _workbench_for(self, lock: Lock) -> Workbench:
        if not self._workbench:
            table = self.context.table  # the proof must not leave out what a rule says is broken
            rows = replace(table.packages, rules=tuple(replace(rule, breaks="") for rule in table.packages.rules))
            context = replace(self.context, table=replace(table, packages=rows), progress=SILENT)
            creator = Creator(context, lock, PackageSource(context.downloads, self.work), ignore_gpu=True)
            scratch = self.work / "scratch"
            scratch.mkdir(parents=True, exist_ok=True)
            self._workbench = Workbench(creator, Environment(self.work / "boundary"), scratch)
        return self._workbench
