"""Keep two dsenv apart. These are the kernel's file locks, so a killed process leaves none behind."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dsenv.util import process
from dsenv.util.progress import Progress


@contextmanager
def holding(path: Path, what: str, progress: Progress, *, shared: bool = False, remove: bool = False) -> Iterator[None]:
    """Wait for the lock on `path`, which stands for `what`. With `remove`, the file goes with the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+") as stream:
            _acquire(stream, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, what, progress)
            if not path.exists() or not os.path.samestat(path.stat(), os.fstat(stream.fileno())):
                continue  # the holder removed the file that we waited on
            process.HELD.add(stream.fileno())
            try:
                yield
            finally:
                process.HELD.remove(stream.fileno())
                if remove:
                    path.unlink(missing_ok=True)
            return


def _acquire(stream: IO[str], mode: int, what: str, progress: Progress) -> None:
    try:
        fcntl.flock(stream, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        with progress.step(f"Waiting for another dsenv that works on {what}"):
            fcntl.flock(stream, mode)
    except OSError:
        if mode == fcntl.LOCK_EX:
            progress.warn(f"This filesystem has no file locks. Do not let two dsenv work on {what} at once.")
