"""Pin the conda packages: Python, the compilers and a lean toolkit."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import Version
from rattler import RepoDataRecord

from dsenv.errors import NoFitError
from dsenv.fetch.conda import CONDA_FORGE, Channels, parse_spec
from dsenv.fetch.downloads import DownloadCache
from dsenv.lock.model import CondaFile
from dsenv.stack.model import SITE_TOOLKIT, Stack
from dsenv.stack.problem import Problem

# Not conda-forge's `cuda-nvcc`: its activation scripts export an arch list that torch rejects.
_FORGE_TOOLKIT = ("cuda-nvcc-impl", "cuda-cudart-dev")
# Labels differ in how they split and name their packages, so each of these is taken where the label has it.
_LABEL_TOOLKIT = ("cuda-cudart", "cuda-cudart-dev", "cuda-cccl", "cuda-thrust")
# Where a label has the newer package, the older one is only a wrapper, or no longer holds the header.
_SUCCESSORS = {"cuda-nvcc": "cuda-nvcc-impl", "cuda-nvprof": "cuda-profiler-api"}


@dataclass(frozen=True)
class CondaPins:
    files: tuple[CondaFile, ...]
    min_glibc: Version
    python_packages: dict[str, str]  # what conda puts into site-packages, by PyPI name


def python_spec(python: Version) -> str:
    """Not PyPy, and not the free-threaded build."""
    build = "cpython" if python < Version("3.13") else f"cp{python.major}{python.minor}"
    return f"python {python}.* *_{build}"


class CondaPinner:
    def __init__(self, store: DownloadCache, platform: str, earlier: Sequence[CondaFile] = ()) -> None:
        self.store = store
        self.channels = Channels(store.http.site, platform)
        self.earlier = earlier

    def pin(self, problem: Problem, stack: Stack, wheels: Collection[str]) -> CondaPins:
        """`wheels` are the names of the PyPI packages: a CUDA library among them is not taken a second time."""
        target = problem.target
        # Ops are linked against the sysroot's glibc, which also hides the host's headers from nvcc.
        sysroot = Version("2.28" if target.glibc >= Version("2.28") else "2.17")
        specs = [
            python_spec(Version(stack.python)),
            # Up to 3.8, Python.h includes crypt.h, which the sysroot lacks.
            *(["libxcrypt"] if Version(stack.python) < Version("3.9") else []),
            f"gxx {stack.gxx}.*",
            f"sysroot_{target.platform} {sysroot}.*",
            *self._toolkit(problem, stack, wheels),
            *(package for op in problem.ops for package in op.conda),
            *problem.request.conda,
        ]
        # The label comes first, so that every CUDA package is the label's, and the rest falls through.
        label = (
            [stack.cuda_channel] if stack.cuda_channel and stack.cuda_channel not in (CONDA_FORGE, SITE_TOOLKIT) else []
        )
        named = [spec.partition("::")[0] for spec in problem.request.conda if "::" in spec]
        names = list(dict.fromkeys([*label, CONDA_FORGE, *problem.request.channels, *named]))
        records = self.channels.solve(
            names,
            specs,
            target.glibc,
            cuda=Version(stack.cuda) if stack.cuda else None,
            keep=self._kept(names),
            constraints=[re.sub(r"(?=[<>=!])", " ", cap, count=1) for cap in stack.constraints],
        )
        floors = [
            found[1]
            for record in records
            for need in record.depends
            if (found := re.match(r"__glibc >=([\d.]+)", need))
        ]
        return CondaPins(
            tuple(sorted(self._file(record, names) for record in records)),
            max([sysroot, *map(Version, floors)]),
            {
                canonicalize_name(record.name.normalized): str(record.version)
                for record in records
                if _is_python_package(record)
            },
        )

    def _toolkit(self, problem: Problem, stack: Stack, wheels: Collection[str]) -> list[str]:
        if stack.cuda_channel in (None, SITE_TOOLKIT):
            return []
        assert stack.cuda_channel
        brought = {re.sub(r"-cu\d+$", "", name) for name in wheels}
        missing = [library.conda for library in problem.table.libraries if library.wheel not in brought]
        for_ops = [package for op in problem.ops for package in op.toolkit]
        if stack.cuda_channel == CONDA_FORGE:
            nvcc, *runtime = _FORGE_TOOLKIT
            libraries = (f"{library}-dev" for library in missing)
            return [f"cuda-version {stack.cuda}.*", f"{nvcc} {stack.cuda}.*", *runtime, *libraries, *for_ops]
        split = (name for library in missing for name in (library, f"{library}-dev"))
        wanted = [*_LABEL_TOOLKIT, *_SUCCESSORS, *_SUCCESSORS.values(), *split, *for_ops]
        wanted = list(dict.fromkeys(wanted))
        present = {record.name.normalized for record in self.channels.records(stack.cuda_channel, wanted)}
        present -= {old for old, new in _SUCCESSORS.items() if new in present}
        for needed in ({"cuda-nvcc", "cuda-nvcc-impl"}, *({library, f"{library}-dev"} for library in missing)):
            if not needed & present:
                message = f"The channel {stack.cuda_channel} has no {min(needed)} for {problem.target.platform}."
                raise NoFitError("conda-conflict", message, "If you use a mirror, check that it carries this label.")
        return [
            f"{name} {stack.cuda}.*" if name.startswith("cuda-nvcc") else name for name in wanted if name in present
        ]

    def _kept(self, channels: Sequence[str]) -> list[RepoDataRecord]:
        kept: list[RepoDataRecord] = []
        for channel in channels:
            files = {file.file: file.name for file in self.earlier if file.channel == channel}
            records = self.channels.records(channel, files.values()) if files else []
            kept += {record.file_name: record for record in records if record.file_name in files}.values()
        return kept

    def _file(self, record: RepoDataRecord, channels: Sequence[str]) -> CondaFile:
        channel = self.channels.name_of(record, channels)
        subdir = record.url.rsplit("/", 2)[1]
        url = f"{self.channels.site.channel(channel)}/{subdir}/{record.file_name}"
        sha256 = record.sha256.hex() if record.sha256 else self.store.fetch_unhashed(url, record.file_name)
        return CondaFile(channel, subdir, record.file_name, sha256)


def _is_python_package(record: RepoDataRecord) -> bool:
    needs_python = any(
        parse_spec(need).name.normalized == "python" for need in record.depends if need.startswith("python")
    )
    return needs_python and record.name.normalized != "python_abi"
