"""Replace an environment so that a working one is always in place, and keep two writers apart."""

from __future__ import annotations

import ctypes
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from dsenv.prefix.layout import Prefix
from dsenv.progress import Progress

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def beside(prefix: Prefix, role: str) -> Prefix:
    return Prefix(prefix.root.with_name(f"{prefix.root.name}.dsenv-{role}"))


@contextmanager
def exclusively(prefix: Prefix, progress: Progress) -> Iterator[None]:
    """The kernel drops the lock if we are killed. The file is removed, as it lies in the user's project."""
    path = beside(prefix, "busy").root
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a") as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with progress.step(f"Waiting for another dsenv that works on {prefix.root}"):
                    fcntl.flock(stream, fcntl.LOCK_EX)
            except OSError:
                progress.warn(
                    "This filesystem has no file locks. Do not run two `dsenv create` on this prefix at once."
                )
            if not path.exists() or not os.path.samestat(path.stat(), os.fstat(stream.fileno())):
                continue  # the holder removed the file that we waited on
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def swap(staged: Prefix, final: Prefix) -> None:
    """One atomic exchange where the filesystem can (NFS and Lustre cannot); else two renames that `recover` covers."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(staged.root), _AT_FDCWD, bytes(final.root), _RENAME_EXCHANGE) == 0:
        staged.remove()
        return
    old = beside(final, "old")
    final.root.rename(old.root)
    try:
        staged.root.rename(final.root)
    finally:
        recover(final)
    old.remove()


def recover(final: Prefix) -> None:
    """Put the previous environment back if a crash fell between the two renames."""
    old = beside(final, "old")
    if not final.root.exists() and old.is_installed:
        old.root.rename(final.root)
