"""How long work tells its caller what it is doing, without printing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]  # counts so many more units of a step as done
FILES = "files"  # the unit of a step that compiles
SECONDS = "seconds"  # that of a step which counts nothing, and is expected to take its total


def ignore_progress(amount: int) -> None:
    """The `Advance` for work that nobody watches."""


class Progress:
    """Says nothing. Subclass it to show progress; steps may overlap, and any thread may start or advance one."""

    @contextmanager
    def step(self, title: str, total: int | None = None, unit: str = "") -> Iterator[Advance]:
        """Wrap one step of `total` units ("bytes", FILES, SECONDS, or "" for items), and yield its `advance`."""
        yield ignore_progress

    def warn(self, message: str) -> None:
        """Report something that the user should know but that does not stop the work."""


SILENT = Progress()
