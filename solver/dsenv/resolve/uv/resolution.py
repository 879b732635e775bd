"""What uv's resolver picked."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.pylock import Package

from dsenv.fetch.index import IndexFile
from dsenv.fetch.urls import file_name


@dataclass(frozen=True)
class ResolvedPackage:
    name: str
    version: str  # "" if only a build would tell
    entry: Package  # uv's record
    index: str = ""
    file: IndexFile | None = None  # None for a package from git, a URL or a path
    requires: tuple[str, ...] | None = None  # what uv was told that it requires, for this resolution alone

    @property
    def has_wheel(self) -> bool:
        """Whether a wheel from an index was picked."""
        return self.file is not None and self.file.is_wheel

    @property
    def is_direct_wheel(self) -> bool:
        """Whether it is a wheel at an address of its own."""
        archive = self.entry.archive
        return archive is not None and file_name(archive.url or archive.path or "").endswith(".whl")


Resolution = dict[str, ResolvedPackage]
