"""Search for the smallest change that makes one failing check pass."""

from __future__ import annotations

import bisect
import heapq
import itertools
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from dsenv.errors import NoFitError
from dsenv.lock.model import Lock, versions_with_python
from dsenv.repair.suspects import Move, Suspects
from dsenv.repair.workbench import FailedCheck, Verdict, Workbench
from dsenv.stack.model import Added
from dsenv.util.log import log
from dsenv.util.progress import Progress

_MOST_MOVES = 6
Moves = tuple[Move, ...]


class Search:
    """First finds any change that passes, and then makes each part of it as small as it can be."""

    def __init__(
        self,
        workbench: Workbench,
        relock: Callable[[Sequence[Added]], Lock],
        suspects_of: Callable[[Lock, FailedCheck], Suspects],
        deadline: float,
        progress: Progress,
    ) -> None:
        """`relock` solves with more requirements. No trial starts after `deadline`, a time.monotonic() value."""
        self.workbench = workbench
        self.relock = relock
        self.suspects_of = suspects_of
        self.deadline = deadline
        self.progress = progress
        self.tried: list[str] = []
        self._locks: dict[tuple[Added, ...], Lock | None] = {}
        self._verdicts: dict[frozenset[tuple[str, str]], Verdict] = {}

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def mend(self, lock: Lock, failure: FailedCheck) -> Lock | None:
        """Return a lock with which the check passes, or None."""
        self._verdicts[_identity(lock)] = Verdict(failure=failure)
        moves = self._any_that_pass(failure)
        return None if moves is None else self._lock_with(self._smallest(moves, failure.check))

    def _any_that_pass(self, failure: FailedCheck) -> Moves | None:
        """Try the likeliest moves first. One that brings a new error may be half of the way, so it is built upon.

        The first trial is a plain solve, which mends a lock that is older than the table's rules.
        """
        order = itertools.count()
        queue: list[tuple[int, int, Moves]] = [(0, next(order), ())]
        seen_errors = set()
        while queue and not self.is_out_of_time:
            cost, _, moves = heapq.heappop(queue)
            lock, verdict = self._lock_with(moves), self._verdict(moves, failure.check)
            if verdict.passed:
                return moves
            if not lock or not verdict.failure or len(moves) == _MOST_MOVES:
                continue
            error = re.sub(r"\d+", "", verdict.failure.blame.error)
            if error not in seen_errors:
                seen_errors.add(error)
                for place, move in enumerate(self.suspects_of(lock, verdict.failure).moves()):
                    others = tuple(
                        earlier for earlier in moves if earlier.added.install or earlier.added.name != move.added.name
                    )
                    heapq.heappush(queue, (cost + place, next(order), (*others, move)))
        return None

    def _smallest(self, moves: Moves, check: str) -> Moves:
        for move in moves[:-1]:  # a later move may have made it needless
            fewer = tuple(earlier for earlier in moves if earlier is not move)
            if not move.added.install and self._passes(fewer, check):
                moves = fewer
        for place in range(len(moves)):
            moves = self._with_smallest_step(moves, place, check)
        return moves

    def _with_smallest_step(self, moves: Moves, place: int, check: str) -> Moves:
        def at_step(at: int) -> Moves:
            return (*moves[:place], replace(moves[place], at=at), *moves[place + 1 :])

        smaller_steps = range(moves[place].at)
        return at_step(bisect.bisect_left(smaller_steps, True, key=lambda at: self._passes(at_step(at), check)))

    def _passes(self, moves: Moves, check: str) -> bool:
        return not self.is_out_of_time and self._verdict(moves, check).passed

    def _verdict(self, moves: Moves, check: str) -> Verdict:
        lock = self._lock_with(moves)
        if lock is None:
            return Verdict()
        if _identity(lock) not in self._verdicts:
            title = " and ".join(move.added.requirement for move in moves) or "the table's rules"
            self.tried.append(title)
            with self.progress.step(f"Trying {title}, for `{check}`"):
                verdict = self._verdicts[_identity(lock)] = self.workbench.rerun(lock, check)
            log.debug("decided: with %s, %s", title, verdict.failure.blame.error if verdict.failure else verdict)
        return self._verdicts[_identity(lock)]

    def _lock_with(self, moves: Moves) -> Lock | None:
        added = tuple(move.added for move in moves)
        if added not in self._locks:
            try:
                self._locks[added] = self.relock(added)
            except NoFitError as error:
                log.debug("decided: no trial, as there is no lock. %s", error.message)
                self._locks[added] = None
        return self._locks[added]


def _identity(lock: Lock) -> frozenset[tuple[str, str]]:
    return frozenset(versions_with_python(lock).items())
