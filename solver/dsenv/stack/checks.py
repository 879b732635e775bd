"""Turn the table's rules, the target and the request into checks for the search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.errors import InputError, NoFitError
from dsenv.model.machine import Gpu, Target
from dsenv.model.request import Request
from dsenv.model.requirements import allows_series, marker_applies, parse_requirement, version_range
from dsenv.stack.search import Check, Fact
from dsenv.table.model import Table
from dsenv.table.rows import Op
from dsenv.table.rules import FACTS, Binding, Cap, Defect, Rule, fill

NAMES = {"torch": "torch", "deepspeed": "DeepSpeed", "cuda": "CUDA toolkit", "gxx": "g++", "python": "Python"}
ALWAYS_BUILT = ("cpu_adam", "fused_adam")


def wanted_ops(table: Table, target: Target, request: Request) -> list[Op]:
    asked = [name.lower().replace("-", "_") for name in request.ops]
    for name in asked:
        if name not in table.ops:
            raise InputError(
                "unknown-op", f"DeepSpeed op {name!r} is not in the table.", f"Known: {', '.join(table.ops)}."
            )
        if table.ops[name].cuda and not target.gpus:
            raise NoFitError("no-stack", f"{name} is a CUDA op, and the target has no GPU.", "Name a GPU with --gpu.")
    ops = (table.ops[name] for name in dict.fromkeys((*ALWAYS_BUILT, *asked)))
    return [op for op in ops if target.gpus or not op.cuda]


def compiled_as(table: Table, gpu: Gpu) -> Gpu:
    """A GPU that no known nvcc targets still runs code for an older member of its family."""
    relatives = [known for toolkit in table.toolkits for known in toolkit.targets if known.runs_on(gpu.capability)]
    return replace(gpu, capability=max(relatives, default=gpu.capability))


def rule_checks(table: Table, target: Target, ops: list[Op]) -> Iterator[Check]:
    drivers = dict.fromkeys(machine.driver for machine in target.machines if machine.gpus)
    facts: dict[str, list[tuple[Fact, Any]]] = {
        "driver": [(Fact("driver", f"driver {driver}"), driver) for driver in drivers],
        "glibc": [(Fact("glibc", f"glibc {target.glibc}"), target.glibc)],
        "gpu": [(Fact("gpu", str(gpu)), gpu) for gpu in target.gpus],
    }
    for rule in table.rules:
        if rule.ops and not any(op.name in rule.ops for op in ops):
            continue
        party = next((party for party in FACTS if party in rule.parties), None)
        if party is None:
            yield Check(rule.name, rule.parties, rule.holds, rule.explain)
            continue
        for fact, value in facts[party]:
            tested = compiled_as(table, value) if party == "gpu" and rule.test == "nvcc-targets-gpu" else value
            if not rule.newer_gpu or (party == "gpu" and compiled_as(table, value) != value):
                yield _with_fact(rule, fact, {party: tested})


def _with_fact(rule: Rule, fact: Fact, known: Binding) -> Check:
    return Check(
        rule.name,
        rule.parties - known.keys(),
        lambda binding: rule.holds({**binding, **known}),
        lambda binding: rule.explain({**binding, **known}),
        fact,
    )


def pin(part: str, label: str, allows: Callable[[Any], bool], kind: str = "") -> Check:
    return Check(label, frozenset({part}), lambda binding: allows(binding[part]), None, Fact(kind or part, label))


def request_checks(table: Table, target: Target, request: Request, ops: list[Op]) -> Iterator[Check]:
    for requirement in request.limits:
        for check in _requirement_checks(table, requirement, requirement in request.wanted):
            yield _when_marker_applies(check, requirement, target.platform) if requirement.marker else check
    for part in ("python", "cuda", "gxx"):
        if text := getattr(request, part):
            yield _series_pin(part, text)
    if request.torch_variant:
        variant = request.torch_variant
        yield pin("torch", f"a {variant} build of torch", lambda torch: torch.variant == variant, "option")
    if request.torch_index:
        index = request.torch_index
        yield pin("torch", f"--torch-index {index}", lambda torch: torch.index == index, "option")
    if request.cuda_channel == "conda-forge":
        yield pin("cuda", "--cuda-channel conda-forge", lambda cuda: cuda.conda_forge, "option")
    if day := request.exclude_newer:
        for part in ("torch", "deepspeed"):
            yield pin(part, f"--exclude-newer {day}", lambda row: row.released <= day, "option")
    for op in ops:
        yield from _op_checks(op, target)


def _series_pin(part: str, text: str) -> Check:
    wanted = version_range(part, text)
    allows = cache(lambda row: allows_series(wanted, row.version))
    return pin(part, f"{NAMES[part]} {text}", allows)


def _op_checks(op: Op, target: Target) -> Iterator[Check]:
    if op.deepspeed:
        yield Check(
            f"op-{op.name}",
            frozenset({"deepspeed"}),
            lambda binding: binding["deepspeed"].version in op.deepspeed,
            lambda binding: f"DeepSpeed {binding['deepspeed']} has no {op.name} op; that needs {op.deepspeed}",
            Fact("op", f"--ops {op.name}"),
        )
    if op.without_gpu and not target.gpus:
        yield Check(
            f"op-{op.name}-without-gpu",
            frozenset({"deepspeed"}),
            lambda binding: binding["deepspeed"].version in op.without_gpu,
            lambda binding: f"DeepSpeed {binding['deepspeed']} cannot build {op.name} without nvcc and a GPU",
            Fact("gpu", "a target without a GPU"),
        )
    for gpu in target.gpus:
        if Version(str(gpu.capability)) not in op.gpu:
            message = f"{op.name} needs compute capability {op.gpu}, which {gpu} does not have."
            raise NoFitError("no-stack", message, f"Leave {op.name} out of --ops.")


def _requirement_checks(table: Table, requirement: Requirement, installed: bool) -> Iterator[Check]:
    name, wanted = requirement.name, requirement.specifier
    label = f"{name}{wanted}"
    if name in ("torch", "deepspeed"):
        if wanted:
            yield pin(name, label, cache(lambda row: wanted.contains(row.version, prereleases=True)))
        return
    if name in table.torch_family:
        for variant in {spec.version.partition("+")[2] for spec in wanted if spec.operator == "=="} - {""}:
            yield pin("torch", label, lambda torch, variant=variant: torch.variant == variant, "package")  # type: ignore[misc]
    fact = Fact("package", label)
    for cap in table.caps:
        if cap.requirement.name == name and wanted.is_disjoint(cap.requirement.specifier):
            yield _forbid(cap, fact, f", so it needs {cap.requirement}")
    for defect in table.defects:
        if installed and defect.package == name:
            yield _forbid(defect, fact, "")

    @cache
    def clash(requires: tuple[str, ...]) -> str:
        declared = (need for need in map(_declared, requires) if need.name == name)
        return next((str(need) for need in declared if wanted.is_disjoint(need.specifier)), "")

    if wanted and any(clash(row.requires) for row in table.deepspeeds):
        yield Check(
            f"deepspeed-requires-{name}",
            frozenset({"deepspeed"}),
            lambda binding: not clash(binding["deepspeed"].requires),
            lambda binding: f"DeepSpeed {binding['deepspeed']} requires {clash(binding['deepspeed'].requires)}",
            fact,
        )


_declared = cache(parse_requirement)


def _forbid(row: Cap | Defect, fact: Fact, ending: str) -> Check:
    return Check(
        row.name,
        row.when.parties,
        lambda binding: not row.when.matches(binding),
        lambda binding: fill(row.reason, binding) + ending,
        fact,
    )


def _when_marker_applies(check: Check, requirement: Requirement, platform: str) -> Check:
    active = cache(lambda python: marker_applies(requirement.marker, platform, python.version))
    if "python" not in str(requirement.marker):
        return (
            check
            if marker_applies(requirement.marker, platform, Version("3.12"))
            else replace(check, holds=lambda _: True)
        )
    return replace(
        check,
        parts=check.parts | {"python"},
        holds=lambda binding: not active(binding["python"]) or check.holds(binding),
    )


def exact_version(specifier: SpecifierSet) -> Version | None:
    """The one version that `==` names, without its local part."""
    exact = [spec.version for spec in specifier if spec.operator == "==" and not spec.version.endswith("*")]
    return Version(Version(exact[0]).public) if exact else None
