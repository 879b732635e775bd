"""Replace an environment of format 1, whose packages lie in the prefix itself, so that one always works meanwhile."""

from __future__ import annotations

import os

from dsenv.errors import InputError
from dsenv.install.environment import Environment
from dsenv.install.generations import jobs

OF_FORMAT_1 = "00000"  # the generation that it becomes
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def check_replaceable(environment: Environment) -> None:
    """Refuse to replace an environment of format 1 where that cannot be done safely."""
    jobs.refuse_while_used(environment)
    if os.path.ismount(environment.prefix):
        message = f"{environment.prefix} is a mount point, so a successor cannot take its place. Nothing was changed."
        raise InputError("bad-prefix", message, f"Use a folder inside it, such as -p {environment.prefix}/env.")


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
