"""Find the address of a locked file at this site. A lock names only its channel or index."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from packaging.version import Version

from dsenv.errors import SurroundingsError
from dsenv.fetch import query_cache
from dsenv.fetch.addresses import address_to_fetch
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.urls import below, file_name, local_path
from dsenv.lock.model import CondaFile, DirectPackage, Lock, LockedFile, PypiFile
from dsenv.model.request import FIND_LINKS, PYPI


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


def locate(downloads: DownloadCache, file: LockedFile) -> Download:
    """Return where the file is. For a PyPI file, this asks its index."""
    from dsenv.fetch.index import project_files

    site = downloads.site
    if isinstance(file, DirectPackage):
        return Download(file, address_to_fetch(file.url, site))
    if isinstance(file, CondaFile):
        return Download(file, f"{site.channel(file.channel)}/{file.subdir}/{file.file}")
    if file.is_prebuilt or file.index == FIND_LINKS:
        return Download(file, _linked_url(downloads, file) or release_url(downloads, file))
    if site.integrity.no_index and (url := _linked_url(downloads, file)):
        return Download(file, url)
    index_url = site.index(file.index)
    listed = project_files(downloads.http, index_url, file.name, only=file.file)
    if not listed:
        raise SurroundingsError(
            "not-on-index",
            f"The index {file.index!r}, at {index_url}, does not list {file.file}.",
            "The mirror may be behind, or the file was removed; then solve again.",
        )
    return Download(file, listed[0].url, listed[0].size)


def _linked_url(downloads: DownloadCache, file: PypiFile) -> str:
    """Return the file's address under --find-links. That may also serve a prebuilt wheel, and need not."""
    from dsenv.fetch.index import linked_files

    for address in downloads.site.find_links:
        if (path := local_path(address)) and not path.exists():  # the file's hash is known, so any place will do
            continue
        for linked in linked_files(downloads.http, address):
            if linked.name == file.file:
                return linked.url
    if file.index != FIND_LINKS:
        return ""
    message = f"{file.file} was locked from --find-links, and no such folder or page here has it."
    raise SurroundingsError("not-on-index", message, "Name the place with --find-links.")


def release_url(downloads: DownloadCache, file: PypiFile) -> str:
    """Return a prebuilt wheel's address: the one in its sdist's setup.py, at the site's mirror if there is one."""
    from dsenv.fetch.index import project_files, sdists_by_version
    from dsenv.metadata.build_facts import read_build_facts

    def read_pattern() -> object:
        sdists = sdists_by_version(project_files(downloads.http, downloads.site.index(PYPI), file.name))
        if sdist := sdists.get(Version(file.release)):
            sha256 = sdist.sha256 or downloads.fetch_unhashed(sdist.url, sdist.name)
            return read_build_facts(downloads.fetch(sdist.url, sdist.name, sha256), sha256=sha256).wheel_url or None
        return None

    query = ("wheel address", downloads.site.index(PYPI), file.name, file.release)
    pattern = query_cache.cached(query, query_cache.FOREVER, read_pattern)
    if not pattern:
        message = f"PyPI has no sdist of {file.name} {file.release} that says where its prebuilt wheels are."
        raise SurroundingsError("not-on-index", message, "Name the wheel's folder with --find-links.")
    url = str(pattern).replace("{tag_name}", file.index.partition("/")[2]).replace("{wheel_name}", quote(file.file))
    mirror = downloads.site.releases_url
    return below(mirror, urlsplit(url).path.lstrip("/")) if mirror else url
