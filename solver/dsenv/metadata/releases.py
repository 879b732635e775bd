"""Find releases on a site's registries, and read their rows."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.fetch import conda
from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.http import Http
from dsenv.fetch.index import IndexFile, project_files
from dsenv.fetch.site import Site
from dsenv.machine.host import host_platform
from dsenv.metadata import deepspeed_sdist, nvcc, torch_wheel
from dsenv.model.request import PYPI

_NVCC = "cuda-nvcc-impl"
_PLATFORM, _GLIBC = host_platform() or "linux-64", Version("2.28")  # the compiler is run here


class Reader:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.http = Http(site)
        self.store = DownloadCache(site)

    def torch_releases(self, platform: str, index: str = PYPI) -> dict[Version, list[IndexFile]]:
        return torch_wheel.releases(project_files(self.http, self.site.index(index), "torch"), platform)

    def torch_row(self, wheels: list[IndexFile]) -> dict[str, Any]:
        return torch_wheel.read_row(self.http, wheels)

    def deepspeed_releases(self) -> dict[Version, IndexFile]:
        return deepspeed_sdist.releases(project_files(self.http, self.site.index(PYPI), "deepspeed"))

    def deepspeed_sources(self, sdist: IndexFile) -> deepspeed_sdist.Sources:
        sha256 = sdist.sha256 or self.store.fetch_unhashed(sdist.url, sdist.name)
        return deepspeed_sdist.read_sources(self.store.fetch(sdist.url, sdist.name, sha256))

    def deepspeed_row(self, sdist: IndexFile) -> dict[str, Any]:
        released = {"released": sdist.uploaded} if sdist.uploaded else {}
        return deepspeed_sdist.read_row(self.deepspeed_sources(sdist)) | released

    def nvcc_releases(self) -> list[Version]:
        """Those that can be installed: a new one's parts do not all appear at once."""
        channels = conda.Channels(self.site, _PLATFORM)
        versions = (Version(str(record.version)) for record in channels.records(conda.CONDA_FORGE, [_NVCC]))
        installable = []
        for version in sorted({Version(f"{version.major}.{version.minor}") for version in versions}):
            with contextlib.suppress(NoFitError):
                channels.solve([conda.CONDA_FORGE], [f"{_NVCC} {version}.*"], _GLIBC)
                installable.append(version)
        return installable

    def install_nvcc(self, version: Version, folder: Path) -> None:
        """That compiler alone, without g++."""
        install_from_conda_forge(self.store, _PLATFORM, [f"{_NVCC} {version}.*"], _GLIBC, folder)

    def nvcc_row(self, version: Version) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            self.install_nvcc(version, Path(folder))
            return nvcc.read_row(Path(folder))
