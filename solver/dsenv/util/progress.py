"""How long work tells its caller what it is doing, without printing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Says nothing. Subclass it to show progress; steps may overlap, and any thread may start or advance one."""

    @contextmanager
    def step(self, title: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
        """Wrap one step of `total` units ("bytes", or "" for items), and yield its `advance` function."""
        yield lambda amount: None

    def warn(self, message: str) -> None:
        """Report something that the user should know but that does not stop the work."""


SILENT = Progress()
