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
from dsenv.inputs.read import Inputs
from dsenv.model.hold import HeldBack
from dsenv.model.machine import Target
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.request import Request
from dsenv.resolve.prepare import Prepared, for_some_python
from dsenv.resolve.previous.sources import KeptSources
from dsenv.stack.choose import choose
from dsenv.stack.describe import make_plan, stack_versions
from dsenv.stack.model import Fixes, Plan, Stack, part_versions
from dsenv.util.log import log
from dsenv.util.progress import SILENT

if TYPE_CHECKING:
    from dsenv.lock.model import Lock
    from dsenv.resolve.answer import Answer
    from dsenv.resolve.previous.pins import PreviousPins


def plan_stack(context: Context, target: Target, given: Request) -> Plan:
    """Pick the stack. uv is asked only if there are other packages than torch and DeepSpeed."""
    return for_some_python(context, target, given, Path.cwd(), None, _plan)


def contradicts_itself(context: Context, target: Target, given: Request, base: Path) -> bool:
    """Return whether there is a stack for the request, and its packages cannot be resolved on any Python."""
    from dsenv.resolve.packages import Packages

    def has_no_answer(prepared: Prepared) -> bool:
        packages = Packages(prepared.context, prepared.problem)
        packages.declare_metadata()
        return bool(prepared.problem.any_answer()) and not packages.loop(for_plan=True).asker.ask([], widely=True)

    with cache.in_use(context.progress):
        return for_some_python(context.with_progress(SILENT), target, given, base, None, has_no_answer)


def _plan(prepared: Prepared) -> Plan:
    problem = prepared.problem
    answer = choose(problem)
    has_others = problem.request.conda or any(wanted.name not in PACKAGE_PARTS for wanted in problem.request.wanted)
    rules = problem.table.packages.rules
    has_project = problem.project.uses or problem.project.notes
    if (
        has_others
        or has_project
        or any(rule.unmet(stack_versions(answer), has_gpu=bool(problem.target.gpus)) for rule in rules)
    ):
        with cache.in_use(prepared.context.progress), _naming_lines(prepared.inputs):
            plan = _plan_with_packages(prepared)
    else:
        plan = make_plan(problem, answer, prepared.warnings)
    _log_stack(plan.stack)
    return plan


def _plan_with_packages(prepared: Prepared) -> Plan:
    from dsenv.resolve.builds.plan import Builds
    from dsenv.resolve.held_back import machine_costs
    from dsenv.resolve.inspect.binaries import Binaries
    from dsenv.resolve.locking import with_driver
    from dsenv.resolve.packages import Packages

    packages = Packages(prepared.context, prepared.problem)
    solution = packages.solve(for_plan=True)
    answer = solution.answer
    builds = Builds(answer)
    native, of_native = builds.native_needs()
    for warning in of_native:
        prepared.context.progress.warn(warning)
    costs = [cost for cost in machine_costs(packages, answer) if cost.sentence]
    warnings = (
        *prepared.warnings,
        *solution.warnings,
        *of_native,
        *(cost.sentence for cost in costs if cost.is_assumed),
    )
    plan = make_plan(solution.problem, answer.stack, tuple(dict.fromkeys(warnings)))
    return replace(
        plan,
        stack=with_driver(plan.stack, Binaries(answer).oldest_driver()),
        not_newer=(*(cost.sentence.rstrip(".") for cost in costs), *plan.not_newer),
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
    from dsenv.lock.check.integrity import require_integrity
    from dsenv.lock.format.read import parse_lock
    from dsenv.lock.format.write import dump_lock
    from dsenv.resolve.builds.plan import Builds
    from dsenv.resolve.held_back import machine_costs, still_held
    from dsenv.resolve.locking import Locker
    from dsenv.resolve.packages import Packages

    context = prepared.context
    choose(prepared.problem)  # a refusal comes before any download
    packages = Packages(context, prepared.problem, previous, fixes)
    indexes = packages.pypi.indexes
    sources = sources.beside(prepared.problem.request)
    if not prepared.problem.request.default_sources_only:
        indexes.keep(sources.indexes)
    indexes.lost.update(package.name for package in sources.by_address)

    held: dict[str, HeldBack] = {}

    def find_held_back(answer: Answer) -> None:
        if previous:
            held.update({line.package: line for line in still_held(previous, answer)})
        if fixes.must_fit:  # `dsenv fix` only tries it
            return
        compiles = any(not build.prebuilt for build in Builds(answer).planned())
        for cost in machine_costs(packages, answer):
            held.update({line.package: line for line in cost.packages})
            if cost.sentence and (cost.is_assumed or compiles):
                context.progress.warn(cost.sentence)

    def vet(lock: Lock) -> None:
        sources.check(replace(lock, released=sources.released))
        sources.check_replaced_files(lock, indexes)
        require_integrity(lock, context.site.integrity)

    with sources.explaining(indexes.lost), _naming_lines(prepared.inputs):
        lock = Locker(packages).lock(prepared.inputs, find_held_back, vet)
    lock = replace(lock, held_back=tuple(sorted(held.values())))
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
        hint = f"{error.hint}\n{places}.".strip()
        for entry in [entry for entry in entries if entry.conda_name][:1]:
            hint += f" If only conda has {entry.conda_name}, remove its line, and pass --conda {entry.conda_name}."
        raise NoFitError(error.code, error.message, hint) from error


def _log_stack(stack: Stack) -> None:
    for part, version in part_versions(stack).items():
        if version:
            log.debug("decided: %s %s: %s", part, version, stack.reasons[part])
    for added in stack.added:
        log.debug("decided: %s: %s", added.requirement, added.reason)
