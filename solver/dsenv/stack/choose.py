"""Pick a stack, or refuse."""

from __future__ import annotations

from dsenv.stack.problem import Problem
from dsenv.stack.refusal import check_machines, refusal
from dsenv.table.combination import Combination


def choose(problem: Problem) -> Combination:
    """Return the best stack that fits. If none does, raise a NoFitError that says why, and what would."""
    check_machines(problem.table, problem.target)
    answer = problem.best_answer()
    if answer is None:
        raise refusal(problem)
    return answer
