"""Ask PyPI's wheels which releases have a name. Without a network, nothing is learnt."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.context import Context
from dsenv.errors import DsenvError
from dsenv.model.project import Use
from dsenv.model.request import PYPI, Request

if TYPE_CHECKING:
    from dsenv.resolve.uv.indexes import Indexes
    from dsenv.resolve.uv.releases import Release


@dataclass(frozen=True)
class Wheels:
    context: Context

    def need_of(self, package: str, use: Use, installed: Version | None) -> Requirement | None:
        """Return the releases that serve the use. If the installed one is not known, it is taken to be the newest."""
        from dsenv.resolve.uv.names import ranges_with

        with suppress(DsenvError):
            releases = self._releases(package)
            lacking = [release for release in releases if release.version == installed] or releases[-1:]
            for release in lacking:
                if release.wheel and self._indexes.has_names(release.wheel, [use])[use] is False:
                    with self.context.progress.step(f"Looking for {use} in the releases of {package}"):
                        wanted = ranges_with(self._indexes, releases, release.version, [use]).get(use)
                    return Requirement(f"{package}{wanted}") if wanted else None
        return None

    def last_release(self, need: Requirement) -> Version | None:
        with suppress(DsenvError):
            return max(need.specifier.filter(release.version for release in self._releases(need.name)), default=None)
        return None

    def _releases(self, package: str) -> list[Release]:
        """A log may name a private package, so the index is asked only about those that the table knows."""
        from dsenv.resolve.uv.releases import Release, files_by_version

        table = self.context.table
        known = {owner.name for owners in table.packages.owners.values() for owner in owners}
        if package not in known or package in table.torch_family:
            return []
        releases = []
        for version, files in sorted(files_by_version(self._indexes.files(PYPI, package)).items()):
            wheels = [file for file in files if file.name.endswith(("-any.whl", "x86_64.whl"))]
            releases.append(Release(version, "", wheels[-1] if wheels else None))
        return releases

    @cached_property
    def _indexes(self) -> Indexes:
        from dsenv.fetch.downloads import DownloadCache
        from dsenv.fetch.http.client import Http
        from dsenv.resolve.uv.indexes import Indexes

        downloads = DownloadCache(self.context.site)
        downloads.http = Http(self.context.site, retries=0)
        return Indexes(downloads, Request(), ())
