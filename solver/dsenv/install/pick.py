"""Decide which of a lock's environments belongs at a prefix on this machine."""

from __future__ import annotations

from dsenv.context import Context
from dsenv.errors import NoFitError
from dsenv.install.generations.folder import Generations
from dsenv.install.state import read_origin
from dsenv.lock.check.manifest import command_to_add
from dsenv.lock.choose import DEFAULT, choose_for
from dsenv.lock.format.read import named_lock
from dsenv.lock.model import Lock, Locks
from dsenv.lock.suitability import misfits
from dsenv.machine.detect import detect_machine
from dsenv.machine.forward_compat import as_cuda_sees_it
from dsenv.machine.host import host_glibc, host_platform
from dsenv.model.machine import Machine


def pick_environment(
    context: Context, locks: Locks, lock_file: str, env: str | None, generations: Generations, *, ignore_gpu: bool
) -> Lock:
    """Return `env`, or else the one that fits this machine. One that is installed there and fits comes first."""
    if env or len(locks) == 1:
        return named_lock(locks, env, lock_file)
    platform, glibc = host_platform(), host_glibc()
    if not platform or not glibc:
        raise NoFitError("wrong-machine", "The lock is for Linux with glibc, which this machine is not.")
    machine = Machine(platform, glibc) if ignore_gpu else detect_machine(context.table)
    if all(misfits(lock, machine, context.table) for lock in locks.values() if lock.target.gpus):
        machine = as_cuda_sees_it(machine, context.table)
    origin = read_origin(generations.current) if generations.current else None
    installed = locks.get(origin.env or DEFAULT) if origin else None
    if installed and not misfits(installed, machine, context.table):
        return installed
    if ignore_gpu:  # it is for other nodes, which have GPUs if any environment has
        locks = {name: lock for name, lock in locks.items() if lock.target.gpus} or locks
    command = command_to_add(lock_file, "here", "--gpu auto" if machine.gpus else "--gpu none")
    return choose_for(locks, machine, context.table, f"Add one for it: {command}")
