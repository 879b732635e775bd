"""`dsenv check`: is a lock in step with its inputs, consistent with the table, and fit for its machines? Offline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.errors import InputError
from dsenv.lock.fit import broken_stack_rules, locked_rows, misfits
from dsenv.lock.manifest_fit import behind_manifest, manifest_of
from dsenv.lock.model import Lock, Locks, locked_versions, versions_with_python
from dsenv.lock.read import named_lock, read_locks
from dsenv.model.machine import Target
from dsenv.model.request import Request, version_ranges
from dsenv.model.requirements import allows_series, marker_applies, version_range
from dsenv.project.ds_config import ops_to_build
from dsenv.project.inputs import read_inputs
from dsenv.project.requirement import UNNAMED
from dsenv.stack.model import part_versions, torch_variant
from dsenv.table.model import Table


@dataclass(frozen=True)
class LockProblem:
    code: Literal["stale", "inconsistent", "unfit"]
    message: str


def check_file(path: Path, env: str | None, table: Table, target: Target | None) -> list[LockProblem]:
    """Return what is wrong with a lock's environments, or with `env` alone. Each machine of `target` must fit one."""
    locks = read_locks(path)
    chosen = {env: named_lock(locks, env, str(path))} if env else locks
    found = [(name, LockProblem("stale", why)) for name, why in _behind_manifest(path, locks, table)]
    found = [(name, problem) for name, problem in found if not name or name in chosen]
    for name, lock in chosen.items():
        of_target = target if len(chosen) == 1 else None
        found += [(name, problem) for problem in check_lock(lock, path.resolve().parent, table, of_target)]
    for machine in target.machines if target and len(chosen) > 1 else ():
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
        reasons = reasons or [*_stale(lock, path.resolve().parent), *_unbuilt_ops(lock, path.resolve().parent, table)]
    return reasons[0] if reasons else ""


def _behind_manifest(path: Path, locks: Locks, table: Table) -> list[tuple[str, str]]:
    manifest = manifest_of(path)
    return list(behind_manifest(locks, manifest, table)) if manifest else []


def check_lock(lock: Lock, base: Path, table: Table, target: Target | None) -> list[LockProblem]:
    """Return what is wrong with the lock. Its input files are looked for from `base`. It must also fit `target`."""
    problems = [LockProblem("stale", message) for message in (*_stale(lock, base), *_unbuilt_ops(lock, base, table))]
    problems += [LockProblem("inconsistent", message) for message in _inconsistent(lock, table)]
    also = target.machines if target else ()
    for machine in dict.fromkeys((*also, *lock.target.machines)):
        problems += [LockProblem("unfit", f"{machine.label}: {why}") for why in misfits(lock, machine, table)]
    return problems


def _stale(lock: Lock, base: Path) -> list[str]:
    try:
        inputs = read_inputs(lock.request, base, lock.target.platform)
    except InputError as error:
        return [f"its inputs can no longer be read: {error.message.rstrip('.')}"]
    if unmet := [*_unmet_requirements(lock, inputs.request), *_unmet_ranges(lock, inputs.request)]:
        return unmet
    if inputs.digest != lock.inputs_digest:
        files = " or ".join((*lock.request.files, *lock.request.constraint_files))
        return [f"the requirements in {files} have changed since it was solved"]
    return []


def _unbuilt_ops(lock: Lock, base: Path, table: Table) -> list[str]:
    try:
        ops = ops_to_build(lock.request.ds_configs, base, table, has_gpu=bool(lock.target.gpus))
    except InputError as error:
        return [f"its DeepSpeed config can no longer be read: {error.message.rstrip('.')}"]
    return [f"{name} now needs the op {op}" for op, name in ops.items() if op not in lock.stack.ops]


def _unmet_requirements(lock: Lock, request: Request) -> Iterator[str]:
    versions = locked_versions(lock)
    from_conda = {file.name.replace("_", "-") for file in lock.conda}
    for wanted in request.limits:
        if wanted.name == UNNAMED or not marker_applies(
            wanted.marker, lock.target.platform, Version(lock.stack.python)
        ):
            continue
        locked = versions.get(wanted.name)
        if locked is None and wanted in request.wanted and wanted.name not in from_conda:
            yield f"{wanted.name} is asked for and not locked"
        elif locked and not _satisfies(locked, wanted, torch_variant(lock.stack)):
            yield f"{wanted.name}{wanted.specifier} is asked for, and {locked} is locked"


def _satisfies(locked: str, wanted: Requirement, variant: str) -> bool:
    """PyPI's torchvision 0.16.2 is what `torchvision==0.16.2+cu121` asks for, if torch is a cu121 build."""
    with_variant = f"{locked.partition('+')[0]}+{variant}"
    return locked in wanted.specifier or with_variant in wanted.specifier


def _unmet_ranges(lock: Lock, request: Request) -> Iterator[str]:
    for part, asked in version_ranges(request).items():
        locked = part_versions(lock.stack)[part]
        if asked and locked and not allows_series(version_range(part, asked), Version(locked)):
            yield f"{part} {asked} is asked for, and {locked} is locked"


def _inconsistent(lock: Lock, table: Table) -> Iterator[str]:
    yield from broken_stack_rules(lock, table)
    rows = locked_rows(lock, table)
    versions = versions_with_python(lock)
    for cap in table.caps:
        locked = versions.get(cap.requirement.name)
        if locked and cap.when.applies(rows) and locked not in cap.requirement.specifier:
            yield f"{cap.explain(rows)}, and {cap.requirement.name} {locked} is locked"
    for added in lock.stack.added:
        locked = versions.get(added.name)
        if added.because_of and locked and locked not in Requirement(added.requirement).specifier:
            yield f"it has {added.requirement} among its added requirements, and {locked} is locked"
    for defect in table.defects:
        if defect.package in versions and defect.when.applies(rows):
            yield defect.explain(rows)
