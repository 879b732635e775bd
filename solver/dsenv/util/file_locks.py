"""Keep two dsenv processes apart. A killed process leaves no lock behind that would keep the next one out."""

from __future__ import annotations

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsenv.util import process
from dsenv.util.progress import Progress

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_SECONDS = 90  # NFS may show a file's old time for a minute


@contextmanager
def exclusive_lock(path: Path, what: str, progress: Progress, *, remove: bool = False) -> Iterator[None]:
    """Hold the lock file `path` alone.

    `what` names the thing that it guards. With `remove`, the file goes afterwards.
    """
    from filelock import FileLock, Timeout

    descriptors: list[int] = []
    lock = FileLock(path, on_acquired=descriptors.append)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        with progress.step(f"Waiting for another dsenv that works on {what}"):
            lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        progress.warn(f"This filesystem has no file locks. Do not let two dsenv work on {what} at once.")
    try:
        with process.passing_on(descriptors):
            yield
    finally:
        if remove:
            path.unlink(missing_ok=True)
        lock.release()


@contextmanager
def exclusive_lock_on_all_nodes(path: Path, what: str, progress: Progress) -> Iterator[None]:
    """Do as `exclusive_lock` does, also where the kernel's locks are local to each node, as on sshfs.

    For that, a second file is held by its mere existence. It lapses when its holder dies, or no longer touches it.
    """
    from filelock import SoftFileLease, Timeout

    with exclusive_lock(path, what, progress, remove=True):
        lease = SoftFileLease(path.with_name(f"{path.name}-lease"), lease_duration=_LEASE_SECONDS)
        try:
            lease.acquire(timeout=0.2)
        except Timeout:
            with progress.step(f"Waiting for a dsenv on another node that works on {what}"):
                lease.acquire(poll_interval=0.5)
        try:
            yield
        finally:
            lease.release()


@contextmanager
def shared_lock(path: Path, what: str, progress: Progress) -> Iterator[None]:
    """Hold the lock file `path` together with other sharers, and keep `exclusive_lock` out.

    filelock's own shared lock lives in SQLite, and a child process cannot inherit it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as stream:
        with suppress(OSError):  # the filesystem has no locks, which the exclusive side reports
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                with progress.step(f"Waiting for another dsenv that works on {what}"):
                    fcntl.flock(stream, fcntl.LOCK_SH)
        with process.passing_on([stream.fileno()]):
            yield
