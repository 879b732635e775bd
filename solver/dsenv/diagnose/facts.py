"""What is known about an environment: versions and GPUs, each with the line that shows it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from packaging.version import InvalidVersion, Version

from dsenv.model.machine import Capability, Gpu, Target
from dsenv.table.model import Table
from dsenv.table.rules import Rule
from dsenv.table.settings import DsConfig

# Of two statements of one fact, that with the lower rank counts. A pattern in signatures.toml has its position as rank.
OBSERVED = -1  # seen in the environment itself
LISTED = 100  # a listing says what is installed, which is less than what a build says that it used
TYPED = 150
NO_CUDA = "none"  # the value of `torch_cuda` for a CPU build
_MOST_GPUS = 16


@dataclass(frozen=True)
class KnownValue:
    value: str
    evidence: str
    rank: int
    shown: str = ""  # for the report, where it has more to say than the value: "12.4 at /usr/local/cuda/bin/nvcc"


@dataclass(frozen=True)
class SeenGpu:
    gpu: Gpu
    evidence: str


@dataclass
class Facts:
    table: Table
    known: dict[str, KnownValue] = field(default_factory=dict)  # by the names that signatures.toml's fact patterns use
    gpus: dict[Capability, SeenGpu] = field(default_factory=dict)
    ds_configs: list[DsConfig] = field(default_factory=list)  # known only for an environment that dsenv made

    def state(self, name: str, value: str, evidence: str, rank: int = OBSERVED, shown: str = "") -> None:
        """Record a fact. Of two with one rank the first stays: in a thread, that is the person with the problem."""
        if name == "gpu":
            self._state_gpu_model(value, evidence)
        elif name == "capability":
            self._state_capability(value, evidence)
        elif name == "python_minor":
            self.state("python", f"3.{value}", evidence, rank)
        elif name == "torch_variant":  # "cpu", or the digits of cu118
            self.state("torch_cuda", NO_CUDA if value == "cpu" else f"{value[:-1]}.{value[-1]}", evidence, rank)
        elif name not in self.known or rank < self.known[name].rank:
            self.known[name] = KnownValue(value, evidence, rank, shown)
            if name == "torch" and "+rocm" in value:
                self.state("on_rocm", "yes", evidence)
            if name == "torch" and (variant := re.search(r"\+(?:cu(\d{3})|(cpu))", value)):
                self.state("torch_variant", variant[1] or variant[2], evidence, rank)

    @property
    def platform(self) -> str:
        """One of conda's names for Linux, or "windows", "macos" or "rocm". Without a word on it, it is linux-64."""
        found = [name for name in ("windows", "macos", "rocm", "aarch64") if f"on_{name}" in self.known]
        return found[0].replace("aarch64", "linux-aarch64") if found else "linux-64"

    @property
    def linux_platform(self) -> str:
        """The platform whose rows of the table are the nearest."""
        return self.platform if self.platform.startswith("linux") else "linux-64"

    @property
    def package_rules(self) -> list[Rule]:
        """The rules that may concern the way in which this environment trains."""
        stage = self.known.get("zero_stage")
        rules = self.table.for_configs(self.ds_configs).packages.rules
        return [rule for rule in rules if not stage or rule.concerns_stage(stage.value)]

    def state_machines(self, target: Target) -> None:
        if target.platform == "linux-aarch64":
            self.state("on_aarch64", "yes", target.platform)
        for machine in target.machines:
            self.state("glibc", str(machine.glibc), f"glibc {machine.glibc}")
            if machine.driver:
                self.state("driver", str(machine.driver), f"driver {machine.driver}")
            for gpu in machine.gpus:
                self.gpus[gpu.capability] = SeenGpu(gpu, str(gpu))

    def version(self, name: str) -> Version | None:
        """Return a fact as a version, without its local or development part. None if it is unknown or no version."""
        if name not in self.known:
            return None
        try:
            return Version(Version(self.known[name].value).base_version)
        except InvalidVersion:
            return None

    def _state_gpu_model(self, name: str, evidence: str) -> None:
        gpu = self.table.find_gpu(name)
        if gpu and len(self.gpus) < _MOST_GPUS:
            self.gpus[gpu.capability] = SeenGpu(gpu, evidence)

    def _state_capability(self, text: str, evidence: str) -> None:
        try:
            capability = Capability.parse(text)
        except ValueError:
            return
        if len(self.gpus) < _MOST_GPUS:  # a model's name says more, so it stays
            self.gpus.setdefault(capability, SeenGpu(Gpu(f"GPU {capability}", capability), evidence))
