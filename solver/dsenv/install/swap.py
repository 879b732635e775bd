"""Replace an environment so that a working one is always in place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from dsenv.install import build_settings
from dsenv.install.environment import Environment
from dsenv.util.file_locks import exclusive_lock
from dsenv.util.files import remove
from dsenv.util.progress import Progress

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def reserved(environment: Environment, progress: Progress) -> Iterator[None]:
    """Keep every other dsenv from changing the environment, and clear up what a crash has left beside it."""
    with exclusive_lock(environment.sibling("busy").prefix, str(environment.prefix), progress, remove=True):
        recover(environment)
        discard(environment.sibling("new"), progress)
        discard(environment.sibling("old"), progress)
        yield


def put_in_place(staged: Environment, final: Environment, progress: Progress) -> None:
    """Make an environment that was proven at `staged` the one at `final`."""
    build_settings.rewrite_paths(staged, final)
    for built in staged.extensions.iterdir():  # they name the staging folder, and are linked anew
        remove(built)
    if final.is_ours:
        swap(staged, final, progress)
    else:  # there is nothing, or an empty folder
        staged.prefix.rename(final.prefix)


def swap(staged: Environment, final: Environment, progress: Progress) -> None:
    """Put `staged` in the place of `final`, and remove what was there.

    That is one atomic exchange where the filesystem can. On NFS and Lustre it is two renames, which `recover` covers.
    """
    if _exchange(staged, final):
        discard(staged, progress)
        return
    old = final.sibling("old")
    final.prefix.rename(old.prefix)
    try:
        staged.prefix.rename(final.prefix)
    finally:
        recover(final)
    discard(old, progress)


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
