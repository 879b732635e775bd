"""Add rows for what the user brings and the table lacks: a newer release, a fork, a site's toolkit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.errors import InputError
from dsenv.model.machine import Capability, Target
from dsenv.model.request import PYPI, PYTORCH, Request
from dsenv.table.model import Table
from dsenv.table.read_rows import read_deepspeed, read_torch
from dsenv.table.rows import Toolkit, cuda_of_variant
from dsenv.util.schema import Element

if TYPE_CHECKING:
    from collections.abc import Callable

    from dsenv.fetch.site import Site
    from dsenv.metadata.releases import Reader

_DERIVED = "is not in dsenv's table, so its row was read from {}. Faults that only a build reveals are unknown for it."


def _nodes(version: Version, row: Mapping[str, Any]) -> tuple[Element, Element]:
    return Element(str(version), "a derived row", "bad-table"), Element(row, "a derived row", "bad-table")


class Deriver:
    """Asks the network only for a pin that no row matches."""

    def __init__(self, table: Table, site: Callable[[], Site]) -> None:
        self.table, self._site = table, site
        self.warnings: list[str] = []

    @cached_property
    def reader(self) -> Reader:
        from dsenv.metadata.releases import Reader

        return Reader(self._site())

    def extend(self, target: Target, request: Request) -> Table:
        for requirement in request.limits:
            if requirement.name == "torch":
                self.torch(requirement, target)
            elif requirement.name == "deepspeed":
                self._fork(requirement.url) if requirement.url else self.deepspeed(requirement)
        if request.cuda_home and target.gpus:
            self._site_toolkit(Path(request.cuda_home))
        return self.table

    def torch(self, requirement: Requirement, target: Target) -> None:
        if requirement.url:
            hint = 'Name its version, such as "torch==2.4.1+cu118". A mirror is set with --torch-index-url.'
            raise InputError("bad-requirement", f"torch cannot come from an address ({requirement.url}).", hint)
        rows = [row for row in self.table.torches if row.platform == target.platform]
        if any(row.version in requirement.specifier for row in rows):
            return
        variant = next((spec.version.partition("+")[2] for spec in requirement.specifier if "+" in spec.version), "")
        try:
            cuda_of_variant(variant or "cpu")
        except ValueError:
            return  # ROCm and the like: the solver refuses it
        index = f"{PYTORCH}/{variant}" if variant else PYPI
        oldest, newest = min(row.release for row in rows), max(row.release for row in rows)
        if not _may_be_unlisted(requirement, newest if variant else oldest):
            return
        releases = self.reader.torch_releases(target.platform, index)
        if (version := max(requirement.specifier.filter(releases), default=None)) is None:
            return
        read = self.reader.torch_row(releases[version])
        row = read_torch(self.table, target.platform, *_nodes(Version(version.public), read))
        self.table = replace(self.table, torches=(*self.table.torches, replace(row, index=index.partition("/")[0])))
        self.warnings.append(f"torch {row} {_DERIVED.format('its wheel')}")
        if row.cuda and target.gpus and all(toolkit.version < row.cuda for toolkit in self.table.toolkits):
            self._toolkit(row.cuda)

    def _toolkit(self, cuda: Version) -> None:
        if cuda in self.reader.nvcc_releases():
            toolkit = self._toolkit_row(cuda, self.reader.nvcc_row(cuda))
            self.table = replace(self.table, toolkits=(*self.table.toolkits, replace(toolkit, conda_forge=True)))
            self.warnings.append(f"nvcc {cuda} {_DERIVED.format('the compiler')}")
        if cuda.major not in self.table.floors:
            self.warnings.append(
                f"The table does not know which driver CUDA {cuda.major} needs. Check that yours runs it."
            )

    def _toolkit_row(self, version: Version, read: Mapping[str, str]) -> Toolkit:
        known = next((toolkit for toolkit in self.table.toolkits if toolkit.version == version), None)
        targets = tuple(map(Capability.parse, read.get("targets", "").split())) or (known.targets if known else ())
        gxx = Version(read["gxx"]) if "gxx" in read else known and known.gxx
        if not targets or not gxx:
            raise InputError("bad-cuda-home", f"Cannot tell which GPUs and which g++ nvcc {version} supports.")
        label = known.label if known else f"nvidia/label/cuda-{version}.0"
        return Toolkit(version, label, targets, gxx, self.table.floor(version))

    def _site_toolkit(self, home: Path) -> None:
        from dsenv.metadata import nvcc

        toolkit = self._toolkit_row(nvcc.nvcc_version(home), nvcc.read_row(home))
        self.table = replace(self.table, toolkits=(replace(toolkit, home=str(home)),))

    def deepspeed(self, requirement: Requirement) -> None:
        versions = [row.version for row in self.table.deepspeeds]
        if any(version in requirement.specifier for version in versions) or not _may_be_unlisted(
            requirement, min(versions)
        ):
            return
        releases = self.reader.deepspeed_releases()
        if (version := max(requirement.specifier.filter(releases), default=None)) is not None:
            row = read_deepspeed(*_nodes(version, self.reader.deepspeed_row(releases[version])))
            self.table = replace(self.table, deepspeeds=(*self.table.deepspeeds, row))
            self.warnings.append(f"DeepSpeed {row} {_DERIVED.format('its sdist')}")

    def _fork(self, url: str) -> None:
        from dsenv.fetch.direct import fetch_source
        from dsenv.metadata import deepspeed_sdist

        sources = deepspeed_sdist.read_sources(*fetch_source(self.reader.store, url))
        if "version.txt" not in sources:
            raise InputError("bad-requirement", f"{url} does not hold DeepSpeed's sources: it has no version.txt.")
        row = read_deepspeed(*_nodes(Version(sources["version.txt"].strip()), deepspeed_sdist.read_row(sources)))
        self.table = replace(self.table, deepspeeds=(row,))
        self.warnings.append(f"The DeepSpeed at {url} is held to the rules of its version, {row}.")


def _may_be_unlisted(requirement: Requirement, above: Version) -> bool:
    """Releases from before the table's range are not supported, so they are not looked up."""
    bounds = [
        Version(spec.version.removesuffix(".*"))
        for spec in requirement.specifier
        if spec.operator in ("==", ">=", ">", "~=")
    ]
    return any(Version(bound.public) >= above for bound in bounds)
