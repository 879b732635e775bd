"""Which releases of an extension a stack can have: as the project's prebuilt wheel, or compiled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from packaging.version import Version

from dsenv.model.machine import PLATFORMS, Capability, Gpu, Target
from dsenv.model.parts import Part
from dsenv.stack.check import Given, StackCheck
from dsenv.table.combination import Combination, combine
from dsenv.table.extensions import Extension, Prebuilt, Sdist
from dsenv.table.model import Table
from dsenv.table.rows import Row, Toolkit, Torch
from dsenv.util.text import comma_list

# The checks on fewer parts only let the search give up early.
_PARTS: tuple[tuple[Part, ...], ...] = (
    ("torch",),
    ("torch", "python"),
    ("torch", "cuda"),
    ("torch", "cuda", "python"),
)


@dataclass(frozen=True)
class PrebuiltWheel:
    file: str
    tag: str
    glibc: Version


@dataclass(frozen=True, eq=False)
class WantedExtension:
    """An extension that the lock must have. A stack that is passed to it has torch, and may lack the other parts."""

    table: Table
    target: Target
    extension: Extension
    sdists: tuple[Sdist, ...]  # those that the requirements allow, newest first
    label: str  # how messages name it
    may_be_prebuilt: bool
    is_direct: bool = False  # its sources come from an address, so there is no other release

    @property
    def name(self) -> str:
        return self.extension.name

    def usable(self, stack: Combination) -> list[Sdist]:
        return [sdist for sdist in self.sdists if not self.obstacle(sdist, stack) or self.prebuilt(sdist, stack)]

    def with_wheels(self, stack: Combination) -> list[Sdist]:
        return [sdist for sdist in self.sdists if self.prebuilt(sdist, stack)]

    def checks(self) -> Iterator[StackCheck]:
        """Yield the checks that some release can be had."""
        for parts in _PARTS:
            yield self._check(parts)

    def _check(self, parts: tuple[Part, ...]) -> StackCheck:
        @cache
        def has_release(*rows: Row) -> bool:
            return bool(self.usable(combine(zip(parts, rows, strict=True))))

        return StackCheck(
            name=f"extension {self.name}",
            parts=frozenset(parts),
            holds=lambda stack: has_release(*(stack[part] for part in parts)),
            explain=self._why_not,
            given=Given("package", self.label),
        )

    def _why_not(self, stack: Combination) -> str:
        newest = self.sdists[0]
        which = f"your {self.name}" if self.is_direct else f"{self.name} {newest.version}"
        sentence = f"{which} {self.obstacle(newest, stack)}"
        if self.may_be_prebuilt and not self.gpu_without_code(newest.archs):
            sentence += f"; it has no prebuilt wheel for torch {stack['torch']} and glibc {self.target.glibc}"
        return sentence

    def obstacle(self, sdist: Sdist, stack: Combination) -> str:
        """Return why the release cannot be compiled on the stack, as the end of a sentence. "" if it can."""
        if gpu := self.gpu_without_code(sdist.archs):
            return f"cannot run on {gpu}: it has code only for compute capability {comma_list(sdist.archs)}"
        if not sdist.files:
            return "cannot be compiled, as its sdist lacks the sources"
        if not self.target.gpus:
            return "cannot be compiled for a target without a GPU, which gets no nvcc"
        if toolkit := stack.get("cuda"):
            if sdist.nvcc and toolkit.version < sdist.nvcc:
                return f"needs nvcc {sdist.nvcc} or newer, not {toolkit}"
            if sdist.archs and (gpu := self.gpu_without_code(_compilable(sdist, toolkit))):
                return f"has no code for {gpu} that nvcc {toolkit} can compile"
        for rule in self.extension.rules_for(sdist):
            if rule.needs.subjects <= stack.keys() and not rule.needs.matches(stack):
                return f"cannot be compiled beside torch {stack['torch']}: {rule.reason}"
        return ""

    def archs_to_compile(self, sdist: Sdist, toolkit: Toolkit) -> list[Capability]:
        """Return one architecture for each kind of target GPU: the oldest of the release's own that runs there."""
        offered = _compilable(sdist, toolkit)
        if not offered:
            return []
        return sorted({min(arch for arch in offered if arch.runs_on(gpu.capability)) for gpu in self.target.gpus})

    def prebuilt(self, sdist: Sdist, stack: Combination) -> PrebuiltWheel | None:
        """Return the wheel that the project has published for exactly this stack, by the table."""
        torch, python = stack["torch"], stack.get("python")
        if self.may_be_prebuilt and sdist.cuda_field:
            for row in self.extension.prebuilt:
                if sdist.version not in row.releases or not self._is_for(row, torch):
                    continue
                nvcc = self._builder(row, torch)
                if nvcc is None or (python and python.version not in row.python):
                    continue
                if self.gpu_without_code(_compilable(sdist, nvcc)):
                    continue
                file = self._file_name(sdist, torch, nvcc.version, python.version) if python else ""
                return PrebuiltWheel(file, row.tag or f"v{sdist.version}", row.glibc)
        return None

    def _is_for(self, row: Prebuilt, torch: Torch) -> bool:
        has_same_abi = self.table.binaries.has_new_abi(torch) == (torch.release >= row.new_abi_from)
        is_for_machines = self.target.platform in row.platforms and self.target.glibc >= row.glibc
        if self.target.platform != "linux-64" and torch.release < row.arm_from:
            return False
        return torch.release in row.torch and has_same_abi and is_for_machines

    def _builder(self, row: Prebuilt, torch: Torch) -> Toolkit | None:
        """Return the nvcc that built the wheel for this torch: that of its own CUDA, or else of that major version."""
        if torch.cuda is None:
            return None
        same_major = [nvcc for nvcc in row.nvccs if nvcc.major == torch.cuda.major]
        version = torch.cuda if torch.cuda in same_major else max(same_major, default=None)
        known = (*self.table.toolkits, *self.table.retired_toolkits)
        return next((toolkit for toolkit in known if toolkit.version == version), None)

    def _file_name(self, sdist: Sdist, torch: Torch, nvcc: Version, python: Version) -> str:
        cuda = f"{nvcc.major}{nvcc.minor}" if sdist.cuda_field == "minor" else str(nvcc.major)
        abi = "TRUE" if self.table.binaries.has_new_abi(torch) else "FALSE"
        local = f"cu{cuda}torch{torch.release.major}.{torch.release.minor}cxx11abi{abi}"
        tag = f"cp{python.major}{python.minor}"
        abi_tag = f"{tag}m" if python < Version("3.8") else tag
        tags = f"{tag}-{abi_tag}-linux_{PLATFORMS[self.target.platform]}"
        return f"{self.name.replace('-', '_')}-{sdist.version}+{local}-{tags}.whl"

    def gpu_without_code(self, archs: tuple[Capability, ...]) -> Gpu | None:
        lacking = [gpu for gpu in self.target.gpus if not any(arch.runs_on(gpu.capability) for arch in archs)]
        return lacking[0] if archs and lacking else None


def _compilable(sdist: Sdist, toolkit: Toolkit) -> tuple[Capability, ...]:
    return tuple(arch for arch in sdist.archs if arch in toolkit.targets)
