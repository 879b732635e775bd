"""Find the address of a locked file at this site. A lock names only its channel or index."""

from __future__ import annotations

from dataclasses import dataclass

from dsenv.errors import SurroundingsError
from dsenv.fetch.http import Http
from dsenv.fetch.urls import file_name
from dsenv.lock.model import CondaFile, DirectPackage, Lock, LockedFile


@dataclass(frozen=True)
class Download:
    file: LockedFile
    url: str
    size: int = 0  # 0 if unknown


def downloaded_files(lock: Lock) -> list[LockedFile]:
    """Return the lock's files that are downloaded: all but those from git and from local paths."""
    by_url = [package for package in lock.direct if package.url]
    return [*lock.conda, *lock.pypi_files, *by_url]


def download_name(file: LockedFile) -> str:
    return file_name(file.url) if isinstance(file, DirectPackage) else file.file


def locate(http: Http, file: LockedFile) -> Download:
    """Return where the file is. For a PyPI file, this asks its index."""
    from dsenv.fetch.index import project_files

    if isinstance(file, DirectPackage):
        return Download(file, file.url)
    if isinstance(file, CondaFile):
        return Download(file, f"{http.site.channel(file.channel)}/{file.subdir}/{file.file}")
    index_url = http.site.index(file.index)
    listed = project_files(http, index_url, file.name, only=file.file)
    if not listed:
        raise SurroundingsError(
            "not-on-index",
            f"The index {file.index!r}, at {index_url}, does not list {file.file}.",
            "The mirror may be behind, or the file was removed; then solve again.",
        )
    return Download(file, listed[0].url, listed[0].size)
