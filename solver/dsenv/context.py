"""What nearly every stage needs: the table, the site, and a way to report progress."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dsenv.fetch.site import Site
from dsenv.table.model import Table
from dsenv.util.progress import SILENT, Progress

if TYPE_CHECKING:
    from dsenv.fetch.downloads import DownloadCache


@dataclass(frozen=True)
class Context:
    """The machine's settings are read only when `site` is first used, so offline commands never depend on them."""

    table: Table
    progress: Progress = SILENT
    site_flags: Site | None = None  # outranks the machine's settings
    project_site: Site | None = None  # addresses from the project's files, which those settings outrank
    drafts: Mapping[Path, str] = field(default_factory=dict)  # texts that stand in for input files, by resolved path

    def with_project_site(self, site: Site) -> Context:
        return replace(self, project_site=site)

    def with_progress(self, progress: Progress) -> Context:
        """Return a context that shares this one's settings and connections, as far as it has them yet."""
        return self._sharing_with(replace(self, progress=progress))

    def with_table(self, table: Table) -> Context:
        return self._sharing_with(replace(self, table=table))

    def with_site(self, site: Site) -> Context:
        """Return a context for exactly this site, whatever the settings say."""
        other = replace(self)
        vars(other)["site"] = site
        return other

    def _sharing_with(self, other: Context) -> Context:
        vars(other).update({name: vars(self)[name] for name in ("site", "downloads") if name in vars(self)})
        return other

    @cached_property
    def site(self) -> Site:
        from dsenv.fetch.settings.load import load_site

        return load_site(self.site_flags, self.project_site)

    @cached_property
    def downloads(self) -> DownloadCache:
        from dsenv.fetch.downloads import DownloadCache

        return DownloadCache(self.site)
