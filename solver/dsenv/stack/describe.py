"""Put the solver's answer into words: the stack with its reasons, and why nothing newer was picked."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from dsenv.model.machine import Capability, Gpu
from dsenv.model.parts import PACKAGE_PARTS, Part
from dsenv.model.request import PYPI
from dsenv.model.requirements import parse_requirement
from dsenv.stack.check import StackCheck
from dsenv.stack.model import SITE_TOOLKIT, Added, Plan, Stack, with_added
from dsenv.stack.not_newer import not_newer
from dsenv.stack.problem import Problem
from dsenv.stack.rule_checks import compiled_as
from dsenv.table.combination import Combination, combine, rows_of
from dsenv.table.conditions import TORCH_CUDA
from dsenv.table.rows import Toolkit, Torch
from dsenv.table.rules import Rule
from dsenv.util.text import comma_list


def describe(problem: Problem, answer: Combination) -> Stack:
    torch = answer["torch"]
    toolkit = answer.get("cuda")

    reasons: dict[str, str] = {part: _reason(problem, answer, part) for part in rows_of(answer)}
    stack = Stack(
        python=str(answer["python"]),
        torch=str(torch),
        torch_index=torch.index,
        cuda=None,
        cuda_label=None,
        cuda_channel=None,
        gxx=str(answer["gxx"]),
        deepspeed=str(answer["deepspeed"]),
        evidence="built" if problem.was_built(answer) else "derived",
        min_driver=None,
        torch_archs=tuple(map(str, torch.archs)),
        arch_list=(),
        ops={op.name: op.builder for op in problem.ops},
        reasons=reasons,
    )
    stack = with_added(stack, [*problem.added, *_caps(problem, answer)])
    if toolkit is None:
        return stack
    archs = {_arch_to_compile(torch, toolkit, compiled_as(problem.table, gpu)) for gpu in problem.target.gpus}
    return replace(
        stack,
        cuda=str(toolkit),
        cuda_label=toolkit.label,
        cuda_channel=_channel(problem, toolkit),
        min_driver=str(toolkit.floor.linux),
        arch_list=tuple(map(str, sorted(archs))),
    )


def _caps(problem: Problem, answer: Combination) -> Iterator[Added]:
    for cap in problem.table.caps:
        if cap.when.applies(answer):
            yield from (Added(str(need), cap.explain(answer)) for need in cap.requirements)


def stack_versions(answer: Combination) -> dict[str, Version]:
    """Return what the package rules can know of the stack alone."""
    torch = answer["torch"]
    versions = {"torch": torch.version, "deepspeed": answer["deepspeed"].version}
    return versions | {TORCH_CUDA: torch.cuda or Version("0")}


def _with_package_rules(problem: Problem, answer: Combination) -> Problem:
    """Add the rules between torch and DeepSpeed that the answer obeys. No stack that breaks one is said to fit."""
    has_gpu = bool(problem.target.gpus)

    def check_of(rule: Rule) -> StackCheck:
        return StackCheck(
            name=rule.name,
            parts=frozenset(PACKAGE_PARTS),
            holds=lambda stack: not rule.unmet(stack_versions(stack), has_gpu=has_gpu),
            explain=lambda _: rule.reason,
        )

    between = [rule for rule in problem.table.packages.rules if {*rule.when, *rule.needs} == set(PACKAGE_PARTS)]
    checks = [check_of(rule) for rule in between if rule.name not in problem.request.accept]
    return problem.with_checks((*problem.checks, *(check for check in checks if check.holds(answer))))


def make_plan(problem: Problem, answer: Combination, warnings: tuple[str, ...] = ()) -> Plan:
    return Plan(
        target=problem.target,
        stack=describe(problem, answer),
        not_newer=tuple(dict.fromkeys(not_newer(_with_package_rules(problem, answer), answer))),
        warnings=(*warnings, *stack_warnings(problem, answer)),
    )


def stack_warnings(problem: Problem, answer: Combination) -> Iterator[str]:
    yield from problem.cautions.warnings(answer["torch"])
    for gpu in problem.target.gpus:
        relative = compiled_as(problem.table, gpu)
        if relative != gpu:
            yield f"{gpu} is newer than the table. Ops are built for {relative.capability}, whose code it should run."


def _arch_to_compile(torch: Torch, toolkit: Toolkit, gpu: Gpu) -> Capability:
    """Return the GPU's own capability, or an older one if this torch would reject that in TORCH_CUDA_ARCH_LIST."""
    if gpu.capability in torch.jit_archs:
        return gpu.capability
    usable = [arch for arch in torch.archs if arch.runs_on(gpu.capability) and arch in toolkit.targets]
    return max(usable, default=gpu.capability)


