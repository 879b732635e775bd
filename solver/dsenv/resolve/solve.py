"""`plan` and `solve`: from what the user gave to a stack, or to a whole lock."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from dsenv.context import Context
from dsenv.model.machine import Target
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.request import Request
from dsenv.resolve.prepare import prepare
from dsenv.stack.choose import choose
from dsenv.stack.describe import make_plan, stack_versions
from dsenv.stack.model import Fixes, Plan, Stack, part_versions
from dsenv.util.log import log

if TYPE_CHECKING:
    from dsenv.lock.model import Lock


def plan_stack(context: Context, target: Target, given: Request) -> Plan:
    """Pick the stack. uv is asked only if there are other packages than torch and DeepSpeed."""
    prepared = prepare(context, target, given, Path.cwd())
    problem = prepared.problem
    answer = choose(problem)
    warnings = prepared.warnings
    has_others = problem.request.conda or any(wanted.name not in PACKAGE_PARTS for wanted in problem.request.wanted)
    rules = problem.table.packages.rules
    if has_others or any(rule.unmet(stack_versions(answer), has_gpu=bool(target.gpus)) for rule in rules):
        from dsenv.resolve.locking import Locker

        locker = Locker(prepared.context, problem)
        fit = locker.fit(for_plan=True)
        problem, answer, warnings = fit.problem, fit.answer, (*warnings, *locker.warnings)
    plan = make_plan(problem, answer, warnings)
    _log_stack(plan.stack)
    return plan


def solve_lock(
    context: Context,
    target: Target,
    given: Request,
    base: Path,
    keep: Lock | None,
    upgrade: Collection[str],
    fixes: Fixes,
) -> Lock:
    """Pick the stack and pin every package.

    The pins of `keep` stay where they fit, but for the packages in `upgrade`.
    """
    from dsenv.lock.read import parse_lock
    from dsenv.lock.write import dump_lock
    from dsenv.resolve.locking import Locker
    from dsenv.resolve.previous_pins import PreviousPins

    previous = PreviousPins(keep, upgrade) if keep else None
    if previous:
        for name in previous.unknown_upgrades():
            context.progress.warn(f"{name} is not in the lock, so there is nothing of that name to upgrade.")
    prepared = prepare(context, target, given, base, previous)
    choose(prepared.problem)  # a refusal comes before any download
    lock = Locker(prepared.context, prepared.problem, previous, fixes).lock(prepared.inputs)
    _log_stack(lock.stack)
    # Through its own text, so that no lock is handed out that could not be read again.
    return parse_lock(dump_lock(lock), "the new lock")


def _log_stack(stack: Stack) -> None:
    for part, version in part_versions(stack).items():
        if version:
            log.debug("decided: %s %s: %s", part, version, stack.reasons[part])
    for added in stack.added:
        log.debug("decided: %s: %s", added.requirement, added.reason)
