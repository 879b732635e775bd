"""Replace an environment so that a working one is always in place."""

from __future__ import annotations

from dsenv.prefix.layout import Prefix

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def beside(prefix: Prefix, role: str) -> Prefix:
    return Prefix(prefix.root.with_name(f"{prefix.root.name}.dsenv-{role}"))


def swap(staged: Prefix, final: Prefix) -> None:
    """One atomic exchange where the filesystem can (NFS and Lustre cannot); else two renames that `recover` covers."""
    import ctypes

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
