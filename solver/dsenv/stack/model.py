"""The solver's answer in plain strings, as `plan` shows it and the lock stores it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any, Literal, get_args

from packaging.version import Version

from dsenv.model.hold import Cause
from dsenv.model.machine import Target
from dsenv.model.parts import Part
from dsenv.model.profile import machine_to_data
from dsenv.model.request import PYPI, TorchIndex
from dsenv.model.requirements import parse_requirement
from dsenv.table.rows import Row, Torch

# Whether this very stack has a recorded build, or only passes the table's rules.
Evidence = Literal["built", "derived"]
EVIDENCES: tuple[Evidence, ...] = ("built", "derived")
SITE_TOOLKIT = "site"


FoundBy = Literal["rule", "fix", "code", "notes", "time"]
FINDERS: tuple[FoundBy, ...] = get_args(FoundBy)


@dataclass(frozen=True)
class Added:
    """A requirement that the user did not write, and that dsenv added."""

    requirement: str
    reason: str
    by: FoundBy = "rule"
    because_of: tuple[str, ...] = ()  # the packages whose releases call for it. A cap of the stack has none.
    install: bool = False  # without this, it only limits a package that is there anyway
    rule: str = ""  # the fault that it keeps out, as `--accept` calls it
    cause: Cause = "rule"  # the driver or glibc, where that is why the fault would show

    @property
    def name(self) -> str:
        return parse_requirement(self.requirement).name

    @property
    def limits_a_package(self) -> bool:
        """Whether it is a constraint for uv. A limit on Python is the stack's matter alone."""
        return not self.install and self.name != "python"


@dataclass(frozen=True)
class Fixes:
    """Requirements from `dsenv fix`, for a solve to obey."""

    added: tuple[Added, ...] = ()
    must_fit: bool = False  # without this, one that the user's requirements rule out is dropped, with a warning


NO_FIXES = Fixes()


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The five parts. What concerns CUDA is None, or empty, for a target without a GPU."""

    python: str
    torch: str  # with its variant: "2.4.1+cu121"
    torch_index: TorchIndex
    cuda: str | None
    cuda_label: str | None
    cuda_channel: str | None  # "conda-forge", the label, or SITE_TOOLKIT
    gxx: str
    deepspeed: str
    evidence: Evidence
    min_driver: str | None
    torch_archs: tuple[str, ...]  # what torch has machine code for
    arch_list: tuple[str, ...]  # what ops are compiled for
    ops: Mapping[str, str]  # each op's builder class
    reasons: Mapping[str, str]  # by part, and by added requirement
    added: tuple[Added, ...] = ()

    @property
    def constraints(self) -> tuple[str, ...]:
        """Those of the added requirements that only limit a package."""
        return tuple(added.requirement for added in self.added if added.limits_a_package)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"constraints": self.constraints}

    @property
    def torch_source(self) -> str:
        """The index that the torch family comes from, as a lock names it."""
        if self.torch_index == PYPI:
            return PYPI
        return f"{self.torch_index}/{torch_variant(self)}"

    def __str__(self) -> str:
        nvcc = f", nvcc {self.cuda}" if self.cuda else ""
        return f"torch {self.torch}, DeepSpeed {self.deepspeed}{nvcc}, g++ {self.gxx}, Python {self.python}"


def with_added(stack: Stack, more: Iterable[Added]) -> Stack:
    """Return the stack with more added requirements. Of two equal requirements, the one that was there stays."""
    by_requirement = {added.requirement: added for added in (*more, *stack.added)}
    ordered = tuple(added for _, added in sorted(by_requirement.items()))
    return replace(
        stack,
        added=ordered,
        reasons={**stack.reasons, **{added.requirement: added.reason for added in ordered}},
    )


def part_versions(stack: Stack) -> dict[Part, str]:
    """Return each part's version. It is "" for the toolkit of a target without a GPU."""
    return {
        "torch": stack.torch,
        "deepspeed": stack.deepspeed,
        "cuda": stack.cuda or "",
        "gxx": stack.gxx,
        "python": stack.python,
    }


def torch_variant(stack: Stack) -> str:
    return Version(stack.torch).local or ""


_parsed = cache(Version)  # it is compared with every row


def is_row_of(stack: Stack, part: Part, row: Row) -> bool:
    """Return whether `row` is the one that the stack has for `part`."""
    version = part_versions(stack)[part]
    if not version or _parsed(version) != row.version:
        return False
    return not isinstance(row, Torch) or row.index == stack.torch_index


@dataclass(frozen=True)
class PlannedBuild:
    """A package that has no wheel on its index, and has compiled code."""

    package: str
    version: str
    prebuilt: str = ""  # the wheel from its project's release. Without one, it is compiled.
    archs: tuple[str, ...] = ()  # what an extension is compiled for
    minutes: int = 0  # roughly what one core takes


@dataclass(frozen=True, kw_only=True)
class Plan:
    target: Target
    stack: Stack
    not_newer: tuple[str, ...]  # why nothing newer was picked
    warnings: tuple[str, ...]
    builds: tuple[PlannedBuild, ...] = ()
    native: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by package: what conda brings for it

    def to_json(self) -> dict[str, Any]:
        return self.stack.to_json() | {
            "machines": [machine_to_data(machine) for machine in self.target.machines],
            "assumptions": self.target.assumptions,
            "not_newer": self.not_newer,
            "warnings": self.warnings,
            "builds": [asdict(build) for build in self.builds],
            "native": dict(self.native),
        }
