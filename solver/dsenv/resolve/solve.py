"""`plan` and `solve`: from what the user gave to a stack, or to a whole lock."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dsenv.context import Context
from dsenv.errors import NoFitError
from dsenv.fetch import cache
from dsenv.model.machine import Target
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.request import Request
from dsenv.project.inputs import Inputs
from dsenv.resolve.prepare import Prepared, for_some_python
from dsenv.resolve.previous.sources import KeptSources
from dsenv.stack.choose import choose
from dsenv.stack.describe import make_plan, stack_versions
from dsenv.stack.model import Fixes, Plan, Stack, part_versions
from dsenv.util.log import log

if TYPE_CHECKING:
    from dsenv.lock.model import Lock
    from dsenv.resolve.previous.pins import PreviousPins
    from dsenv.resolve.stack_fit import Fit


def plan_stack(context: Context, target: Target, given: Request) -> Plan:
    """Pick the stack. uv is asked only if there are other packages than torch and DeepSpeed."""
    return for_some_python(context, target, given, Path.cwd(), None, _plan)


def _plan(prepared: Prepared) -> Plan:
    problem = prepared.problem
    answer = choose(problem)
    has_others = problem.request.conda or any(wanted.name not in PACKAGE_PARTS for wanted in problem.request.wanted)
    rules = problem.table.packages.rules
    if has_others or any(rule.unmet(stack_versions(answer), has_gpu=bool(problem.target.gpus)) for rule in rules):
        with cache.in_use(prepared.context.progress), _naming_lines(prepared.inputs):
            plan = _plan_with_packages(prepared)
    else:
        plan = make_plan(problem, answer, prepared.warnings)
    _log_stack(plan.stack)
    return plan


def _plan_with_packages(prepared: Prepared) -> Plan:
    from dsenv.resolve.held_back import held_back
    from dsenv.resolve.locking import Locker, with_driver

    locker = Locker(prepared.context, prepared.problem)
    fit = locker.fit(for_plan=True)
    builds = locker.builds(fit)
    native = locker.native_needs(builds)
    limits = [limit for limit in held_back(locker, fit) if limit.sentence]
    warnings = (*prepared.warnings, *locker.warnings, *(limit.sentence for limit in limits if limit.is_assumed))
    plan = make_plan(fit.problem, fit.answer, tuple(dict.fromkeys(warnings)))
    return replace(
        plan,
        stack=with_driver(plan.stack, locker.binaries(fit).oldest_driver()),
        not_newer=(*(limit.sentence.rstrip(".") for limit in limits), *plan.not_newer),
        builds=tuple(builds.planned()),
        native=native,
    )


def solve_lock(
    context: Context,
    target: Target,
    given: Request,
    base: Path,
    previous: PreviousPins | None,
    fixes: Fixes,
    sources: KeptSources,
) -> Lock:
    """Pick the stack and pin every package. The `previous` pins stay where they fit, and `sources` always do."""
    if previous:
        for name in previous.unknown_upgrades():
            context.progress.warn(f"{name} is not in the lock, so there is nothing of that name to upgrade.")
    lock = partial(_lock, previous=previous, fixes=fixes, sources=sources)
    with cache.in_use(context.progress):
        return for_some_python(context, target, given, base, previous, lock)


def _lock(prepared: Prepared, previous: PreviousPins | None, fixes: Fixes, sources: KeptSources) -> Lock:
    from dsenv.lock.check_integrity import require_integrity
    from dsenv.lock.read import parse_lock
    from dsenv.lock.write import dump_lock
    from dsenv.resolve.held_back import held_back, still_held
    from dsenv.resolve.locking import Locker

    context = prepared.context
    choose(prepared.problem)  # a refusal comes before any download
    locker = Locker(context, prepared.problem, previous, fixes)
    sources = sources.beside(prepared.problem.request)
    if not prepared.problem.request.default_sources_only:
        locker.pypi.indexes.keep(sources.indexes)
    locker.pypi.indexes.lost.update(package.name for package in sources.by_address)

    held: dict[str, str] = {}

    def find_limits(fit: Fit) -> None:
        held.update(still_held(previous, fit) if previous else {})
        if not fixes.must_fit:  # `dsenv fix` only tries it
            compiles = any(not build.prebuilt for build in locker.builds(fit).planned())
            for limit in held_back(locker, fit):
                held.update(limit.packages)
                if limit.sentence and (limit.is_assumed or compiles):
                    context.progress.warn(limit.sentence)

    def vet(lock: Lock) -> None:
        sources.check(replace(lock, released=sources.released))
        sources.check_replaced_files(lock, locker.pypi.indexes)
        require_integrity(lock, context.site.integrity)

    with sources.explaining(locker.pypi.indexes.lost), _naming_lines(prepared.inputs):
        lock = locker.lock(prepared.inputs, find_limits, vet)
    lock = replace(lock, held_back=tuple(sorted(held.items())))
    _log_stack(lock.stack)
    # Through its own text, so that no lock is handed out that could not be read again.
    return replace(parse_lock(dump_lock(lock), "the new lock"), released=sources.released)


@contextmanager
def _naming_lines(inputs: Inputs) -> Iterator[None]:
    """Add to a refusal by uv where the user's files ask for the packages that it blames."""
    try:
        yield
    except NoFitError as error:
        blamed = set(re.findall(r"(?:you require|no version of|Because|[,-]|and) ([a-z0-9][\w.-]*)", error.message))
        entries = [entry for entry in inputs.declared if entry.location.file and entry.name in blamed][:6]
        if error.code != "pypi-conflict" or not entries:
            raise
        places = "; ".join(f"{entry.location} has {entry.text}" for entry in entries)
        hint = f"{error.hint} {places}.".strip()
        for entry in [entry for entry in entries if entry.conda_name][:1]:
            hint += f" If only conda has {entry.conda_name}, remove its line, and pass --conda {entry.conda_name}."
        raise NoFitError(error.code, error.message, hint) from error


def _log_stack(stack: Stack) -> None:
    for part, version in part_versions(stack).items():
        if version:
            log.debug("decided: %s %s: %s", part, version, stack.reasons[part])
    for added in stack.added:
        log.debug("decided: %s: %s", added.requirement, added.reason)
