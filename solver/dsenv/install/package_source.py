"""Bring a lock's files into the store."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dsenv.errors import InputError, NoFitError, SurroundingsError
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.urls import file_name
from dsenv.lock.model import CondaFile, DirectPackage, Lock, PypiFile
from dsenv.util.files import file_digest
from dsenv.util.progress import Advance, Progress
from dsenv.util.threads import Workers, in_parallel

_CONNECTIONS = 8
LockedFile = CondaFile | PypiFile | DirectPackage


@dataclass(frozen=True)
class Remote:
    file: LockedFile
    url: str
    size: int = 0  # 0 if unknown


def stored_name(file: LockedFile) -> str:
    return file_name(file.url) if isinstance(file, DirectPackage) else file.file


def remote_files(lock: Lock) -> list[LockedFile]:
    return [*lock.conda, *lock.pypi_files, *(entry for entry in lock.direct if entry.url)]


@dataclass
class Supply:
    """Where a lock's files come from: this site's channels and indexes, git, and the project's folder."""

    store: DownloadCache
    base: Path  # where the lock's relative paths start
    commits_are_checked = True  # so what is built from one may be kept under its id

    def locate(self, file: LockedFile) -> Remote:
        from dsenv.fetch.index import project_files

        site = self.store.http.site
        if isinstance(file, DirectPackage):
            return Remote(file, file.url)
        if isinstance(file, CondaFile):
            return Remote(file, f"{site.channel(file.channel)}/{file.subdir}/{file.file}")
        if listed := project_files(self.store.http, site.index(file.index), file.name, only=file.file):
            return Remote(file, listed[0].url, listed[0].size)
        raise SurroundingsError(
            "not-on-index",
            f"The index {file.index!r}, at {site.index(file.index)}, does not list {file.file}.",
            "The mirror may be behind, or the file was removed; then solve again.",
        )

    def size(self, remote: Remote) -> int:
        return remote.size or self.store.http.size(remote.url)

    def fetch(self, remote: Remote, advance: Advance) -> Path:
        return self.store.fetch(remote.url, stored_name(remote.file), remote.file.sha256, advance)

    def path(self, file: LockedFile) -> Path:
        """Where a package lies once it is fetched."""
        if not isinstance(file, DirectPackage) or file.url:
            return self.store.path(stored_name(file), file.sha256)
        if file.git:
            from dsenv.fetch.git import checkout

            return checkout(file.git, file.commit, offline=self.store.site.offline)
        path = (self.base / file.path).resolve()
        if not path.exists():
            raise InputError("file-not-found", f"The lock takes {file.name} from {path}, which does not exist.")
        if path.is_file() and file_digest(path) != file.sha256:
            raise NoFitError("hash-mismatch", f"{path} has changed since it was locked.", "Solve again.")
        return path


def missing_files(
    supply: Supply, files: Sequence[LockedFile], progress: Progress, checked_later: Container[LockedFile] = ()
) -> list[Remote]:
    """Check what the store has against its hashes, and locate the rest."""
    with progress.step("Finding the locked files", len(files)) as advance:

        def missing(file: LockedFile) -> Remote | None:
            here = supply.store.has(stored_name(file), file.sha256, trust_ctime=file in checked_later)
            remote = None if here else supply.locate(file)
            sized = remote and Remote(file, remote.url, supply.size(remote))
            advance(1)
            return sized

        return [remote for remote in in_parallel(missing, files, _CONNECTIONS) if remote]


@contextmanager
def downloading(
    supply: Supply, remotes: Sequence[Remote], progress: Progress, then: Callable[[Path], object] = lambda path: None
) -> Iterator[Callable[[Iterable[LockedFile]], None]]:
    """Download in the background, in this order, and yield a function that waits for some of the files.

    `then` is told of each file that has arrived. Leaving the block waits for them all.
    """
    with ExitStack() as stack:
        title, total = f"Fetching {len(remotes)} files", sum(remote.size for remote in remotes)
        advance = stack.enter_context(progress.step(title, total or None, "bytes")) if remotes else None
        workers = stack.enter_context(Workers(_CONNECTIONS))
        jobs = {
            one.file: workers.submit(lambda one: then(supply.fetch(one, advance)), one) for one in remotes if advance
        }
        yield lambda files: workers.wait(jobs[file] for file in files if file in jobs)
        workers.wait()
