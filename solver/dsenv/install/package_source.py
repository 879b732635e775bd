"""Bring a lock's files into the download cache."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dsenv.errors import InputError, NoFitError
from dsenv.fetch.addresses import address_to_fetch
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.git import checkout
from dsenv.lock.locate import Download, download_name, locate
from dsenv.lock.model import DirectPackage, LockedFile
from dsenv.util.files import file_digest
from dsenv.util.log import log
from dsenv.util.progress import Advance, Progress
from dsenv.util.text import counted
from dsenv.util.threads import Workers, in_parallel

_CONNECTIONS = 8


@dataclass
class PackageSource:
    """Where a lock's files come from: this site's channels and indexes, git, and the project's folder."""

    downloads: DownloadCache
    base: Path  # where the lock's relative paths start
    checks_commits = True  # a git tree really is its commit, so what is built from it may be cached under that id

    @property
    def built(self) -> Path | None:
        """A folder of wheels and ops that were compiled elsewhere, and came with the files."""
        return None

    def locate(self, file: LockedFile) -> Download:
        """Return where the file can be fetched, with its size if the server tells."""
        download = locate(self.downloads, file)
        return replace(download, size=download.size or self.downloads.http.size(download.url))

    def fetch(self, download: Download, advance: Advance) -> Path:
        return self.downloads.fetch(download.url, download_name(download.file), download.file.sha256, advance)

    def path(self, file: LockedFile) -> Path:
        """Return where a package lies once it is fetched. A git tree is checked out, and a local file is checked."""
        if not isinstance(file, DirectPackage) or file.url:
            return self.downloads.path(download_name(file), file.sha256)
        if file.git:
            site = self.downloads.site
            return checkout(address_to_fetch(file.git, site), file.commit, offline=site.offline)
        path = (self.base / file.path).resolve()
        if not path.exists():
            raise InputError("file-not-found", f"The lock takes {file.name} from {path}, which does not exist.")
        if path.is_file() and file_digest(path) != file.sha256:
            raise NoFitError("hash-mismatch", f"{path} has changed since it was locked.", "Solve again.")
        return path


def missing_files(
    source: PackageSource, files: Sequence[LockedFile], progress: Progress, checked_later: Container[LockedFile] = ()
) -> list[Download]:
    """Check the cached files against their hashes, and locate the others.

    The contents of the files in `checked_later` are hashed after they are installed, so their ctime is enough here.
    """

    def download_of(file: LockedFile) -> Download | None:
        is_cached = source.downloads.has(download_name(file), file.sha256, trust_ctime=file in checked_later)
        download = None if is_cached else source.locate(file)
        advance(1)
        return download

    with progress.step("Finding the locked files", len(files)) as advance:
        missing = [download for download in in_parallel(download_of, files, _CONNECTIONS) if download]
    log.debug("decided: %d of %d files are cached, and the others are fetched", len(files) - len(missing), len(files))
    return missing


@contextmanager
def downloading(
    source: PackageSource,
    downloads: Sequence[Download],
    progress: Progress,
    on_arrival: Callable[[Path], None] = lambda path: None,
) -> Iterator[Callable[[Iterable[LockedFile]], None]]:
    """Download in the background, in this order, and yield a function that waits for some of the files.

    Leaving the block waits for them all.
    """
    if not downloads:
        yield lambda files: None
        return
    total = sum(download.size for download in downloads)
    with progress.step(f"Fetching {counted(len(downloads), 'file')}", total or None, "bytes") as advance:

        def fetch(download: Download) -> None:
            on_arrival(source.fetch(download, advance))

        with Workers(_CONNECTIONS) as workers:
            futures = {download.file: workers.submit(fetch, download) for download in downloads}
            yield lambda files: workers.wait(futures[file] for file in files if file in futures)
            workers.wait()
