"""Turn the table's rules into checks for one target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.version import Version

from dsenv.model.machine import Driver, Gpu, Target
from dsenv.model.parts import parts_among
from dsenv.stack.check import Given, StackCheck
from dsenv.table.combination import Combination
from dsenv.table.comparisons import NVCC_TARGETS_GPU
from dsenv.table.model import Table
from dsenv.table.rows import Op
from dsenv.table.rules import Rule


def rule_checks(table: Table, target: Target, ops: Sequence[Op]) -> Iterator[StackCheck]:
    """Yield a check for each rule. A rule about a GPU or a driver gives one for each kind in the target."""
    op_names = {op.name for op in ops}
    drivers = _telling_drivers(table, target)
    for rule in table.rules:
        if rule.ops and op_names.isdisjoint(rule.ops):
            continue
        if "gpu" in rule.subjects:
            yield from _gpu_checks(table, target, rule)
        elif rule.subjects.isdisjoint({"driver", "glibc"}):
            yield StackCheck(rule.name, parts_among(rule.subjects), rule.holds, rule.explain)
        elif not rule.newer_gpu:
            yield from _system_checks(target, drivers, rule)


def _gpu_checks(table: Table, target: Target, rule: Rule) -> Iterator[StackCheck]:
    for gpu in target.gpus:
        relative = compiled_as(table, gpu)
        if rule.newer_gpu and relative == gpu:
            continue
        tested = relative if rule.test == NVCC_TARGETS_GPU else gpu
        yield _with_fact(rule, Given("gpu", str(gpu), gpu), {"gpu": tested})


def _system_checks(target: Target, drivers: Sequence[Driver], rule: Rule) -> Iterator[StackCheck]:
    if "glibc" in rule.subjects:
        yield _with_fact(rule, Given("glibc", f"glibc {target.glibc}"), {"glibc": target.glibc})
        return
    for driver in drivers:
        yield _with_fact(rule, Given("driver", f"driver {driver}", driver), {"driver": driver})


def _telling_drivers(table: Table, target: Target) -> list[Driver]:
    """Return the oldest driver of each kind that the target has. A cluster may have hundreds, of a few kinds."""
    oldest: dict[tuple[bool, ...], Driver] = {}
    for driver in dict.fromkeys(machine.driver for machine in target.machines if machine.gpus and machine.driver):
        kind = driver_kind(table, driver)
        oldest[kind] = min(oldest.get(kind, driver), driver, key=lambda one: one.version)
    return list(oldest.values())


def driver_kind(table: Table, driver: Driver) -> tuple[bool, ...]:
    """Return all that the table's rules can tell of a driver."""
    version = driver.version
    floors = [version >= Version(floor.like(driver).text) for floor in table.floors.values()]
    return driver.wsl, *floors, *(version in wanted for wanted in table.driver_ranges)


def _with_fact(rule: Rule, given: Given, fact: Combination) -> StackCheck:
    return StackCheck(
        name=rule.name,
        parts=parts_among(rule.subjects),
        holds=lambda stack: rule.holds(stack | fact),
        explain=lambda stack: rule.explain(stack | fact),
        given=given,
    )


def compiled_as(table: Table, gpu: Gpu) -> Gpu:
    """Return the GPU that ops are compiled for: `gpu`, or its nearest older relative if no known nvcc targets it."""
    targets = {capability for toolkit in table.toolkits for capability in toolkit.targets}
    runnable = [capability for capability in targets if capability.runs_on(gpu.capability)]
    return replace(gpu, capability=max(runnable, default=gpu.capability))
