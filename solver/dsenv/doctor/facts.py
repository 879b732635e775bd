"""What is known about an environment, and how package listings tell it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from packaging.version import InvalidVersion, Version

from dsenv.model.machine import Capability, Gpu, Target
from dsenv.table.model import Table

LISTED = 100  # a listing says what is installed, which is less than what a build says that it used
_ROW = re.compile(
    r"(?:[+] )?(?P<name>[a-z][a-z0-9.-]{1,60})(?:===?|=| (?=\d))(?P<version>\d[\w.+!]{0,50})"
    r"(?:[= ](?P<build>[\w.+<>]{1,60}))?(?: (?P<channel>\S{1,200}))?"
)
_AS_IS = ("deepspeed", "numpy", "pydantic", "setuptools", "colossalai")
_MOST_GPUS = 16


@dataclass(frozen=True)
class Fact:
    value: str
    evidence: str
    rank: int


@dataclass
class Facts:
    table: Table
    known: dict[str, Fact] = field(default_factory=dict)
    gpus: dict[Capability, tuple[Gpu, str]] = field(default_factory=dict)

    def state(self, name: str, value: str, evidence: str, rank: int = -1) -> None:
        """The better source wins; of two alike, the first: in a thread, that is the person with the problem."""
        if name in ("gpu", "capability"):
            self._gpu(name, value, evidence)
        elif name == "python_minor":
            self.state("python", f"3.{value}", evidence, rank)
        elif name == "torch_variant":
            self.state("torch_cuda", "none" if value == "cpu" else f"{value[:-1]}.{value[-1]}", evidence, rank)
        elif name not in self.known or rank < self.known[name].rank:
            self.known[name] = Fact(value, evidence, rank)
            if name == "torch" and (variant := re.search(r"\+(?:cu(\d{3})|(cpu))", value)):
                self.state("torch_variant", variant[1] or variant[2], evidence, rank)

    def machines(self, target: Target) -> None:
        for machine in target.machines:
            self.state("glibc", str(machine.glibc), f"glibc {machine.glibc}")
            if machine.driver:
                self.state("driver", str(machine.driver), f"driver {machine.driver}")
            self.gpus |= {gpu.capability: (gpu, str(gpu)) for gpu in machine.gpus}

    def _gpu(self, name: str, value: str, evidence: str) -> None:
        try:
            gpu = (
                self.table.find_gpu(value)
                if name == "gpu"
                else Gpu(f"GPU {Capability.parse(value)}", Capability.parse(value))
            )
        except ValueError:
            return
        if gpu and len(self.gpus) < _MOST_GPUS and (gpu.capability not in self.gpus or name == "gpu"):
            self.gpus[gpu.capability] = (gpu, evidence)

    def version(self, name: str) -> Version | None:
        """Without its local or development part."""
        try:
            return Version(Version(self.known[name].value).base_version) if name in self.known else None
        except InvalidVersion:
            return None

    def read_row(self, folded: str, evidence: str) -> None:
        """One line of `pip freeze`, `pip list`, `conda list` or uv's output, if it is one."""
        row = _ROW.fullmatch(folded.removeprefix("- "))
        if folded.startswith("+ ") and row:  # uv lists what it removed, with a minus, just before what it added
            self.known = {name: fact for name, fact in self.known.items() if name != row["name"] or fact.rank != LISTED}
        # Prose has more than two columns too, but no build string.
        if row and (not row["build"] or re.search(r"\d|<pip>", row["build"])):
            self.package(row["name"], row["version"], evidence, row["build"] or "")

    def package(self, name: str, version: str, evidence: str, build: str = "") -> None:
        series = ".".join(version.split(".")[:2])
        if name in _AS_IS:
            self.state(name, version, evidence, LISTED)
        elif name in ("torch", "pytorch"):
            self.state("torch", version, evidence, LISTED)
            if name == "pytorch":
                self.state("torch_from_conda", "yes", evidence)
            if cuda := re.search(r"cu(?:da)?(\d\d)\.?(\d)|cpu", build):
                self.state("torch_variant", f"{cuda[1]}{cuda[2]}" if cuda[1] else "cpu", evidence, LISTED)
        elif name == "python":
            self.state("python", series, evidence, LISTED)
        elif name in ("cuda-nvcc", "cuda-nvcc-impl"):
            self.state("nvcc", series, evidence, LISTED)
        elif re.fullmatch(r"gxx(impl)?(linux-\w+)?", name):
            self.state("gxx", version.partition(".")[0], evidence, LISTED)
        elif name == "pytorch-cuda" or re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", name):
            self.state(f"runtime_cuda {series.partition('.')[0][:2]}", series, evidence, LISTED)


# Every row that `Facts.package` reads holds one of these words.
ROW_WORDS = "deepspeed numpy pydantic setuptools colossalai torch pytorch python nvcc gxx gxxlinux gxximpllinux runtime"
