"""The things that the solver chooses among. Rows compare by identity: the table holds each once."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.machine import Capability, Driver
from dsenv.model.request import TorchIndex
from dsenv.model.requirements import without_local


@dataclass(frozen=True)
class DriverFloor:
    """The oldest driver that runs a CUDA major version. WSL2 has Windows' numbering."""

    linux: Driver
    wsl: Driver

    def like(self, driver: Driver) -> Driver:
        """Return the floor in the numbering that `driver` has."""
        return self.wsl if driver.wsl else self.linux


@dataclass(frozen=True, eq=False)
class Series:
    """A series of Python or g++, such as 3.12. Only its version matters."""

    version: Version

    @property
    def release(self) -> Version:
        return self.version

    def __str__(self) -> str:
        return str(self.version)


@dataclass(frozen=True, eq=False)
class Torch:
    """One build of torch, for one platform and from one index."""

    release: Version
    cuda: Version | None
    platform: str
    index: TorchIndex
    pythons: tuple[Version, ...]
    glibc: Version
    archs: tuple[Capability, ...]  # its machine code
    jit_archs: tuple[Capability, ...]  # what its cpp_extension accepts in TORCH_CUDA_ARCH_LIST
    released: str
    floor: DriverFloor | None
    brings: tuple[str, ...] = ()  # packages that may have to come from its index too

    @property
    def variant(self) -> str:
        return f"cu{self.cuda.major}{self.cuda.minor}" if self.cuda else "cpu"

    @cached_property
    def version(self) -> Version:
        """The release with the variant, as `torch.__version__` has it. PyPI's file names leave the variant out."""
        return Version(f"{self.release}+{self.variant}")

    def has_code_for(self, gpu: Capability) -> bool:
        return any(arch.runs_on(gpu) for arch in self.archs)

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

    @property
    def release(self) -> Version:
        return without_local(self.version)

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

    @property
    def release(self) -> Version:
        return self.version

    def __str__(self) -> str:
        return str(self.version)


# What a part of the stack can be. Each has a `version`, and a `release` that leaves out a build's local part.
Row = Torch | DeepSpeed | Toolkit | Series


@dataclass(frozen=True)
class Generation:
    """GPUs of one architecture, and the driver branches that run them."""

    name: str
    first_driver: int
    last_driver: int | None
    models: dict[Capability, tuple[str, ...]] = field(hash=False)

    def runs_on(self, driver: Driver) -> bool:
        if driver.branch < self.first_driver:
            return False
        # Point releases, and Windows', count up inside a branch: 470 goes on to 475.
        return not self.last_driver or driver.branch < self.last_driver + 10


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
    minutes: int  # roughly what one core takes to compile it


@dataclass(frozen=True)
class Library:
    """A CUDA library whose headers extensions need: from torch's wheel of it, else from conda."""

    wheel: str
    conda: str


def cuda_of_variant(variant: str) -> Version | None:
    """Return 11.8 for cu118, and None for cpu. Raise ValueError for any other kind of variant."""
    if variant == "cpu":
        return None
    found = re.fullmatch(r"cu(\d+)(\d)", variant)
    if not found:
        raise ValueError(f"{variant!r} is not a torch variant such as cu128 or cpu")
    return Version(f"{found[1]}.{found[2]}")
