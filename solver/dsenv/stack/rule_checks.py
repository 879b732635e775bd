"""Turn the table's rules into checks for one target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dsenv.model.machine import Gpu, Target
from dsenv.model.parts import parts_among
from dsenv.stack.check import Check, Given
from dsenv.table.combination import Combination
from dsenv.table.comparisons import NVCC_TARGETS_GPU
from dsenv.table.model import Table
from dsenv.table.rows import Op
from dsenv.table.rules import Rule


def rule_checks(table: Table, target: Target, ops: Sequence[Op]) -> Iterator[Check]:
    """Yield a check for each rule. A rule about a GPU or a driver gives one for each that the target has."""
    op_names = {op.name for op in ops}
    for rule in table.rules:
        if rule.ops and op_names.isdisjoint(rule.ops):
            continue
        if "gpu" in rule.subjects:
            yield from _gpu_checks(table, target, rule)
        elif rule.subjects.isdisjoint({"driver", "glibc"}):
            yield Check(rule.name, parts_among(rule.subjects), rule.holds, rule.explain)
        elif not rule.newer_gpu:
            yield from _system_checks(target, rule)


def _gpu_checks(table: Table, target: Target, rule: Rule) -> Iterator[Check]:
    for gpu in target.gpus:
        relative = compiled_as(table, gpu)
        if rule.newer_gpu and relative == gpu:
            continue
        tested = relative if rule.test == NVCC_TARGETS_GPU else gpu
        yield _with_fact(rule, Given("gpu", str(gpu), gpu), {"gpu": tested})


def _system_checks(target: Target, rule: Rule) -> Iterator[Check]:
    if "glibc" in rule.subjects:
        yield _with_fact(rule, Given("glibc", f"glibc {target.glibc}"), {"glibc": target.glibc})
        return
    drivers = [machine.driver for machine in target.machines if machine.gpus and machine.driver]
    for driver in dict.fromkeys(drivers):
        yield _with_fact(rule, Given("driver", f"driver {driver}", driver), {"driver": driver})


def _with_fact(rule: Rule, given: Given, fact: Combination) -> Check:
    return Check(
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
