"""Turn the user's request into checks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from dsenv.errors import InputError, NoFitError
from dsenv.model.cutoff import last_day
from dsenv.model.machine import Target
from dsenv.model.parts import PACKAGE_PARTS, PART_TITLES, Part, parts_among
from dsenv.model.request import Request, version_ranges
from dsenv.model.requirements import (
    USUAL_PYTHON,
    allows_series,
    marker_applies,
    newest_allowed,
    parse_requirement,
    version_range,
)
from dsenv.stack.check import Given, StackCheck, pin
from dsenv.table.combination import Combination
from dsenv.table.model import Table
from dsenv.table.rows import Op
from dsenv.table.rules import NO_RELEASE, Rule

ALWAYS_BUILT = ("cpu_adam", "fused_adam")
_DEEPSPEED: frozenset[Part] = frozenset({"deepspeed"})
_parse_cached = cache(parse_requirement)


def wanted_ops(table: Table, target: Target, request: Request) -> list[Op]:
    """Return the ops that the environment must be able to build."""
    asked = [name.lower().replace("-", "_") for name in request.ops]
    for name in asked:
        if name not in table.ops:
            message = f"DeepSpeed op {name!r} is not in the table."
            raise InputError("unknown-op", message, f"Known: {', '.join(table.ops)}.")
        if table.ops[name].cuda and not target.gpus:
            raise NoFitError("no-stack", f"{name} is a CUDA op, and the target has no GPU.", "Name a GPU with --gpu.")
    ops = [table.ops[name] for name in dict.fromkeys((*ALWAYS_BUILT, *asked))]
    return [op for op in ops if target.gpus or not op.cuda]


def request_checks(table: Table, target: Target, request: Request, ops: Sequence[Op]) -> Iterator[StackCheck]:
    for requirement in request.limits:
        for check in requirement_checks(table, requirement):
            yield _only_where_marker_applies(check, requirement, target.platform, request.python)
    for part, text in version_ranges(request).items():
        if text:
            yield series_pin(part, text)
    yield from option_pins(request)
    for op in ops:
        yield from _op_checks(op, target)


def series_pin(part: Part, text: str) -> StackCheck:
    wanted = version_range(part, text)
    allows = cache(lambda series: allows_series(wanted, series))
    given = Given(part, f"{PART_TITLES[part]} {text}", _named_version(wanted))
    return pin(part, given, lambda stack: allows(stack[part].version))


def _named_version(specifier: SpecifierSet) -> Version | None:
    """Return the lowest version that the specifier mentions. A refusal looks for the nearest release from there."""
    try:
        return min(Version(clause.version.removesuffix(".*").partition("+")[0]) for clause in specifier)
    except (InvalidVersion, ValueError):  # === takes any text, and "," has no clause
        return None


def option_pins(request: Request) -> Iterator[StackCheck]:
    if request.torch_variant:
        given = Given("option", f"a {request.torch_variant} build of torch")
        yield _variant_pin(given, request.torch_variant)
    if request.torch_index:
        given = Given("option", f"--torch-index {request.torch_index}")
        yield pin("torch", given, lambda stack: stack["torch"].index == request.torch_index)
    if request.cuda_channel == "conda-forge":
        yield pin("cuda", Given("option", "--cuda-channel conda-forge"), lambda stack: stack["cuda"].conda_forge)
    if request.exclude_newer:
        given = Given("option", f"--exclude-newer {request.exclude_newer}")
        day = last_day(request.exclude_newer)
        yield pin("torch", given, lambda stack: stack["torch"].released <= day)
        yield pin("deepspeed", given, lambda stack: stack["deepspeed"].released <= day)


def _variant_pin(given: Given, variant: str) -> StackCheck:
    return pin("torch", given, lambda stack: stack["torch"].variant == variant)


def _op_checks(op: Op, target: Target) -> Iterator[StackCheck]:
    if op.deepspeed:
        yield StackCheck(
            name=f"op-{op.name}",
            parts=_DEEPSPEED,
            holds=lambda stack: stack["deepspeed"].version in op.deepspeed,
            explain=lambda stack: f"DeepSpeed {stack['deepspeed']} has no {op.name} op; that needs {op.deepspeed}",
            given=Given("op", f"--ops {op.name}"),
        )
    if op.without_gpu and not target.gpus:
        yield StackCheck(
            name=f"op-{op.name}-without-gpu",
            parts=_DEEPSPEED,
            holds=lambda stack: stack["deepspeed"].version in op.without_gpu,
            explain=lambda stack: f"DeepSpeed {stack['deepspeed']} cannot build {op.name} without nvcc and a GPU",
            given=Given("gpu", "a target without a GPU"),
        )
    for gpu in target.gpus:
        if Version(str(gpu.capability)) not in op.gpu:
            message = f"{op.name} needs compute capability {op.gpu}, which {gpu} does not have."
            raise NoFitError("no-stack", message, f"Leave {op.name} out of --ops.")


def requirement_checks(table: Table, requirement: Requirement) -> Iterator[StackCheck]:
    """Yield what one requirement or constraint means for the stack."""
    name, wanted = requirement.name, requirement.specifier
    for part in PACKAGE_PARTS:
        if name == part:
            if wanted:
                yield _version_pin(part, wanted)
            return
    given = Given("package", f"{name}{wanted}")
    if name in table.torch_family:  # torchvision==0.15.2+cu118 asks for that build of torch
        for clause in wanted:
            variant = clause.version.partition("+")[2]
            if clause.operator == "==" and variant:
                yield _variant_pin(given, variant)
    for cap in table.caps:
        if name in cap.needs and wanted.is_disjoint(SpecifierSet(cap.needs[name])):
            yield _forbid(cap, given, name)
    if wanted:
        yield from _deepspeed_requirement_check(table, requirement, given)


def _version_pin(part: Part, wanted: SpecifierSet) -> StackCheck:
    allows = cache(lambda row: wanted.contains(row.version, prereleases=True))
    return pin(part, Given(part, f"{part}{wanted}", _named_version(wanted)), lambda stack: allows(stack[part]))


def _forbid(rule: Rule, given: Given, package: str) -> StackCheck:
    consequence = "" if rule.needs[package] == NO_RELEASE else f", so it needs {package}{rule.needs[package]}"
    return StackCheck(
        name=rule.name,
        parts=parts_among(rule.when.subjects),
        holds=lambda stack: not rule.when.matches(stack),
        explain=lambda stack: rule.explain(stack) + consequence,
        given=given,
    )


def _deepspeed_requirement_check(table: Table, requirement: Requirement, given: Given) -> Iterator[StackCheck]:
    """Yield a check if some DeepSpeed declares a range for the same package that excludes the user's."""

    @cache
    def clashing(requires: tuple[str, ...]) -> Requirement | None:
        for declared in map(_parse_cached, requires):
            if declared.name == requirement.name and requirement.specifier.is_disjoint(declared.specifier):
                return declared
        return None

    if any(clashing(row.requires) for row in table.deepspeeds):
        yield StackCheck(
            name=f"deepspeed-requires-{requirement.name}",
            parts=_DEEPSPEED,
            holds=lambda stack: not clashing(stack["deepspeed"].requires),
            explain=lambda stack: f"DeepSpeed {stack['deepspeed']} requires {clashing(stack['deepspeed'].requires)}",
            given=given,
        )


def _only_where_marker_applies(check: StackCheck, requirement: Requirement, platform: str, pythons: str) -> StackCheck:
    marker = requirement.marker
    if marker is None:
        return check
    if "python" not in str(marker):
        if marker_applies(marker, platform, USUAL_PYTHON):
            return check
        return replace(check, holds=lambda stack: True)

    applies_to = cache(lambda python: marker_applies(marker, platform, newest_allowed(python, pythons)))

    def holds(stack: Combination) -> bool:
        return not applies_to(stack["python"].version) or check.holds(stack)

    return replace(check, parts=check.parts | {"python"}, holds=holds)
