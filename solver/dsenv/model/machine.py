"""A machine as the solver sees it, and the target: the machines that one lock must fit."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from packaging.version import Version

from dsenv.errors import InputError
from dsenv.util.text import comma_list, short_list

# conda's name for each platform, and the CPU name that wheel tags and compilers use.
PLATFORMS = {"linux-64": "x86_64", "linux-aarch64": "aarch64"}
GPU_NAME = r"[\w .,:()/+-]{1,96}"
NODE_NAME = r"\w[\w.@:-]{0,252}"


class Capability(NamedTuple):
    """A GPU's compute capability."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def parse(cls, text: str) -> Capability:
        """Read a spelling such as 8.9, 89, sm_89 or compute_90a. Raise ValueError for anything else."""
        found = re.fullmatch(r"(?:sm|compute|cc)?[_ -]?([1-9]\d?)\.?(\d)[af]?", text.strip().lower())
        if not found:
            raise ValueError(f"{text!r} is not a compute capability such as 8.9")
        return cls(int(found[1]), int(found[2]))

    @property
    def is_embedded(self) -> bool:
        """Whether it is that of a Jetson, which shares machine code with no other GPU."""
        return self in ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1))

    def runs_on(self, gpu: Capability) -> bool:
        """Return whether machine code for this capability runs on `gpu`: X.y runs on X.z when z >= y."""
        if self.is_embedded or gpu.is_embedded:
            return self == gpu
        return self.major == gpu.major and self.minor <= gpu.minor


@dataclass(frozen=True)
class Driver:
    """A driver version as NVIDIA writes it. A bare branch ("535") stands for its latest release."""

    text: str
    wsl: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d{3,4}(\.\d{1,4}){0,2}", self.text, re.ASCII):
            raise ValueError(f"{self.text!r} is not a driver version such as 535 or 580.95.05")

    @property
    def branch(self) -> int:
        return int(self.text.partition(".")[0])

    @property
    def version(self) -> Version:
        return Version(self.text if "." in self.text else f"{self.text}.9999")

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Capability
    count: int = 1
    mig: bool = False

    def __str__(self) -> str:
        if str(self.capability) in self.name:
            return self.name
        return f"{self.name} ({self.capability})"


@dataclass(frozen=True)
class Machine:
    platform: str
    glibc: Version
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()
    nodes: tuple[str, ...] = field(default=(), compare=False)  # their names in a cluster. A lock does not hold them.

    @property
    def label(self) -> str:
        """The machine's description, after its nodes' names if it has any."""
        return f"{short_list(self.nodes)} ({self})" if self.nodes else str(self)

    def __str__(self) -> str:
        gpus = f"{comma_list(self.gpus)} on driver {self.driver}" if self.gpus else "no GPU"
        return f"{gpus}, {self.platform}, glibc {self.glibc}"


@dataclass(frozen=True)
class Target:
    """The machines that one lock must fit, and what was assumed about them. They all have one platform."""

    machines: tuple[Machine, ...]
    assumptions: tuple[str, ...] = ()
    assumed: frozenset[str] = field(default=frozenset(), compare=False)  # "glibc" and "driver", if they were

    def __post_init__(self) -> None:
        platforms = sorted({machine.platform for machine in self.machines})
        if len(platforms) == 1:
            return
        example = {machine.platform: f" ({machine.nodes[0]})" for machine in self.machines if machine.nodes}
        listed = " and ".join(platform + example.get(platform, "") for platform in platforms)
        message = f"One environment serves one platform, and these machines have {listed or 'none'}."
        raise InputError("mixed-platforms", message, "Give each platform an environment of its own, with --env NAME.")

    @property
    def platform(self) -> str:
        return self.machines[0].platform

    @cached_property
    def glibc(self) -> Version:
        """The oldest glibc among the machines."""
        return min(machine.glibc for machine in self.machines)

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """One GPU of each capability, oldest first."""
        distinct = {gpu.capability: gpu for machine in reversed(self.machines) for gpu in machine.gpus}
        return tuple(distinct[capability] for capability in sorted(distinct))


def parse_glibc(text: str) -> Version:
    """Read a glibc version such as 2.28. Raise ValueError for anything else."""
    if not re.fullmatch(r"2\.\d{1,3}", text, re.ASCII):
        raise ValueError(f"{text!r} is not a glibc version such as 2.28")
    return Version(text)