def _channel(problem: Problem, toolkit: Toolkit) -> str:
    if toolkit.home:
        return SITE_TOOLKIT
    if toolkit.conda_forge and problem.request.cuda_channel != "nvidia":
        return "conda-forge"
    return toolkit.label


def _reason(problem: Problem, answer: Combination, part: Part) -> str:
    reason = _reason_with_toolkit(problem, answer, part) if "cuda" in answer else _reason_without_toolkit(answer, part)
    if part == "torch":
        reason += _why_not_the_newest(problem, answer)
    added = {str(parse_requirement(added.requirement)) for added in problem.added}  # those have reasons of their own
    pins = [label for label in problem.pins_on(part) if label not in added]
    return f"fits {' and '.join(pins)}; {reason}" if pins else reason


def _why_not_the_newest(problem: Problem, answer: Combination) -> str:
    """Say so if a recorded build has outranked a newer torch that fits."""
    torch = answer["torch"]
    newest = _with_package_rules(problem, answer).any_answer()
    if not newest or newest["torch"].release <= torch.release:
        return ""
    best = problem.best_answer()
    is_by_record = best is not None and best["torch"] is torch
    if not is_by_record:
        return ""
    return f"; torch {newest['torch'].release} fits too, but has no recorded build with the rest"


def _reason_without_toolkit(answer: Combination, part: Part) -> str:
    release = answer["torch"].release
    reasons = {
        "torch": "runs on the CPU",
        "deepspeed": f"works with torch {release}",
        "gxx": "new enough for torch's headers",
        "python": f"torch {release} has a wheel for it",
    }
    return reasons[part]


def _reason_with_toolkit(problem: Problem, answer: Combination, part: Part) -> str:
    gpus = comma_list(gpu.capability for gpu in problem.target.gpus)
    toolkit = answer["cuda"]
    if part == "torch":
        floor = answer["torch"].floor or toolkit.floor
        reason = f"has machine code for {gpus}, and its CUDA runs on driver {floor.linux} or newer"
        return reason + _why_not_from_pypi(problem, answer["torch"])
    if part == "cuda":
        return f"compiles for {gpus}; {_why_this_toolkit(problem, answer)}"
    endings = {"deepspeed": f" and accepts nvcc {toolkit} beside it", "gxx": f", and old enough for nvcc {toolkit}"}
    return _reason_without_toolkit(answer, part) + endings.get(part, "")


def _why_not_from_pypi(problem: Problem, torch: Torch) -> str:
    shunned = [row for row in problem.avoided if row.index == PYPI and row.release == torch.release]
    return (
        f"; not PyPI's, as {problem.cautions.why_avoid(shunned[0])}" if shunned and torch not in problem.avoided else ""
    )


def _why_this_toolkit(problem: Problem, answer: Combination) -> str:
    """Where the toolkit is not torch's own CUDA version, return the rule that forbids that version."""
    torch_cuda = answer["torch"].cuda
    if answer["cuda"].home:
        return "the site's own toolkit"
    if answer["cuda"].version == torch_cuda:
        return "the same CUDA as torch"
    for toolkit in problem.options["cuda"]:
        if toolkit.version == torch_cuda:
            instead = answer | combine([("cuda", toolkit)])
            for check in problem.checks:
                if check.explain and not check.holds(instead):
                    return check.explain(instead)
    return f"the same major version as torch's CUDA {torch_cuda}"
