"""Find the releases of torch, DeepSpeed, nvcc and the extensions on a site's registries, and read their rows."""

from __future__ import annotations

import contextlib
import re
import tempfile
from pathlib import Path

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.fetch.conda.channels import CONDA_FORGE, Channels
from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.index import IndexFile, project_files, sdists_by_version
from dsenv.machine.host import host_platform
from dsenv.metadata import deepspeed_sdist, extension_sdist, nvcc, torch_wheel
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

    def sdists(self, package: str) -> dict[Version, IndexFile]:
        return sdists_by_version(project_files(self.downloads.http, self.site.index(PYPI), package))

    def series_days(self, package: str) -> dict[Version, str]:
        """Return the day on which each series of a package, such as 4.46, had its first final release."""
        days: dict[Version, str] = {}
        for file in project_files(self.downloads.http, self.site.index(PYPI), package):
            if (found := re.search(r"-(\d+\.\d+)(\.\d+)*(-|\.tar\.gz)", file.name)) and file.uploaded:
                series = Version(found[1])
                days[series] = min(days.get(series, file.uploaded), file.uploaded)
        return dict(sorted(days.items()))

    def deepspeed_row(self, sdist: IndexFile) -> dict[str, object]:
        return _with_day(deepspeed_sdist.read_row(deepspeed_sdist.read_sources(self._fetch(sdist))), sdist)

    def extension_row(self, sdist: IndexFile) -> dict[str, object]:
        return _with_day(extension_sdist.read_row(self._fetch(sdist)), sdist)

    def _fetch(self, file: IndexFile) -> Path:
        sha256 = file.sha256 or self.downloads.fetch_unhashed(file.url, file.name)
        return self.downloads.fetch(file.url, file.name, sha256)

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


def _with_day(row: dict[str, object], file: IndexFile) -> dict[str, object]:
    return row | {"released": file.uploaded} if file.uploaded else row
