"""The whole table, and look-ups in it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.machine import Capability, Driver, Gpu
from dsenv.model.parts import Part
from dsenv.table.binaries import BinaryRows
from dsenv.table.extensions import Extension
from dsenv.table.gpu_names import models_named
from dsenv.table.packages import PackageRows
from dsenv.table.rows import DeepSpeed, DriverFloor, Generation, Library, Op, Series, Toolkit, Torch
from dsenv.table.rules import Rule
from dsenv.table.settings import DsConfig, Setting

_USUAL_GIGABYTES = 2


@dataclass(frozen=True)
class RecordedBuild:
    """A stack whose proof passed, with torch from PyPI and the toolchain from conda-forge."""

    platform: str
    versions: dict[Part, Version]  # without `cuda` if it had no toolkit


@dataclass(frozen=True, eq=False)
class Table:
    torches: tuple[Torch, ...]
    deepspeeds: tuple[DeepSpeed, ...]
    toolkits: tuple[Toolkit, ...]
    gxxs: tuple[Series, ...]  # most preferred first, like `pythons`
    pythons: tuple[Series, ...]
    floors: dict[int, DriverFloor]
    branches: tuple[int, ...]
    assumed_branch: int
    arm_only: tuple[str, ...]
    generations: tuple[Generation, ...]
    rules: tuple[Rule, ...]  # about the stack and the machine
    caps: tuple[Rule, ...]  # what some stacks need of a package
    ops: dict[str, Op]
    settings: tuple[Setting, ...]
    libraries: tuple[Library, ...]
    torch_family: tuple[str, ...]
    packages: PackageRows
    binaries: BinaryRows
    extensions: Mapping[str, Extension]
    cautions: tuple[Rule, ...] = ()  # dsenv warns of these, and does not refuse
    other_makers: Mapping[str, re.Pattern[str]] = field(default_factory=dict)
    builds: tuple[RecordedBuild, ...] = ()
    retired_toolkits: tuple[Toolkit, ...] = ()  # never picked; the doctor meets them

    @cached_property
    def driver_ranges(self) -> list[SpecifierSet]:
        """Each range of drivers that a rule names."""
        ranges = [pair for rule in self.rules for pair in (*rule.when.items(), *rule.needs.items())]
        return [SpecifierSet(specifier) for key, specifier in ranges if key == "driver"]

    def for_configs(self, configs: Sequence[DsConfig], *, may_have_others: bool = False) -> Table:
        """Return the table with the package rules as they hold for a project with these DeepSpeed configs."""
        rules = [rule.for_configs(configs, may_have_others=may_have_others) for rule in self.packages.rules]
        return replace(self, packages=replace(self.packages, rules=tuple(filter(None, rules))))

    def floor(self, cuda: Version) -> DriverFloor:
        """Return the oldest driver for a CUDA version. One that is newer than the table gets the newest known floor."""
        return self.floors[max((major for major in self.floors if major <= cuda.major), default=min(self.floors))]

    def gigabytes_to_compile(self, package: str) -> int:
        """Return the memory that one compiler takes for one of the package's files."""
        return self.extensions[package].gigabytes if package in self.extensions else _USUAL_GIGABYTES

    def generation(self, capability: Capability) -> Generation | None:
        return next((found for found in self.generations if capability in found.models), None)

    def driver_runs(self, driver: Driver, gpu: Gpu) -> bool:
        """Return whether the driver runs the GPU. It is taken to run one that the table lacks."""
        generation = self.generation(gpu.capability)
        return generation is None or generation.runs_on(driver)

    def models(self) -> list[Gpu]:
        return [
            Gpu(name, capability)
            for generation in self.generations
            for capability, names in generation.models.items()
            for name in names
        ]

    def find_gpu(self, name: str) -> Gpu | None:
        """Return the model that `name` means. None if there is none, or if it may mean several."""
        found = models_named(self.models(), name)
        return found[0] if len(found) == 1 and not self.other_maker(name) else None

    def other_maker(self, name: str) -> str:
        """Return who makes the accelerator `name`, if that is known not to be NVIDIA."""
        return next((maker for maker, pattern in self.other_makers.items() if pattern.search(name.lower())), "")
