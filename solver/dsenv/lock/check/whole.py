"""`dsenv check`: is a lock in step with its inputs, true to its files and the table, and fit for its machines?"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dsenv.inputs.read import Inputs
from dsenv.lock.check.code import unlocked_imports
from dsenv.lock.check.inputs import misplaced_packages, staleness
from dsenv.lock.check.links import unasked_packages, unfounded_natives, unmet_needs
from dsenv.lock.check.manifest import behind_manifest, manifest_of
from dsenv.lock.check.stack import stack_problems, unknown_to_table
from dsenv.lock.faults import known_faults
from dsenv.lock.format.read import named_lock, read_locks
from dsenv.lock.model import Lock, Locks
from dsenv.lock.suitability import misfits
from dsenv.model.machine import Target
from dsenv.table.model import Table


@dataclass(frozen=True)
class LockProblem:
    code: Literal["stale", "inconsistent", "unknown", "unfit", "faulty", "unconfirmed"]
    message: str


# Checks one environment, given the folder where its paths start, the table, and the further machines that it must fit.
Checker = Callable[[Lock, Path, Table, Target | None], list[LockProblem]]


def check_file(path: Path, env: str | None, table: Table, target: Target | None, checker: Checker) -> list[LockProblem]:
    """Return what is wrong with a lock's environments, or with `env` alone. Each machine of `target` must fit one."""
    locks = read_locks(path)
    chosen = {env: named_lock(locks, env, str(path))} if env else locks
    found = [(name, LockProblem("stale", why)) for name, why in _behind_manifest(path, locks, table)]
    found = [(name, problem) for name, problem in found if not name or name in chosen]
    for name, lock in chosen.items():
        of_target = target if len(chosen) == 1 else None
        found += [(name, problem) for problem in checker(lock, path.resolve().parent, table, of_target)]
    if target and len(chosen) > 1:
        for machine in target.machines:
            reasons = {name: misfits(lock, machine, table) for name, lock in chosen.items()}
            if all(reasons.values()):
                found += [(name, LockProblem("unfit", f"{machine.label}: {why[0]}")) for name, why in reasons.items()]
    holders: dict[LockProblem, list[str]] = {}
    for name, problem in found:
        holders.setdefault(problem, []).append(name)
    return [
        replace(problem, message=f"{', '.join(names)}: {problem.message}") if any(names) else problem
        for problem, names in holders.items()
    ]


def why_stale(path: Path, locks: Locks, table: Table) -> str:
    """Return one reason why the lock is behind its inputs, or "" if it is not."""
    reasons = [why for _, why in _behind_manifest(path, locks, table)]
    for lock in locks.values():
        reasons = reasons or staleness(lock, path.resolve().parent, table)[0]
    return reasons[0] if reasons else ""


def _behind_manifest(path: Path, locks: Locks, table: Table) -> list[tuple[str, str]]:
    manifest = manifest_of(path)
    return list(behind_manifest(locks, manifest, table)) if manifest else []


def check_lock(lock: Lock, base: Path, table: Table, target: Target | None) -> list[LockProblem]:
    """Return what is wrong with the lock. Its input files are looked for from `base`. It must also fit `target`."""
    stale, inputs = staleness(lock, base, table)
    inconsistent = [*stack_problems(lock, table), *(misplaced_packages(lock, inputs, table) if inputs else ())]
    if lock.has_links:
        inconsistent += [*unfounded_natives(lock, table), *link_problems(lock, table, inputs)]
    problems = [LockProblem("stale", message) for message in (*stale, *unlocked_imports(lock, base, table))]
    problems += [LockProblem("inconsistent", message) for message in dict.fromkeys(inconsistent)]
    problems += [LockProblem("unknown", message) for message in unknown_to_table(lock, table)]
    refused = [fault for fault in known_faults(lock, base, table) if fault.is_refused]
    problems += [LockProblem("faulty", f"{fault.message} (the rule {fault.rule})") for fault in refused]
    also = target.machines if target else ()
    for machine in dict.fromkeys((*also, *lock.target.machines)):
        problems += [LockProblem("unfit", f"{machine.label}: {why}") for why in misfits(lock, machine, table)]
    return problems


def link_problems(lock: Lock, table: Table, inputs: Inputs | None) -> Iterable[str]:
    """Return what is missing and what is there unasked. The lock must have links."""
    return [*unmet_needs(lock, table), *unasked_packages(lock, table, inputs.request if inputs else None)]
