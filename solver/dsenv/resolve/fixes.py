"""What a new solve does with the requirements that `dsenv fix` wrote into the previous lock."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from dsenv.context import Context
from dsenv.lock.model import Lock, versions_with_python
from dsenv.model.machine import Target
from dsenv.model.request import Request
from dsenv.model.requirements import parse_requirement
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.previous.sources import KeptSources
from dsenv.resolve.solve import solve_lock
from dsenv.stack.model import Added, Fixes


def fixes_of(lock: Lock) -> list[Added]:
    return [added for added in lock.stack.added if added.by == "fix"]


def solve_again(
    context: Context,
    target: Target,
    request: Request,
    base: Path,
    previous: Lock,
    pins: PreviousPins | None,
    upgrade: Collection[str] = (),
    sources: KeptSources | None = None,
) -> Lock:
    """Solve with the sources and the fixes of `previous`. A fix goes if it is in `upgrade`, or its cause has left."""
    sources = sources or KeptSources.of(previous)
    released = set(map(canonicalize_name, upgrade))
    fixes = [fix for fix in fixes_of(previous) if fix.name not in released]
    lock = solve_lock(context, target, request, base, pins, Fixes(tuple(fixes)), sources)
    before, now = versions_with_python(previous), versions_with_python(lock)
    needed = [fix for fix in fixes if fix.name in now and all(name in now for name in fix.because_of)]
    if needed != fixes:
        return solve_lock(context, target, request, base, pins, Fixes(tuple(needed)), sources)
    for fix in fixes_of(lock):
        if changed := [name for name in fix.because_of if before.get(name) != now[name]]:
            context.progress.warn(
                f"`dsenv fix` found {fix.requirement} for another release of {changed[0]}. It is kept. "
                f"To do without it, pass --upgrade-package {fix.name}."
            )
    return lock


def solve_with_more_fixes(context: Context, lock: Lock, base: Path, more: Sequence[Added]) -> Lock:
    """Return the lock with as few other changes as `more` allows. Raise a NoFitError if one of those cannot be had."""
    kept = [fix for fix in fixes_of(lock) if not any(_replaces(new, fix) for new in more)]
    fixes = Fixes((*kept, *more), must_fit=True)
    return solve_lock(context, lock.target, lock.request, base, PreviousPins(lock), fixes, KeptSources.of(lock))


def _replaces(new: Added, old: Added) -> bool:
    ranges = [parse_requirement(added.requirement).specifier for added in (new, old)]
    return new.name == old.name and not old.install and ranges[0].is_subset(ranges[1])
