"""Add rows for what the user brings and the table lacks: a newer release, a fork, a site's toolkit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.context import Context
from dsenv.errors import InputError
from dsenv.model.machine import Capability, Target
from dsenv.model.request import PYPI, PYTORCH, Request
from dsenv.model.requirements import without_local
from dsenv.table.model import Table
from dsenv.table.read_rows import read_deepspeed, read_torch
from dsenv.table.rows import Toolkit, cuda_of_variant
from dsenv.util.schema import Element

if TYPE_CHECKING:
    from dsenv.metadata.releases import ReleaseReader


def extend_table(context: Context, target: Target, request: Request) -> tuple[Table, list[str]]:
    """Return the table with a row for everything that `request` names, and a warning for each new row.

    The network is used only for a pin that no row matches.
    """
    extension = _Extension(context, target)
    for requirement in request.limits:
        if requirement.name == "torch":
            extension.add_torch(requirement)
        elif requirement.name == "deepspeed" and requirement.url:
            extension.use_deepspeed_fork(requirement.url)
        elif requirement.name == "deepspeed":
            extension.add_deepspeed(requirement)
    if request.cuda_home and target.gpus:
        extension.use_site_toolkit(Path(request.cuda_home))
    return extension.table, extension.warnings


class _Extension:
    def __init__(self, context: Context, target: Target) -> None:
        self.context = context
        self.target = target
        self.table = context.table
        self.warnings: list[str] = []

    @cached_property
    def reader(self) -> ReleaseReader:
        from dsenv.metadata.releases import ReleaseReader

        return ReleaseReader(self.context.downloads)

    def add_torch(self, requirement: Requirement) -> None:
        if requirement.url:
            hint = 'Name its version, such as "torch==2.4.1+cu118". A mirror is set with --torch-index-url.'
            raise InputError("bad-requirement", f"torch cannot come from an address ({requirement.url}).", hint)
        platform = self.target.platform
        rows = [row for row in self.table.torches if row.platform == platform]
        variant = _named_variant(requirement)
        if any(row.version in requirement.specifier for row in rows) or not _is_supported(variant):
            return
        # The PyTorch index is asked only about releases that are newer than the table.
        known = [row.release for row in rows]
        if not _asks_for_at_least(requirement, max(known) if variant else min(known)):
            return
        releases = self.reader.torch_releases(platform, f"{PYTORCH}/{variant}" if variant else PYPI)
        version = max(requirement.specifier.filter(releases), default=None)
        if version is None:
            return
        columns = self.reader.torch_row(releases[version])
        row = read_torch(self.table, platform, *_as_elements(without_local(version), columns))
        row = replace(row, index=PYTORCH if variant else PYPI)
        self.table = replace(self.table, torches=(*self.table.torches, row))
        self._warn_of_new_row(f"torch {row}", "its wheel")
        if row.cuda and self.target.gpus and all(toolkit.version < row.cuda for toolkit in self.table.toolkits):
            self._add_toolkit(row.cuda)

    def add_deepspeed(self, requirement: Requirement) -> None:
        known = [row.version for row in self.table.deepspeeds]
        if any(version in requirement.specifier for version in known):
            return
        if not _asks_for_at_least(requirement, min(known)):
            return
        releases = self.reader.sdists("deepspeed")
        version = max(requirement.specifier.filter(releases), default=None)
        if version is None:
            return
        row = read_deepspeed(*_as_elements(version, self.reader.deepspeed_row(releases[version])))
        self.table = replace(self.table, deepspeeds=(*self.table.deepspeeds, row))
        self._warn_of_new_row(f"DeepSpeed {row}", "its sdist")

    def use_deepspeed_fork(self, url: str) -> None:
        """Make the fork the table's only DeepSpeed."""
        from dsenv.fetch.direct import fetch_source
        from dsenv.metadata import deepspeed_sdist

        sources = deepspeed_sdist.read_sources(*fetch_source(self.context.downloads, url))
        if "version.txt" not in sources:
            raise InputError("bad-requirement", f"{url} does not hold DeepSpeed's sources: it has no version.txt.")
        version = Version(sources["version.txt"].strip())
        row = read_deepspeed(*_as_elements(version, deepspeed_sdist.read_row(sources)))
        self.table = replace(self.table, deepspeeds=(row,))
        self.warnings.append(f"The DeepSpeed at {url} is held to the rules of its version, {row}.")

    def use_site_toolkit(self, home: Path) -> None:
        """Make the site's toolkit the table's only one."""
        from dsenv.metadata import nvcc

        toolkit = self._toolkit_row(nvcc.nvcc_version(home), nvcc.read_row(home))
        others = (*self.table.retired_toolkits, *self.table.toolkits)
        self.table = replace(self.table, toolkits=(replace(toolkit, home=str(home)),), retired_toolkits=others)

    def _add_toolkit(self, cuda: Version) -> None:
        if cuda in self.reader.nvcc_releases():
            toolkit = replace(self._toolkit_row(cuda, self.reader.nvcc_row(cuda)), conda_forge=True)
            self.table = replace(self.table, toolkits=(*self.table.toolkits, toolkit))
            self._warn_of_new_row(f"nvcc {cuda}", "the compiler")
        if cuda.major not in self.table.floors:
            warning = f"The table does not know which driver CUDA {cuda.major} needs. Check that yours runs it."
            self.warnings.append(warning)

    def _toolkit_row(self, version: Version, columns: Mapping[str, str]) -> Toolkit:
        """The table's row of the same version fills in the columns that could not be read."""
        targets = tuple(map(Capability.parse, columns.get("targets", "").split()))
        gxx = Version(columns["gxx"]) if "gxx" in columns else None
        label = f"nvidia/label/cuda-{version}.0"
        for known in self.table.toolkits:
            if known.version == version:
                targets = targets or known.targets
                gxx = gxx or known.gxx
                label = known.label
        if not targets or not gxx:
            raise InputError("bad-cuda-home", f"Cannot tell which GPUs and which g++ nvcc {version} supports.")
        return Toolkit(version, label, targets, gxx, self.table.floor(version))

    def _warn_of_new_row(self, what: str, source: str) -> None:
        self.warnings.append(
            f"{what} is not in dsenv's table, so its row was read from {source}. "
            "Faults that only a build reveals are unknown for it."
        )


def _as_elements(version: Version, columns: Mapping[str, object]) -> tuple[Element, Element]:
    """Return a key and a row as if they stood in the table's file."""
    return Element(str(version), "a derived row", "bad-table"), Element(columns, "a derived row", "bad-table")


def _named_variant(requirement: Requirement) -> str:
    """Return the cu118 of torch==2.1.2+cu118, or ""."""
    for clause in requirement.specifier:
        if "+" in clause.version:
            return clause.version.partition("+")[2]
    return ""


def _is_supported(variant: str) -> bool:
    """ROCm and the like get no row, so the solver refuses them."""
    try:
        cuda_of_variant(variant or "cpu")
    except ValueError:
        return False
    return True


def _asks_for_at_least(requirement: Requirement, version: Version) -> bool:
    """Return whether the requirement has a lower bound of `version` or more. Older releases are not looked up."""
    for clause in requirement.specifier:
        is_lower_bound = clause.operator in ("==", ">=", ">", "~=")
        if is_lower_bound and without_local(Version(clause.version.removesuffix(".*"))) >= version:
            return True
    return False
