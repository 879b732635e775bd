"""Is a lock in step with its inputs, consistent with the table, and fit for its machines? Offline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from dsenv.errors import InputError
from dsenv.lock.fit import broken_rules, locked_rows, misfits
from dsenv.lock.model import Lock
from dsenv.model.machine import Target
from dsenv.model.request import Request
from dsenv.model.requirements import allows_series, marker_applies, version_range
from dsenv.project.inputs import expand
from dsenv.table.model import Table
from dsenv.table.reasons import fill_reason


@dataclass(frozen=True)
class Objection:
    code: str  # "stale", "inconsistent" or "unfit"
    message: str


def check_lock(lock: Lock, base: Path, table: Table, target: Target | None) -> list[Objection]:
    machines = dict.fromkeys((*(target.machines if target else ()), *lock.target.machines))
    return [
        *(Objection("stale", message) for message in _stale(lock, base)),
        *(Objection("inconsistent", message) for message in _inconsistent(lock, table)),
        *(
            Objection("unfit", f"{machine.label}: {message}")
            for machine in machines
            for message in misfits(lock, machine, table)
        ),
    ]


def _versions(lock: Lock) -> dict[str, str]:
    """torch's is the stack's, which has the variant."""
    return {package.name: package.version for package in lock.python_packages} | {"torch": lock.stack.torch}


def _stale(lock: Lock, base: Path) -> Iterator[str]:
    try:
        inputs = expand(lock.request, base, lock.target.platform)
    except InputError as error:
        yield f"its inputs can no longer be read: {error.message.rstrip('.')}"
        return
    unmet = list(_unmet(lock, inputs.request))
    yield from unmet
    if inputs.digest != lock.inputs_digest and not unmet:
        files = " or ".join((*lock.request.files, *lock.request.constraint_files))
        yield f"the requirements in {files} have changed since it was solved"


def _unmet(lock: Lock, request: Request) -> Iterator[str]:
    versions = _versions(lock)
    from_conda = {file.name.replace("_", "-") for file in lock.conda}
    for wanted in request.limits:
        if (
            not marker_applies(wanted.marker, lock.target.platform, Version(lock.stack.python))
            or wanted.name == "unnamed"
        ):
            continue
        found = versions.get(wanted.name)
        variant = "+" + lock.stack.torch.partition("+")[2]
        if found is None and wanted in request.wanted and wanted.name not in from_conda:
            yield f"{wanted.name} is asked for and not locked"
        elif found and found not in wanted.specifier and found.partition("+")[0] + variant not in wanted.specifier:
            yield f"{wanted.name}{wanted.specifier} is asked for, and {found} is locked"
    for part in ("python", "cuda", "gxx"):
        asked, found = getattr(request, part), getattr(lock.stack, part)
        if asked and found and not allows_series(version_range(part, asked), Version(found)):
            yield f"{part} {asked} is asked for, and {found} is locked"


def _inconsistent(lock: Lock, table: Table) -> Iterator[str]:
    yield from broken_rules(lock, lock.target, table, of_machine=False)
    rows, versions = locked_rows(lock, table), _versions(lock)
    for cap in table.caps:
        found = versions.get(cap.requirement.name)
        if found and cap.when.applies(rows) and found not in cap.requirement.specifier:
            yield f"{fill_reason(cap.reason, rows)}, and {cap.requirement.name} {found} is locked"
    for defect in table.defects:
        if defect.package in versions and defect.when.applies(rows):
            yield fill_reason(defect.reason, rows)
