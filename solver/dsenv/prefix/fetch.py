"""Bring a lock's files into the store."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import TypeVar

from dsenv.errors import SurroundingsError
from dsenv.lock.model import CondaFile, Direct, Lock, PypiFile
from dsenv.progress import Progress
from dsenv.sources.index import project_files
from dsenv.sources.site import file_name
from dsenv.sources.store import Store

_WORKERS = 8
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Remote:
    name: str
    sha256: str
    url: str
    size: int = 0  # 0 if unknown


LockedFile = CondaFile | PypiFile | Direct


def stored_name(file: LockedFile) -> str:
    return file_name(file.url) if isinstance(file, Direct) else file.file


def remote_files(lock: Lock) -> list[LockedFile]:
    return [*lock.conda, *lock.pypi_files, *(entry for entry in lock.direct if entry.url)]


def locate(store: Store, file: LockedFile) -> Remote:
    """Where this site serves a locked file."""
    site = store.http.site
    if isinstance(file, Direct):
        return Remote(stored_name(file), file.sha256, file.url)
    if isinstance(file, CondaFile):
        return Remote(file.file, file.sha256, f"{site.channel(file.channel)}/{file.subdir}/{file.file}")
    for listed in project_files(store.http, site.index(file.index), file.name):
        if listed.name == file.file:
            return Remote(file.file, file.sha256, listed.url, listed.size)
    raise SurroundingsError(
        "not-on-index",
        f"The index {file.index!r}, at {site.index(file.index)}, does not list {file.file}.",
        "The mirror may be behind, or the file was removed; then solve again.",
    )


def in_parallel(work: Callable[[T], R], items: Iterable[T], stop: Event | None = None) -> list[R]:
    """On the first failure, or Ctrl-C, what has not started is dropped and `stop` is set for the rest."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        futures = [pool.submit(work, item) for item in items]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            if stop:
                stop.set()
            pool.shutdown(cancel_futures=True)


def missing_files(store: Store, lock: Lock, progress: Progress) -> list[Remote]:
    """Check what the store has against its hashes, and locate the rest."""
    files = remote_files(lock)
    with progress.step("Finding the locked files", len(files)) as advance:

        def missing(file: LockedFile) -> Remote | None:
            remote = None if store.has(stored_name(file), file.sha256) else locate(store, file)
            advance(1)
            return remote

        return [remote for remote in in_parallel(missing, files) if remote]


def download(store: Store, remotes: list[Remote], progress: Progress) -> None:
    if not remotes:
        return
    stop = Event()
    with progress.step(
        f"Downloading {len(remotes)} files", sum(remote.size for remote in remotes) or None, "bytes"
    ) as advance:

        def fetch(remote: Remote) -> Path:
            def moved(amount: int) -> None:
                if stop.is_set():
                    raise InterruptedError
                advance(amount)

            return store.fetch(remote.url, remote.name, remote.sha256, moved)

        in_parallel(fetch, sorted(remotes, key=lambda remote: -remote.size), stop)
