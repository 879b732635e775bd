"""The things that the solver chooses among. Rows compare by identity: the table holds each once."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.machine import Capability, Driver


def listing(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


@dataclass(frozen=True)
class DriverFloor:
    """The oldest driver that runs a CUDA major version. WSL2 has Windows' numbering."""

    linux: Driver
    wsl: Driver

    def on(self, driver: Driver) -> Driver:
        return self.wsl if driver.wsl else self.linux


@dataclass(frozen=True, eq=False)
class Release:
    """A part of which only the version matters: Python and g++."""

    version: Version

    def __str__(self) -> str:
        return str(self.version)


@dataclass(frozen=True, eq=False)
class Torch:
    release: Version
    cuda: Version | None
    platform: str
    index: str
    pythons: tuple[Version, ...]
    glibc: Version
    archs: tuple[Capability, ...]  # its machine code
    jit_archs: tuple[Capability, ...]  # what its cpp_extension accepts in TORCH_CUDA_ARCH_LIST
    released: str
    floor: DriverFloor | None

    @property
    def variant(self) -> str:
        return f"cu{self.cuda.major}{self.cuda.minor}" if self.cuda else "cpu"

    @cached_property
    def version(self) -> Version:
        """With the variant, as `torch.__version__` has it. PyPI's file names leave the variant out."""
        return Version(f"{self.release}+{self.variant}")

    def __str__(self) -> str:
        return str(self.version)


@dataclass(frozen=True, eq=False)
class DeepSpeed:
    version: Version
    requires: tuple[str, ...]
    # Each group of CUDA versions may be mixed between nvcc and torch. None: any two of one major version.
    mixes: tuple[tuple[Version, ...], ...] | None
    std: Version | None  # the newest C++ standard that it forces on g++; None if it leaves that to torch
    released: str

    def __str__(self) -> str:
        return str(self.version)


@dataclass(frozen=True, eq=False)
class Toolkit:
    version: Version
    label: str
    targets: tuple[Capability, ...]
    gxx: Version  # the newest major that it accepts
    floor: DriverFloor
    conda_forge: bool = False
    home: str = ""  # set for a site's own toolkit

    def __str__(self) -> str:
        return str(self.version)


@dataclass(frozen=True)
class Generation:
    """GPUs of one architecture, and the driver branches that run them."""

    name: str
    first_driver: int
    last_driver: int | None
    models: dict[Capability, tuple[str, ...]] = field(hash=False)

    def runs_on(self, driver: Driver) -> bool:
        # Point releases, and Windows', count up inside a branch: 470 goes on to 475.
        return self.first_driver <= driver.branch and (not self.last_driver or driver.branch < self.last_driver + 10)


@dataclass(frozen=True)
class Op:
    name: str
    builder: str
    cuda: bool
    deepspeed: SpecifierSet
    without_gpu: SpecifierSet  # the DeepSpeeds that can build it with no toolkit
    gpu: SpecifierSet
    conda: tuple[str, ...]
    toolkit: tuple[str, ...]  # conda packages that a site's own toolkit already has


@dataclass(frozen=True)
class Library:
    """A CUDA library whose headers extensions need: from torch's wheel of it, else from conda."""

    wheel: str
    conda: str


def cuda_of_variant(variant: str) -> Version | None:
    """cu118 is 11.8; cpu is None."""
    if variant == "cpu":
        return None
    found = re.fullmatch(r"cu(\d+)(\d)", variant)
    if not found:
        raise ValueError(f"{variant!r} is not a torch variant such as cu128 or cpu")
    return Version(f"{found[1]}.{found[2]}")
