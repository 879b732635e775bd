"""Replace an environment so that a working one is always in place."""

from __future__ import annotations

import os
import shutil

from dsenv.install.environment import Prefix
from dsenv.util.progress import Progress

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def beside(prefix: Prefix, role: str) -> Prefix:
    return Prefix(prefix.root.with_name(f"{prefix.root.name}.dsenv-{role}"))


def discard(leftover: Prefix, progress: Progress) -> None:
    """Another user's files, or on NFS those that a job has open, must not block this `create` or the next."""
    try:
        leftover.remove()
    except OSError as error:
        waste = leftover.root.rename(leftover.root.with_suffix(f".dsenv-waste-{os.urandom(3).hex()}"))
        shutil.rmtree(waste, ignore_errors=True)
        if waste.exists():
            progress.warn(f"Part of an old environment could not be removed ({error.strerror}). It is in {waste}.")


def swap(staged: Prefix, final: Prefix, progress: Progress) -> None:
    """One atomic exchange where the filesystem can (NFS and Lustre cannot); else two renames that `recover` covers."""
    import ctypes

    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(staged.root), _AT_FDCWD, bytes(final.root), _RENAME_EXCHANGE) == 0:
        discard(staged, progress)
        return
    old = beside(final, "old")
    final.root.rename(old.root)
    try:
        staged.root.rename(final.root)
    finally:
        recover(final)
    discard(old, progress)


def recover(final: Prefix) -> None:
    """Put the previous environment back if a crash fell between the two renames."""
    old = beside(final, "old")
    if not final.root.exists() and old.is_installed:
        old.root.rename(final.root)
