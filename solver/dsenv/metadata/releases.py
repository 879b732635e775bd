"""Find the releases of torch, DeepSpeed and nvcc on a site's registries, and read their rows for the table."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.fetch.conda import CONDA_FORGE, Channels
from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.index import IndexFile, project_files
from dsenv.machine.host import host_platform
from dsenv.metadata import deepspeed_sdist, nvcc, torch_wheel
from dsenv.model.request import PYPI

_NVCC = "cuda-nvcc-impl"
# nvcc is run on this machine, whatever the target is.
_PLATFORM = host_platform() or "linux-64"
_GLIBC = Version("2.28")


class ReleaseReader:
    def __init__(self, downloads: DownloadCache) -> None:
        self.downloads = downloads
        self.site = downloads.site

    def torch_releases(self, platform: str, index: str = PYPI) -> dict[Version, list[IndexFile]]:
        return torch_wheel.releases(project_files(self.downloads.http, self.site.index(index), "torch"), platform)

    def torch_row(self, wheels: list[IndexFile]) -> dict[str, str]:
        return torch_wheel.read_row(self.downloads.http, wheels)

    def deepspeed_releases(self) -> dict[Version, IndexFile]:
        return deepspeed_sdist.releases(project_files(self.downloads.http, self.site.index(PYPI), "deepspeed"))

    def deepspeed_row(self, sdist: IndexFile) -> dict[str, object]:
        sha256 = sdist.sha256 or self.downloads.fetch_unhashed(sdist.url, sdist.name)
        sources = deepspeed_sdist.read_sources(self.downloads.fetch(sdist.url, sdist.name, sha256))
        row = deepspeed_sdist.read_row(sources)
        if sdist.uploaded:
            row["released"] = sdist.uploaded
        return row

    def nvcc_releases(self) -> list[Version]:
        """Return the versions that can be installed. The packages of a new one do not all appear at once."""
        channels = Channels(self.site, _PLATFORM)
        versions = [Version(str(record.version)) for record in channels.records(CONDA_FORGE, [_NVCC])]
        installable = []
        for series in sorted({Version(f"{version.major}.{version.minor}") for version in versions}):
            with contextlib.suppress(NoFitError):
                channels.solve([CONDA_FORGE], [f"{_NVCC} {series}.*"], _GLIBC)
                installable.append(series)
        return installable

    def install_nvcc(self, version: Version, folder: Path) -> None:
        """Install that compiler alone, without g++."""
        install_from_conda_forge(self.downloads, _PLATFORM, [f"{_NVCC} {version}.*"], _GLIBC, folder)

    def nvcc_row(self, version: Version) -> dict[str, str]:
        with tempfile.TemporaryDirectory() as folder:
            self.install_nvcc(version, Path(folder))
            return nvcc.read_row(Path(folder))
