"""Put a lock beside the manifest that it is solved from."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from dsenv.inputs.manifest import REQUEST_KEYS, Entry, Machines, Manifest, find_manifest
from dsenv.inputs.read import recordable
from dsenv.inputs.rebase import rebased
from dsenv.inputs.root import LOCK
from dsenv.lock.format import schema
from dsenv.lock.model import Lock, Locks
from dsenv.machine.target import make_target, parse_gpu
from dsenv.model.machine import Capability, Machine, Target
from dsenv.table.model import Table


def manifest_of(lock_file: Path) -> Manifest | None:
    """Return the manifest that governs a lock. It governs the env.lock beside it, and no other."""
    return find_manifest(lock_file.absolute().parent) if lock_file.name == LOCK else None


def target_of(machines: Machines, folder: Path, table: Table, locked: Target | None) -> Target:
    """Return the machines that the manifest means. What it leaves open stays as it is in the lock, whoever solves."""
    if locked and _agrees(machines, folder, table, locked):
        return locked
    profiles = [folder / name for name in machines.machine]
    return make_target(table, machines.gpu, machines.driver, machines.glibc, machines.platform, profiles)


def _agrees(machines: Machines, folder: Path, table: Table, locked: Target) -> bool:
    """Return whether the locked machines are those that the manifest names, in every fact that it states."""
    named = [name for name in machines.gpu if name.lower() != "auto"]
    stated = partial(make_target, table, driver=machines.driver, glibc=machines.glibc, platform=machines.platform)
    profiles = [folder / name for name in machines.machine]
    unexplained = set(locked.machines)
    of_profiles = set(stated(machines=profiles).machines) if profiles else set()
    if not of_profiles <= unexplained:
        return False
    unexplained -= of_profiles
    # A GPU counts by its capability, as a detected one has a longer name. None stands for a machine without any.
    wanted = {None if name.lower() == "none" else parse_gpu(table, name).capability for name in named}
    takes_any = len(named) < len(machines.gpu) or not (named or profiles)  # whatever was detected
    facts_hold = set(stated(machines=locked.machines).machines) == set(locked.machines)
    return (
        facts_hold and wanted <= _capabilities(locked.machines) and (takes_any or _capabilities(unexplained) <= wanted)
    )


def _capabilities(machines: Iterable[Machine]) -> set[Capability | None]:
    found: set[Capability | None] = set()
    for machine in machines:
        found |= {gpu.capability for gpu in machine.gpus} or {None}
    return found


def behind_manifest(locks: Locks, manifest: Manifest, table: Table) -> Iterator[tuple[str, str]]:
    """Yield the name of each environment that is not what the manifest asks for, with the reason."""
    for name, entry in manifest.environments.items():
        if name not in locks:
            what = f"the environment {name}, which is not locked" if name else "no environments, and the lock has"
            yield "", f"{manifest.name} names {what}"
        else:
            yield from ((name, reason) for reason in _differences(locks[name], entry, manifest, table))
    if "" not in manifest.environments:
        for name in locks:
            if name and name not in manifest.environments:
                yield "", f"{manifest.name} no longer has the environment {name}"


def _differences(lock: Lock, entry: Entry, manifest: Manifest, table: Table) -> Iterator[str]:
    folder = manifest.path.parent
    asked = recordable(rebased(entry.request, folder, folder))
    for key, field in REQUEST_KEYS.items():
        wanted, locked = getattr(asked, field), getattr(lock.request, field)
        if set(wanted) != set(locked) if field in schema.INPUT_LISTS else wanted != locked:
            yield f"`{key}` in {manifest.name} has {_shown(wanted)}, and the lock was solved with {_shown(locked)}"
    if not _agrees(entry.machines, folder, table, lock.target):
        yield f"{manifest.name} names other machines than it was solved for"


def _shown(value: object) -> str:
    return (", ".join(value) if isinstance(value, tuple) else str(value or "")) or "no value"


def command_to_add(lock_file: str, name: str, target_flags: str) -> str:
    """Return the whole command that gives a lock one more environment."""
    solve = f"dsenv solve -o {shlex.quote(lock_file)}"
    if manifest_of(Path(lock_file)):
        return f"dsenv init --env {name} {target_flags} && {solve}"
    return f"{solve} --env {name} {target_flags}"
