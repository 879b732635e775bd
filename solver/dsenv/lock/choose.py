"""Pick, among a lock's environments, the one for a machine."""

from __future__ import annotations

from dsenv.errors import ChoiceError, NoFitError
from dsenv.lock.format.read import UNKNOWN_ENV
from dsenv.lock.model import Lock, Locks
from dsenv.lock.suitability import misfits
from dsenv.model.machine import Machine
from dsenv.table.model import Table
from dsenv.util.text import bullet_list

DEFAULT = "default"  # the name that wins a tie


def fitting(locks: Locks, machine: Machine, table: Table) -> list[Lock]:
    """Return the environments that suit the machine best.

    One for its very GPUs outranks one that merely runs on them. Without a GPU, one for no GPU comes first.
    """
    capabilities = {gpu.capability for gpu in machine.gpus}

    def rank(lock: Lock) -> tuple[bool, bool]:
        own = {gpu.capability for gpu in lock.target.gpus}
        names = {gpu.name for other in lock.target.machines for gpu in other.gpus}
        has_same_model = any(name.lower() in gpu.name.lower() for name in names for gpu in machine.gpus)
        return capabilities <= own if capabilities else not own, has_same_model

    usable = [lock for lock in locks.values() if not misfits(lock, machine, table)]
    best = max(map(rank, usable), default=None)
    return [lock for lock in usable if rank(lock) == best]


def choose_for(locks: Locks, machine: Machine, table: Table, hint: str) -> Lock:
    """Return the one environment for the machine. `hint` says how to add one that fits."""
    best = fitting(locks, machine, table)
    if not best:
        reasons = [f"{name}: {misfits(lock, machine, table)[0]}" for name, lock in locks.items()]
        raise NoFitError("wrong-machine", f"No environment of the lock fits this machine:{bullet_list(reasons)}", hint)
    names = [lock.name for lock in best]
    if len(best) > 1 and DEFAULT not in names:
        message = f"Several environments fit this machine: {', '.join(names)}."
        raise ChoiceError(UNKNOWN_ENV, message, "Name one with --env.").among(names)
    return locks[DEFAULT] if DEFAULT in names else best[0]
