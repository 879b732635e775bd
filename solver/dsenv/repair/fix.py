"""Prove a lock, mend each check that fails, and put the result in place only if the whole proof then passes."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dsenv.errors import InputError, NoFitError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install.create import Creator
from dsenv.install.environment import Environment
from dsenv.install.generations import migrate
from dsenv.install.generations.folder import Commit, Generations
from dsenv.lock.check.inputs import staleness
from dsenv.lock.file import LockFile
from dsenv.lock.model import Lock
from dsenv.proof.report import Report
from dsenv.proof.runner import scratch_folder
from dsenv.repair.search import Search
from dsenv.repair.suspects import Suspects
from dsenv.repair.workbench import FailedCheck, Workbench
from dsenv.resolve.environments import releases
from dsenv.resolve.fixes import solve_with_more_fixes
from dsenv.resolve.prepare import Prepared, prepare
from dsenv.resolve.uv.indexes import Indexes
from dsenv.stack.model import Added
from dsenv.util.progress import SILENT


@dataclass(frozen=True, kw_only=True)
class Repair:
    """What `fix` found."""

    before: Lock
    lock: Lock  # the one that passes, or else `before`
    report: Report | None  # of the last proof; None if a package could not be built
    tried: tuple[str, ...] = ()
    obstacle: str = ""  # why no lock passes
    pins: tuple[str, ...] = ()  # the user's own requirements on the packages at odds

    @property
    def passed(self) -> bool:
        return not self.obstacle

    @property
    def added(self) -> tuple[Added, ...]:
        return tuple(added for added in self.lock.stack.added if added not in self.before.stack.added)

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "added": tuple(map(asdict, self.added)),
            "tried": self.tried,
            "obstacle": self.obstacle,
            "pins": self.pins,
            "report": self.report.to_json() if self.report else None,
        }


class Fixer:
    def __init__(self, creator: Creator, lock_file: Path, minutes: float) -> None:
        """`creator` has the lock that is in `lock_file`."""
        self.creator = creator
        self.lock_file = lock_file
        self.minutes = minutes
        self.progress = creator.context.progress
        self._quiet = replace(creator.context, progress=SILENT)
        self._deadline = time.monotonic() + minutes * 60
        self._tried: list[str] = []

    def fix(self, generations: Generations, *, dry_run: bool) -> Repair:
        self._refuse_stale_lock()
        self.creator.check(generations)
        if (report := self.creator.standing_report(generations)) and report.passed:
            return Repair(before=self.creator.lock, lock=self.creator.lock, report=report)
        if generations.is_format_1 and not dry_run:
            migrate.check_replaceable(generations.whole)
        with (
            LockFile.reserved(self.lock_file, self.progress) as file,
            generations.reserved(self.progress),
            reporting_full_disk(),
            cache.in_use(self.progress),
            scratch_folder() as scratch,
            generations.new(self.progress) as staged,
        ):
            if file.locks().get(self.creator.lock.name) != self.creator.lock:
                raise InputError("file-changed", f"{self.lock_file} was changed meanwhile.", "Run this again.")
            repair = self._search(Workbench(self.creator, staged, scratch))
            if repair.passed and not dry_run:
                generations.switch_to(staged, self.progress, self._commit(repair, file, staged))
            return repair

    def _refuse_stale_lock(self) -> None:
        """A trial solves again, and would bring in every change of the input files."""
        if stale := staleness(self.creator.lock, self.creator.source.base, self._quiet.table)[0]:
            hint = f"Run `dsenv solve -o {self.lock_file}` first."
            raise InputError("stale-lock", f"The lock is behind its inputs: {stale[0]}.", hint)

    def _search(self, workbench: Workbench) -> Repair:
        before = lock = self.creator.lock
        proven = []
        while True:
            report, failures = workbench.prove(lock)
            result = Repair(before=before, lock=before, report=report, tried=tuple(self._tried))
            if report and report.passed:
                return replace(result, lock=lock)
            if not failures:
                return replace(result, obstacle="The ops fail, and no other release of your packages changes that.")
            if blame := next((failure.blame for failure in failures if failure.blame.own_fault), None):
                return replace(result, obstacle=f"{blame.sentence} {_so_far(before, lock)}\n{blame.error}")
            if lock in proven:
                return replace(result, obstacle="What mends one check breaks another.")
            proven.append(lock)
            for failure in failures:
                current: FailedCheck | None = failure
                if lock is not proven[-1]:  # mending an earlier one may have changed it
                    current = workbench.rerun(lock, failure.check).failure
                if current is None:
                    continue
                mended = self._mend(workbench, lock, current)
                if mended is None:
                    return self._given_up(result, lock, current)
                lock = mended

    def _mend(self, workbench: Workbench, lock: Lock, failure: FailedCheck) -> Lock | None:
        search = Search(workbench, partial(self._relock, lock), self._suspects, self._deadline, self.progress)
        mended = search.mend(lock, failure)
        self._tried += search.tried
        return mended

    def _relock(self, lock: Lock, more: Sequence[Added]) -> Lock:
        return solve_with_more_fixes(self._quiet, lock, self.creator.source.base, more)

    def _suspects(self, lock: Lock, failure: FailedCheck) -> Suspects:
        return Suspects(self._indexes, self._prepared.problem, lock, failure)

    def _given_up(self, result: Repair, lock: Lock, failure: FailedCheck) -> Repair:
        blame = failure.blame
        outcome = "No release that your requirements allow mends that."
        if time.monotonic() > self._deadline:
            outcome = f"No change was found in {self.minutes:g} minutes."
        elif blame.missing:
            outcome += f" If you know which package has {blame.missing}, add it to your requirements."
        obstacle = f"`{failure.check}` fails: {blame.sentence} {outcome}\n{blame.error}"
        pins = self._suspects(lock, failure).pins_in_the_way()
        return replace(result, tried=tuple(self._tried), obstacle=obstacle, pins=tuple(pins))

    def _commit(self, repair: Repair, file: LockFile, staged: Environment) -> Commit:
        assert repair.report
        is_mended = repair.lock is not repair.before
        locks = {name: self._also_fixed(lock, repair) for name, lock in file.locks().items()} if is_mended else {}
        replace(self.creator, lock=repair.lock).remember(staged, repair.report)

        @contextmanager
        def commit() -> Iterator[None]:
            with file.writing(locks) if is_mended else nullcontext():
                self.creator.note_origin(staged)
                yield

        return commit

    def _also_fixed(self, lock: Lock, repair: Repair) -> Lock:
        """Another environment with the same releases has the same fault, so it gets the fix where it can."""
        if lock.name == repair.before.name:
            return repair.lock
        theirs, ours = releases(lock), releases(repair.before)
        fixes = [added for added in repair.added if added.by == "fix"]
        fixes = [
            fix for fix in fixes if all(theirs.get(name) == ours.get(name) for name in (fix.name, *fix.because_of))
        ]
        if not fixes:
            return lock
        try:
            return self._relock(lock, fixes)
        except NoFitError:
            self.progress.warn(f"The environment {lock.name} cannot have this fix. Run `dsenv fix --env {lock.name}`.")
            return lock

    @cached_property
    def _prepared(self) -> Prepared:
        lock = self.creator.lock
        return prepare(self._quiet, lock, self.creator.source.base)

    @cached_property
    def _indexes(self) -> Indexes:
        return Indexes(self._prepared.context.downloads, self._prepared.problem.request, ())


def _so_far(before: Lock, lock: Lock) -> str:
    found = [added.requirement for added in lock.stack.added if added.by == "fix" and added not in before.stack.added]
    if found:
        return f"It gets that far only with {' and '.join(found)}. Mend the rest, and run this again."
    return "No other release would mend that."
