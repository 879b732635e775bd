"""Progress bars for the steps that are under way."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console, RenderableType

from dsenv.cli.estimate import Estimate
from dsenv.util.progress import FILES, Advance


class _Optional(progress.ProgressColumn):
    """A column for only some steps: those that count bytes, or items."""

    def __init__(self, column: progress.ProgressColumn, *units: str) -> None:
        super().__init__()
        self.column = column
        self.units = units

    def render(self, task: progress.Task) -> RenderableType:
        return self.column.render(task) if task.fields["unit"] in self.units else ""


class _TimeLeft(progress.ProgressColumn):
    def render(self, task: progress.Task) -> RenderableType:
        estimate: Estimate = task.fields["estimate"]
        return estimate.rest() if estimate.unit else ""


class Bars:
    def __init__(self) -> None:
        self._changing = threading.Lock()
        self._shown = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            _Optional(progress.BarColumn(), "bytes", "items", FILES),
            _Optional(progress.MofNCompleteColumn(), "items", FILES),
            _Optional(progress.DownloadColumn(), "bytes"),
            _Optional(progress.TransferSpeedColumn(), "bytes"),
            progress.TimeElapsedColumn(),
            _TimeLeft(),
            console=Console(stderr=True),
            transient=True,
        )

    @contextmanager
    def bar(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        estimate = Estimate(total or 0, unit)
        with self._changing:
            self._shown.start()
            task = self._shown.add_task(title, total=total, unit=unit or ("items" if total else ""), estimate=estimate)

        def advance(amount: int) -> None:
            with self._changing:
                if task in self._shown.task_ids:  # a stopped worker may report late
                    estimate.advance(amount)
                    self._shown.update(task, advance=amount)

        try:
            yield advance
        finally:
            with self._changing:
                self._shown.remove_task(task)
                if not self._shown.task_ids:
                    self._shown.stop()
