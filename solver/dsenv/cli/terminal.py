"""Messages and progress on stderr. Data goes to stdout, and nothing else does."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from dsenv.errors import redact
from dsenv.util.progress import Progress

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
    """`text`, or `word` itself, in the colour that goes with `word`."""
    return (text or word) if os.environ.get("NO_COLOR") else click.style(text or word, fg=_COLOURS.get(word), bold=True)


def printable(text: str) -> str:
    """Locks and logs come from other people, and must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", redact(text))


def say(kind: str, message: str) -> None:
    _to_stderr(f"{styled(kind.partition('[')[0], kind)}: {printable(message)}")


def _to_stderr(line: str) -> None:
    """While bars are shown, rich stands in for sys.stderr and puts the line above them. `err=True` would pass it by."""
    click.echo(line, file=sys.stderr)


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


class Terminal(Progress):
    """Bars on a terminal; one line for each step in a log."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._bars: Bars | None = None
        self._starting = threading.Lock()

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say("warning", message)

    @contextmanager
    def step(self, title: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
        if not sys.stderr.isatty():
            _to_stderr(f"{title} ...")
            yield lambda amount: None
            return
        from dsenv.cli.bars import Bars

        with self._starting:
            self._bars = self._bars or Bars()
        start = time.monotonic()
        with self._bars.bar(title, total, unit) as advance:
            yield advance
        _to_stderr(f"{title} ({time.monotonic() - start:.1f} s)")
