"""Pin the conda packages: Python, the compilers, a lean toolkit, and the user's own."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name
from packaging.version import Version
from rattler import RepoDataRecord

from dsenv.errors import NoFitError
from dsenv.fetch.conda.channels import CONDA_CONFLICT, CONDA_FORGE, Channels, dependencies
from dsenv.fetch.downloads import DownloadCache
from dsenv.inputs.conda_specs import parse_conda_spec
from dsenv.lock.model import CondaFile, Links
from dsenv.model.requirements import patch_limits
from dsenv.stack import toolchain
from dsenv.stack.model import SITE_TOOLKIT, Stack
from dsenv.stack.problem import Problem
from dsenv.table.rows import Op


@dataclass(frozen=True)
class CondaPins:
    files: tuple[CondaFile, ...]
    min_glibc: Version
    python_packages: dict[str, str]  # the versions of what conda puts into site-packages, by PyPI name


class CondaResolver:
    def __init__(self, downloads: DownloadCache, platform: str, prefer: Sequence[CondaFile] = ()) -> None:
        """The files in `prefer` are kept where they fit."""
        self.downloads = downloads
        self.channels = Channels(downloads.site, platform)
        self.prefer = prefer

    def resolve(
        self,
        problem: Problem,
        stack: Stack,
        pypi_names: Collection[str],
        native: Sequence[str] = (),
        base: Sequence[str] = (),
    ) -> CondaPins:
        """Return the files for the stack and the `native` specs. A CUDA library among `pypi_names` is not taken.

        `base` replaces the specs for Python and g++.
        """
        target = problem.target
        specs = list(base) or toolchain.base_specs(target, stack)
        specs += self._toolkit_specs(problem, stack, pypi_names)
        specs += [package for op in problem.ops for package in op.conda]
        specs += [*problem.request.conda, *native]
        channels = _channel_order(problem, stack)
        records = self.channels.solve(
            channels,
            specs,
            target.glibc,
            cuda=Version(stack.cuda) if stack.cuda else None,
            keep=self._preferred_records(channels),
            constraints=_constraints(problem, stack),
        )
        asked = {
            spec.name: f"{spec.name} {spec.version}".strip() for spec in map(parse_conda_spec, problem.request.conda)
        }
        python_packages = [record for record in records if _is_python_package(record)]
        for record in python_packages:  # conda's build also meets a requirement on PyPI's package
            if any(wanted.name == canonicalize_name(record.name.normalized) for wanted in problem.request.wanted):
                asked.setdefault(record.name.normalized, record.name.normalized)
        files = [
            replace(self._locked_file(record, channels), links=links_of(record, asked.get(record.name.normalized, "")))
            for record in records
        ]
        return CondaPins(
            files=tuple(sorted(files)),
            min_glibc=max([toolchain.sysroot_for(target), *glibc_floors(records)]),
            python_packages={
                canonicalize_name(package.name.normalized): str(package.version) for package in python_packages
            },
        )

    def _toolkit_specs(self, problem: Problem, stack: Stack, pypi_names: Collection[str]) -> list[str]:
        if not stack.cuda_channel or stack.cuda_channel == SITE_TOOLKIT:
            return []
        libraries = toolchain.libraries_beyond(problem.table, pypi_names)
        if stack.cuda_channel == CONDA_FORGE:
            return toolchain.conda_forge_toolkit(stack, problem.ops, libraries)
        names = self._label_packages(stack.cuda_channel, libraries, problem.ops, problem.target.platform)
        return [f"{name} {stack.cuda}.*" if name.startswith("cuda-nvcc") else name for name in names]

    def _label_packages(self, label: str, libraries: list[str], ops: Sequence[Op], platform: str) -> list[str]:
        """Return the packages to take from one of nvidia's labels, under the names that this label has for them."""
        candidates = toolchain.label_candidates(ops, libraries)
        present = {record.name.normalized for record in self.channels.records(label, candidates)}
        if missing := toolchain.missing_in_label(present, ops, libraries):
            message = f"The channel {label} has no {' and no '.join(missing)} for {platform}."
            hint = "A mirror must carry the whole label. Or choose another toolkit, with --cuda or --cuda-home."
            raise NoFitError(CONDA_CONFLICT, message, hint)
        present -= {old for old, new in toolchain.SUCCESSORS.items() if new in present}
        return [name for name in candidates if name in present]

    def _preferred_records(self, channels: Sequence[str]) -> list[RepoDataRecord]:
        preferred: list[RepoDataRecord] = []
        for channel in channels:
            names_by_file = {file.file: file.name for file in self.prefer if file.channel == channel}
            if names_by_file:
                by_file = {
                    record.file_name: record for record in self.channels.records(channel, names_by_file.values())
                }
                preferred += [record for file, record in by_file.items() if file in names_by_file]
                preferred += self._on_this_platform(channel, by_file.values())
        return preferred

    def _on_this_platform(self, channel: str, records: Collection[RepoDataRecord]) -> list[RepoDataRecord]:
        """Return the newest build of each release that is preferred in another platform's file."""
        subdirs = set(map(str, self.channels.subdirs))
        files = [file for file in self.prefer if file.channel == channel and file.subdir not in subdirs]
        releases = {(file.name, file.version): file for file in files}
        newest = {}
        if releases:
            for record in sorted(records, key=lambda record: record.build_number):
                file = releases.get((record.name.normalized, str(record.version)))
                if file and (file.name != "python" or str(record.build).endswith(file.build.rpartition("_")[2])):
                    newest[file.name] = record
        return list(newest.values())

    def _locked_file(self, record: RepoDataRecord, channels: Sequence[str]) -> CondaFile:
        channel = self.channels.name_of(record, channels)
        subdir = record.url.rsplit("/", 2)[1]
        if record.sha256:
            return CondaFile(channel, subdir, record.file_name, record.sha256.hex())
        url = f"{self.downloads.site.channel(channel)}/{subdir}/{record.file_name}"
        return CondaFile(channel, subdir, record.file_name, self.downloads.fetch_unhashed(url, record.file_name))


