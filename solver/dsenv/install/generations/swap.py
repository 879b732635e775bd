"""Exchange and remove whole folders, so that a working environment is always in place."""

from __future__ import annotations

import os
import shutil

from dsenv.install.environment import Environment
from dsenv.util.progress import Progress

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def swap(staged: Environment, final: Environment) -> Environment:
    """Put `staged` in the place of `final`, and return where the one that was there is now.

    That is one atomic exchange where the filesystem can. On NFS and Lustre it is two renames, which `recover` covers.
    """
    if _exchange(staged, final):
        return staged
    old = final.sibling("old")
    final.prefix.rename(old.prefix)
    try:
        staged.prefix.rename(final.prefix)
    finally:
        recover(final)
    return old


def _exchange(first: Environment, second: Environment) -> bool:
    import ctypes

    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return bool(renameat2(_AT_FDCWD, bytes(first.prefix), _AT_FDCWD, bytes(second.prefix), _RENAME_EXCHANGE) == 0)


def recover(final: Environment) -> None:
    """Put the previous environment back if a crash fell between the two renames."""
    old = final.sibling("old")
    if not final.prefix.exists() and old.is_installed:
        old.prefix.rename(final.prefix)


def discard(leftover: Environment, progress: Progress) -> None:
    """Remove an environment. What cannot be removed, such as a file that a job has open on NFS, is moved aside."""
    try:
        leftover.remove()
    except OSError as error:
        waste = leftover.prefix.rename(leftover.prefix.with_suffix(f".dsenv-waste-{os.urandom(3).hex()}"))
        shutil.rmtree(waste, ignore_errors=True)
        if waste.exists():
            progress.warn(f"Part of an old environment could not be removed ({error.strerror}). It is in {waste}.")
