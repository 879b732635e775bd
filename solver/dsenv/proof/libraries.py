"""Check the installed packages' libraries without loading them: what they need is there, and they have GPU code."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dsenv.metadata.elf import gpu_code, needed_libraries
from dsenv.model.machine import Capability, Gpu
from dsenv.proof.installed import Installed
from dsenv.table.binaries import BinaryRows
from dsenv.util import process
from dsenv.util.text import comma_list, short_list


@dataclass(frozen=True)
class LibraryFault:
    package: str
    text: str
    is_grave: bool  # without this, it may concern only a part that is never loaded


class Libraries:
    def __init__(self, installed: Installed, gpus: Sequence[Gpu], rows: BinaryRows, *, only_here: bool = False) -> None:
        """With `only_here`, the environment need not run on other nodes, and so may use this machine's CUDA."""
        self.installed = installed
        self.gpus = gpus
        self.only_here = only_here
        self.rows = rows
        self.with_gpu_code: list[str] = []  # the packages in which `faults` has found code for each target GPU

    @property
    def count(self) -> int:
        return sum(len(package.libraries) for package in self.installed.packages.values())

    def faults(self, name: str) -> list[LibraryFault]:
        return [*self._unmet_needs(name), *self._missing_gpu_code(name)]

    def _unmet_needs(self, name: str) -> Iterator[LibraryFault]:
        """Libraries whose paths differ only in numbers are alternatives, of which the package loads one."""
        alternatives: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for path in self.installed.packages[name].libraries:
            needs = self._needs(self.installed.packages[name].site_packages / path)
            if not any(map(self.rows.optional.match, needs)):
                alternatives[re.sub(r"\d+", "", path)][path] = [need for need in needs if not self._is_met(need)]
        broken = [max(group.items()) for group in alternatives.values() if all(group.values())]
        if broken:
            essential = [entry for entry in broken if any(map(self.rows.essential.match, entry[1]))]
            path, unmet = (essential or broken)[0]
            text = f"{path} needs {short_list(unmet)}, which the environment does not have"
            yield LibraryFault(name, text, is_grave=bool(essential) or len(broken) == len(alternatives))

    def _needs(self, file: Path) -> list[str]:
        if not file.is_file():  # the comparison with the lock reports that
            return []
        with file.open("rb") as stream:
            return needed_libraries(stream)

    def _is_met(self, need: str) -> bool:
        """This machine's own CUDA does not count, as other nodes need not have it."""
        if need in self._in_environment or self.rows.driver.match(need):
            return True
        return (self.only_here or not self.rows.essential.match(need)) and need in self._on_host

    @cached_property
    def _in_environment(self) -> set[str]:
        """A library anywhere in it counts, as packages load each other's by their paths."""
        prefix = self.installed.prefix
        names = {os.path.basename(path) for package in self.installed.packages.values() for path in package.libraries}
        folders = [prefix / "lib", prefix / "dsenv/lib"]
        folders += {link.resolve().parent for link in prefix.glob("dsenv/lib/libcudart.so")}  # a site's toolkit
        return names | {path.name for folder in folders for path in folder.glob("*.so*")}

    @cached_property
    def _on_host(self) -> set[str]:
        listed = process.run(["/sbin/ldconfig", "-p"], timeout=60).stdout
        folders = [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
        folders += [Path("/lib64"), Path("/usr/lib64"), *Path("/usr/lib").glob("*-linux-gnu")]
        return {
            *re.findall(r"(?m)^\s+(\S+) \(", listed),
            *(path.name for folder in folders for path in folder.glob("*.so*")),
        }

    def _missing_gpu_code(self, name: str) -> Iterator[LibraryFault]:
        """The proof has a step for torch's own code, and NVIDIA's libraries come with torch."""
        if name == "torch" or name.startswith("nvidia-") or not self.gpus:
            return
        machine_code, ptx = self._gpu_code(name)
        if not machine_code and not ptx:
            return
        lacking = [gpu for gpu in self.gpus if not any(arch.runs_on(gpu.capability) for arch in machine_code)]
        if not lacking:
            self.with_gpu_code.append(name)
        for gpu in lacking:
            text = f"it has no machine code for {gpu}, only for {comma_list(sorted(machine_code)) or 'none'}"
            if any(arch <= gpu.capability for arch in ptx):
                yield LibraryFault(name, f"{text}, so the driver must compile its PTX", is_grave=False)
            else:
                yield LibraryFault(name, text, is_grave=True)

    def _gpu_code(self, name: str) -> tuple[set[Capability], set[Capability]]:
        machine_code: set[Capability] = set()
        ptx: set[Capability] = set()
        for path in self.installed.packages[name].libraries:
            file = self.installed.packages[name].site_packages / path
            if ".libs/" not in path and file.is_file():  # those are copies of other projects' libraries
                with file.open("rb") as stream:
                    code = gpu_code(stream)
                machine_code |= code.machine_code
                ptx |= code.ptx
        return machine_code, ptx