def _constraints(problem: Problem, stack: Stack) -> list[str]:
    """Return the stack's caps, and the request's limits on Python's patch release, as conda spells them."""
    caps = [re.sub(r"(?=[<>=!])", " ", cap, count=1) for cap in stack.constraints]
    limits = patch_limits(Version(stack.python), problem.request.python)
    return caps + [f"python {re.sub(r'^===', '==', str(clause)).removesuffix('.*')}" for clause in limits]


def links_of(record: RepoDataRecord, asked: str) -> Links:
    """Virtual packages, such as __glibc, are left out: they are facts of the machine."""
    needs = [f"{name} {versions}".strip() for name, versions in dependencies(record) if not name.startswith("__")]
    return Links(asked=(asked,) if asked else (), needs=tuple(sorted(set(needs))))


def _channel_order(problem: Problem, stack: Stack) -> list[str]:
    """A label comes first, so that every CUDA package is the label's and the rest falls through."""
    channels = [CONDA_FORGE, *problem.request.channels]
    if stack.cuda_channel and stack.cuda_channel != SITE_TOOLKIT:
        channels.insert(0, stack.cuda_channel)
    channels += [spec.partition("::")[0] for spec in problem.request.conda if "::" in spec]
    return list(dict.fromkeys(channels))


def glibc_floors(records: Sequence[RepoDataRecord]) -> list[Version]:
    floors = []
    for record in records:
        for name, versions in dependencies(record):
            if name == "__glibc" and (floor := re.match(r">=([\d.]+)", versions)):
                floors.append(Version(floor[1]))
    return floors


def _is_python_package(record: RepoDataRecord) -> bool:
    needs_python = any(name == "python" for name, _ in dependencies(record))
    return needs_python and record.name.normalized != "python_abi"
