"""Put a lock's stack to the table's rules, and to a machine."""

from __future__ import annotations

from collections.abc import Sequence

from packaging.version import Version

from dsenv.lock.model import Lock
from dsenv.model.machine import Capability, Machine, Target
from dsenv.model.parts import Part
from dsenv.stack.check import StackCheck
from dsenv.stack.model import is_row_of
from dsenv.stack.rule_checks import rule_checks
from dsenv.table.combination import Combination, combine
from dsenv.table.model import Table
from dsenv.table.rows import Row


def locked_rows(lock: Lock, table: Table) -> Combination:
    """Return the table's row for each part of the lock's stack, where the table has one."""
    options: dict[Part, Sequence[Row]] = {
        "torch": [torch for torch in table.torches if torch.platform == lock.target.platform],
        "deepspeed": table.deepspeeds,
        "cuda": table.toolkits,
        "gxx": table.gxxs,
        "python": table.pythons,
    }
    return combine((part, row) for part, rows in options.items() for row in rows if is_row_of(lock.stack, part, row))


def broken_stack_rules(lock: Lock, table: Table) -> list[str]:
    """Return the reason of each rule that the stack breaks in itself, on any machine."""
    checks = [check for check in _checks(lock, lock.target, table) if not check.given]
    return _reasons_of_broken(checks, locked_rows(lock, table))


def misfits(lock: Lock, machine: Machine, table: Table) -> list[str]:
    """Return why the lock's environment would not work on `machine`. The list is empty if it would."""
    stack = lock.stack
    if machine.platform != lock.target.platform:
        return [f"the lock is for {lock.target.platform}, not {machine.platform}"]
    if machine.glibc < Version(lock.min_glibc):
        return [f"its packages need glibc {lock.min_glibc} or newer, not {machine.glibc}"]
    if not machine.gpus or not machine.driver:
        return []
    if not stack.cuda or not stack.min_driver:
        return [f"it has no CUDA toolkit for {machine.gpus[0]}"]
    checks = [check for check in _checks(lock, Target((machine,)), table) if check.given]
    if broken := _reasons_of_broken(checks, locked_rows(lock, table)):
        return broken
    # The lock states these itself, so they also hold for releases that this table lacks.
    problems = []
    if machine.driver.version < Version(stack.min_driver):
        problems.append(f"its packages need driver {stack.min_driver} or newer, not {machine.driver}")
    for gpu in machine.gpus:
        for what, archs in (("torch has machine code", stack.torch_archs), ("its ops are compiled", stack.arch_list)):
            if not any(Capability.parse(arch).runs_on(gpu.capability) for arch in archs):
                problems.append(f"{what} for {', '.join(archs)}, which {gpu} cannot run")
    return problems


def _checks(lock: Lock, target: Target, table: Table) -> list[StackCheck]:
    ops = [table.ops[name] for name in lock.stack.ops if name in table.ops]
    return list(rule_checks(table, target, ops))


def _reasons_of_broken(checks: list[StackCheck], rows: Combination) -> list[str]:
    """A check about a part that the table lacks is passed over."""
    testable = [check for check in checks if check.parts <= rows.keys()]
    return [check.explain(rows) for check in testable if check.explain and not check.holds(rows)]
