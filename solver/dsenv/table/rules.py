"""What a rule is, and the few comparisons between columns that the table's rules can name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.machine import Driver, Gpu
from dsenv.table.rows import DeepSpeed, Release, Toolkit, Torch, listing

# What the solver picks, in the order of preference, and what the machines bring.
PARTS = ("torch", "deepspeed", "cuda", "gxx", "python")
FACTS = ("gpu", "driver", "glibc")

# A row, or a machine's Gpu, Driver or glibc Version, for each party.
Binding = Mapping[str, Any]

# What a condition can compare. A value of None (no CUDA, no forced standard) matches no specifier.
KEYS: dict[str, Callable[[Any], Version | None]] = {
    **{part: lambda row: row.version for part in (*PARTS, "driver")},
    "torch": lambda torch: torch.release,
    "torch.cuda": lambda torch: torch.cuda,
    "deepspeed.std": lambda deepspeed: deepspeed.std,
    "gpu": lambda gpu: Version(str(gpu.capability)),
    "glibc": lambda glibc: glibc,
}


@cache
def _within(specifier: str, version: Version) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)


@dataclass(frozen=True)
class Condition:
    """Version ranges, such as {deepspeed = "<=0.8.1"}, that must all match."""

    ranges: tuple[tuple[str, str], ...] = ()

    @property
    def parties(self) -> frozenset[str]:
        return frozenset(key.partition(".")[0] for key, _ in self.ranges)

    def matches(self, binding: Binding) -> bool:
        for key, specifier in self.ranges:
            value = KEYS[key](binding[key.partition(".")[0]])
            if value is None or not _within(specifier, value):
                return False
        return True

    def applies(self, binding: Binding) -> bool:
        """Like `matches`, and false where a party is unknown."""
        return self.parties <= binding.keys() and self.matches(binding)


def _driver_runs(row: Torch | Toolkit, driver: Driver) -> bool:
    return row.floor is None or driver.version >= Version(row.floor.on(driver).text)


def _accepts(deepspeed: DeepSpeed, torch: Torch, cuda: Toolkit) -> bool:
    if torch.cuda is None or torch.cuda == cuda.version or deepspeed.mixes is None:
        return True
    return any(torch.cuda in group and cuda.version in group for group in deepspeed.mixes)


def _has_code(torch: Torch, gpu: Gpu) -> bool:
    return torch.cuda is None or any(arch.runs_on(gpu.capability) for arch in torch.archs)


def _has_wheel(torch: Torch, python: Release) -> bool:
    return python.version in torch.pythons


# Each comparison's parties, in the order of its arguments.
TESTS: dict[str, tuple[tuple[str, ...], Callable[..., bool]]] = {
    "torch-has-cuda": (("torch", "gpu"), lambda torch, gpu: torch.cuda is not None),
    "torch-has-code": (("torch", "gpu"), _has_code),
    "torch-has-wheel": (("torch", "python"), _has_wheel),
    "driver-runs-torch": (("torch", "driver"), _driver_runs),
    "driver-runs-toolkit": (("cuda", "driver"), _driver_runs),
    "glibc-runs-torch": (("torch", "glibc"), lambda torch, glibc: glibc >= torch.glibc),
    "nvcc-targets-gpu": (("cuda", "gpu"), lambda cuda, gpu: gpu.capability in cuda.targets),
    "nvcc-accepts-gxx": (("cuda", "gxx"), lambda cuda, gxx: gxx.version.major <= cuda.gxx.major),
    "same-cuda-major": (
        ("torch", "cuda"),
        lambda torch, cuda: not torch.cuda or torch.cuda.major == cuda.version.major,
    ),
    "deepspeed-accepts-nvcc": (("deepspeed", "torch", "cuda"), _accepts),
}

# The blanks that a reason can fill, by party.
WORDS: dict[str, dict[str, Callable[[Any, Binding], object]]] = {
    "torch": {
        "torch_cuda": lambda torch, _: torch.cuda,
        "torch_archs": lambda torch, _: listing(torch.archs),
        "torch_pythons": lambda torch, _: listing(torch.pythons),
        "torch_glibc": lambda torch, _: torch.glibc,
        "torch_driver": lambda torch, binding: _floor(torch, binding),
    },
    "cuda": {
        "cuda_targets": lambda cuda, _: listing(cuda.targets),
        "cuda_gxx": lambda cuda, _: cuda.gxx,
        "cuda_driver": lambda cuda, binding: _floor(cuda, binding),
    },
    "deepspeed": {"deepspeed_std": lambda deepspeed, _: deepspeed.std},
}


def _floor(row: Torch | Toolkit, binding: Binding) -> Driver | None:
    if row.floor is None:
        return None
    return row.floor.on(binding["driver"]) if "driver" in binding else row.floor.linux


def fill(reason: str, binding: Binding) -> str:
    words = {name: word(row, binding) for party, row in binding.items() for name, word in WORDS.get(party, {}).items()}
    return reason.format_map({**binding, **words})


@dataclass(frozen=True, eq=False)
class Rule:
    """Where `when` matches, `test` and `needs` must hold. With neither, matching is forbidden."""

    name: str
    code: str  # the diagnosis that breaking it leads to
    reason: str
    source: str
    when: Condition = Condition()
    needs: Condition = Condition()
    test: str = ""
    ops: tuple[str, ...] = ()  # applies only if one of these ops is asked for
    newer_gpu: bool = False  # applies only to a GPU that no nvcc in the table knows
    precaution: bool = False  # the solver keeps it, but breaking it does not always fail

    @cached_property
    def parties(self) -> frozenset[str]:
        return self.when.parties | self.needs.parties | frozenset(TESTS[self.test][0] if self.test else ())

    def holds(self, binding: Binding) -> bool:
        if not self.when.matches(binding):
            return True
        if self.test:
            parties, test = TESTS[self.test]
            return test(*(binding[party] for party in parties)) and self.needs.matches(binding)
        return bool(self.needs.ranges) and self.needs.matches(binding)

    def explain(self, binding: Binding) -> str:
        return fill(self.reason, binding)


@dataclass(frozen=True, eq=False)
class Cap:
    """A requirement that a release has but does not declare."""

    name: str
    code: str
    reason: str
    source: str
    when: Condition
    requirement: Requirement
    precaution: bool = False


@dataclass(frozen=True, eq=False)
class Defect:
    """A release that breaks when a certain other package is installed beside it."""

    name: str
    code: str
    reason: str
    source: str
    when: Condition
    package: str
