"""Messages and progress on stderr. Data goes to stdout, and nothing else does."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

import click

from dsenv.cli.estimate import Estimate
from dsenv.masking import redact
from dsenv.util.progress import FILES, Advance, Progress, ignore_progress

if TYPE_CHECKING:
    from dsenv.cli.bars import Bars

_COLOURS = {
    "error": "red",
    "failed": "red",
    "warning": "yellow",
    "skipped": "yellow",
    "passed": "green",
    "hint": "cyan",
}


def styled(word: str, text: str = "") -> str:
    """Return `text`, or else `word` itself, in the colour that goes with `word`."""
    if os.environ.get("NO_COLOR"):
        return text or word
    return click.style(text or word, fg=_COLOURS.get(word), bold=True)


def printable(text: str) -> str:
    """Mask credentials and control characters. Locks and logs come from other people."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", redact(text))


def say(kind: Literal["error", "warning", "note", "hint"], message: str, code: str = "") -> None:
    """Print a line such as `error[code]: message` on stderr."""
    title = f"{kind}[{code}]" if code else kind
    print_to_stderr(f"{styled(kind, title)}: {printable(message)}")


def print_to_stderr(line: str) -> None:
    # Not `err=True`: while bars are shown, rich stands in for sys.stderr and puts the line above them.
    with contextlib.suppress(OSError):  # work goes on if nobody reads its progress
        click.echo(line, file=sys.stderr)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def _file_counter(total: int) -> Advance:
    """Return an `Advance` that prints a line each time."""
    estimate = Estimate(total)
    return lambda amount: print_to_stderr(f"  {estimate.after(amount)}")


class Terminal(Progress):
    """Shows bars on a terminal, and one line for each step elsewhere."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._bars: Bars | None = None
        self._starting = threading.Lock()

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say("warning", message)

    @contextmanager
    def step(self, title: str, total: int | None = None, unit: str = "") -> Iterator[Advance]:
        if not sys.stderr.isatty():
            print_to_stderr(f"{title} ...")
            yield _file_counter(total) if total and unit == FILES else ignore_progress
            return
        from dsenv.cli.bars import Bars

        with self._starting:
            self._bars = self._bars or Bars()
        start = time.monotonic()
        with self._bars.bar(title, total, unit) as advance:
            yield advance
        print_to_stderr(f"{title} ({time.monotonic() - start:.1f} s)")
