"""The whole table, and look-ups in it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from packaging.version import Version

from dsenv.model.machine import Capability, Gpu
from dsenv.table.rows import DeepSpeed, DriverFloor, Generation, Library, Op, Release, Toolkit, Torch
from dsenv.table.rules import Cap, Defect, Rule


@dataclass(frozen=True)
class Build:
    """A stack whose smoke build passed, with torch from PyPI and the toolchain from conda-forge."""

    platform: str
    torch: str
    deepspeed: str
    cuda: str  # "" without a toolkit
    gxx: str
    python: str


@dataclass(frozen=True, eq=False)
class Table:
    torches: tuple[Torch, ...]
    deepspeeds: tuple[DeepSpeed, ...]
    toolkits: tuple[Toolkit, ...]
    gxxs: tuple[Release, ...]  # most preferred first, like `pythons`
    pythons: tuple[Release, ...]
    floors: dict[int, DriverFloor]
    branches: tuple[int, ...]
    assumed_branch: int
    arm_only: tuple[str, ...]
    generations: tuple[Generation, ...]
    rules: tuple[Rule, ...]
    caps: tuple[Cap, ...]
    defects: tuple[Defect, ...]
    ops: dict[str, Op]
    libraries: tuple[Library, ...]
    torch_family: tuple[str, ...]
    builds: tuple[Build, ...] = ()
    retired_toolkits: tuple[Toolkit, ...] = ()  # never picked; the doctor meets them

    def floor(self, cuda: Version) -> DriverFloor:
        """A CUDA major that is newer than the table needs at least what the newest known one does."""
        return self.floors[max((major for major in self.floors if major <= cuda.major), default=min(self.floors))]

    def generation(self, capability: Capability) -> Generation | None:
        return next((found for found in self.generations if capability in found.models), None)

    def models(self) -> list[Gpu]:
        return [
            Gpu(name, capability)
            for generation in self.generations
            for capability, names in generation.models.items()
            for name in names
        ]

    def find_gpu(self, name: str) -> Gpu | None:
        """The longest model name that `name` holds as whole words: "NVIDIA A100-SXM4-80GB" is an A100."""
        words = _words(name)
        runs = {"".join(words[start:end]) for start in range(len(words)) for end in range(start + 1, len(words) + 1)}
        matches = [gpu for gpu in self.models() if "".join(_words(gpu.name)) in runs]
        if not matches:  # "4090" and "a6000" are how people say it
            matches = [gpu for gpu in self.models() if "".join(_words(gpu.name)[1:]) == "".join(words) != ""]
            if len({gpu.capability for gpu in matches}) > 1:
                return None
        return max(matches, key=lambda gpu: len(gpu.name), default=None)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
