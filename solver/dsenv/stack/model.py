"""The solver's answer, in plain strings: what `plan` shows and the lock stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dsenv.model.machine import Target
from dsenv.model.profile import machine_to_data

BUILT = "built"
DERIVED = "derived"
SITE_TOOLKIT = "site"


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The five parts. What concerns CUDA is None, or empty, for a target without a GPU."""

    python: str
    torch: str
    torch_index: str  # "pypi" or "pytorch"
    cuda: str | None
    cuda_label: str | None
    cuda_channel: str | None  # "conda-forge", the label, or "site"
    gxx: str
    deepspeed: str
    constraints: tuple[str, ...]
    evidence: str  # "built" or "derived"
    min_driver: str | None
    torch_archs: tuple[str, ...]  # what torch has machine code for
    arch_list: tuple[str, ...]  # what ops are compiled for
    ops: Mapping[str, str]  # each op's builder class
    reasons: Mapping[str, str]  # by part, and by constraint

    @property
    def torch_source(self) -> str:
        """The index that the torch family comes from, as a lock names it."""
        return self.torch_index if self.torch_index == "pypi" else f"{self.torch_index}/{self.torch.partition('+')[2]}"

    def __str__(self) -> str:
        nvcc = f", nvcc {self.cuda}" if self.cuda else ""
        return f"torch {self.torch}, DeepSpeed {self.deepspeed}{nvcc}, g++ {self.gxx}, Python {self.python}"


@dataclass(frozen=True, kw_only=True)
class Plan:
    target: Target
    stack: Stack
    not_newer: tuple[str, ...]  # why nothing newer was picked
    warnings: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self.stack) | {
            "machines": [machine_to_data(machine) for machine in self.target.machines],
            "assumptions": self.target.assumptions,
            "not_newer": self.not_newer,
            "warnings": self.warnings,
        }
