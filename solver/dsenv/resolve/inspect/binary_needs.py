"""Learn what a resolved wheel is tied to: from its name, from the table, and from its libraries."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.fetch.direct import fetch_source
from dsenv.fetch.index import IndexFile
from dsenv.fetch.urls import name_and_version
from dsenv.model.binary import BinaryNeeds, needs_in_name
from dsenv.resolve.uv.direct import address_of
from dsenv.resolve.uv.indexes import Indexes
from dsenv.resolve.uv.resolution import ResolvedPackage
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.table.model import Table


def needs_without_reading(table: Table, file_name: str) -> BinaryNeeds:
    name, version = name_and_version(file_name)
    needs = needs_in_name(file_name)
    if torch := table.binaries.torch_of(canonicalize_name(name), Version(version)):
        return replace(needs, torch=needs.torch or str(torch), links_torch=True)
    return needs


def needs_of_wheel(indexes: Indexes, table: Table, file: IndexFile) -> BinaryNeeds:
    """The libraries are read only where something hints at CUDA or torch, and the name does not say all."""
    stated = needs_without_reading(table, file.name)
    facts = indexes.read_wheel(file)
    if not facts.libraries or (stated.cuda and "+" not in file.name):
        return stated
    requires = [need for need in facts.requires if "extra" not in need]
    # A wheel for any platform cannot depend on its libraries: debugpy's has some for each system.
    is_unaudited = "manylinux" not in file.name and not file.name.endswith("-any.whl")
    if is_unaudited or table.binaries.hints.search(" ".join((file.name, *facts.libraries, *requires)).lower()):
        return _joined(stated, indexes.read_binary_needs(file))
    return stated


def needs_of_direct_wheel(resolver: PypiResolver, table: Table, package: ResolvedPackage) -> tuple[str, BinaryNeeds]:
    """Return the wheel's file name, and its needs."""
    path, _ = fetch_source(resolver.downloads, address_of(package, resolver.request))
    return path.name, needs_of_file(table, path)


def needs_of_file(table: Table, path: Path) -> BinaryNeeds:
    from dsenv.metadata.wheel_binaries import read_binary_needs  # pyelftools is slow to import

    with ZipFile(path) as wheel:
        return _joined(needs_without_reading(table, path.name), read_binary_needs(wheel))


def _joined(stated: BinaryNeeds, read: BinaryNeeds) -> BinaryNeeds:
    """The libraries outrank the name, as some wheels are misnamed."""
    return replace(
        read,
        cuda=read.cuda or stated.cuda,
        links_torch=read.links_torch or stated.links_torch,
        torch=stated.torch,
        abi=read.abi or stated.abi,
    )
