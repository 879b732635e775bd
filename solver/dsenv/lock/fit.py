"""Does a lock fit a machine?"""

from __future__ import annotations

from typing import Any

from packaging.version import Version

from dsenv.lock.model import Lock
from dsenv.model.machine import Capability, Machine, Target
from dsenv.stack.rule_checks import rule_checks
from dsenv.table.model import Table


def locked_rows(lock: Lock, table: Table) -> dict[str, Any]:
    """The table's row for each part of the lock's stack, where it has one."""
    stack = lock.stack
    torches = [row for row in table.torches if (row.platform, row.index) == (lock.target.platform, stack.torch_index)]
    pools = {
        "torch": torches,
        "deepspeed": table.deepspeeds,
        "cuda": table.toolkits,
        "gxx": table.gxxs,
        "python": table.pythons,
    }
    return {part: row for part, rows in pools.items() for row in rows if str(row) == getattr(stack, part)}


def broken_rules(lock: Lock, target: Target, table: Table, *, of_machine: bool) -> list[str]:
    """The table's objections: those that involve the machines, or those within the stack."""
    rows = locked_rows(lock, table)
    checks = rule_checks(table, target, [table.ops[name] for name in lock.stack.ops if name in table.ops])
    relevant = (check for check in checks if check.parts <= rows.keys() and bool(check.given) == of_machine)
    return [check.explain(rows) for check in relevant if check.explain and not check.holds(rows)]


def misfits(lock: Lock, machine: Machine, table: Table) -> list[str]:
    """Why the lock's environment would not work on `machine`; nothing if it would."""
    stack = lock.stack
    if machine.platform != lock.target.platform:
        return [f"the lock is for {lock.target.platform}, not {machine.platform}"]
    if machine.glibc < Version(lock.min_glibc):
        return [f"its packages need glibc {lock.min_glibc} or newer, not {machine.glibc}"]
    if not machine.gpus or not machine.driver:
        return []
    if not stack.cuda or not stack.min_driver:
        return [f"it has no CUDA toolkit for {machine.gpus[0]}"]
    problems = broken_rules(lock, Target((machine,)), table, of_machine=True)
    if problems:
        return problems
    # The lock states these itself, so they also hold for releases that this table lacks.
    if machine.driver.version < Version(stack.min_driver):
        problems.append(f"CUDA {stack.cuda} needs driver {stack.min_driver} or newer, not {machine.driver}")
    for gpu in machine.gpus:
        for what, archs in (("torch has machine code", stack.torch_archs), ("its ops are compiled", stack.arch_list)):
            if not any(Capability.parse(arch).runs_on(gpu.capability) for arch in archs):
                problems.append(f"{what} for {', '.join(archs)}, which {gpu} cannot run")
    return problems
