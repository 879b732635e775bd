"""Messages and progress on stderr. Data goes to stdout, and nothing else does."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

import click

from dsenv.cli.estimate import Estimate
from dsenv.masking import redact
from dsenv.util.log import log
from dsenv.util.progress import SECONDS, Advance, Progress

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
_SLOW_SECONDS = 3
_SECONDS_BETWEEN_LINES = 30
_warnings: list[str] = []


def styled(word: str, text: str = "") -> str:
    """Return `text`, or else `word` itself, in the colour that goes with `word`."""
    if os.environ.get("NO_COLOR"):
        return text or word
    return click.style(text or word, fg=_COLOURS.get(word), bold=True)


def printable(text: str) -> str:
    """Mask credentials and control characters. Locks and logs come from other people."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", redact(text))


def is_verbose() -> bool:
    return bool(log.handlers)


def say(kind: Literal["error", "note", "hint"], message: str, code: str = "") -> None:
    """Print a line such as `error[code]: message` on stderr."""
    title = f"{kind}[{code}]" if code else kind
    print_to_stderr(f"{styled(kind, title)}: {printable(message)}")


def warn(message: str) -> None:
    """Keep a warning for the end of the command, where it is seen."""
    if message not in _warnings:
        _warnings.append(message)


def print_warnings() -> None:
    while _warnings:
        print_to_stderr(f"{styled('warning')}: {printable(_warnings.pop(0))}")


def print_lines(lines: Iterable[str], *, on_stderr: bool = False) -> None:
    for line in lines:
        click.echo(line, err=on_stderr)


def print_to_stderr(line: str) -> None:
    # Not `err=True`: while bars are shown, rich stands in for sys.stderr and puts the line above them.
    with contextlib.suppress(OSError):  # work goes on if nobody reads its progress
        click.echo(line, file=sys.stderr)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


class Terminal(Progress):
    """Shows bars on a terminal, which vanish when their steps end. A log gets lines for the slow steps."""

    def __init__(self) -> None:
        self._bars: Bars | None = None
        self._starting = threading.Lock()

    def warn(self, message: str) -> None:
        warn(message)

    @contextmanager
    def step(self, title: str, total: int | None = None, unit: str = "") -> Iterator[Advance]:
        title = printable(title)
        if is_verbose():
            print_to_stderr(f"{title} ...")
        if not sys.stderr.isatty():
            with _logged(title, Estimate(total or 0, unit)) as advance:
                yield advance
            return
        from dsenv.cli.bars import Bars

        with self._starting:
            self._bars = self._bars or Bars()
        with self._bars.bar(title, total, unit) as advance:
            yield advance


@contextmanager
def _logged(title: str, estimate: Estimate) -> Iterator[Advance]:
    """Name the step once it turns out slow, and then tell how far it is, ever more rarely."""
    ended = threading.Event()

    def report() -> None:
        if not ended.wait(_SLOW_SECONDS) and not is_verbose():
            print_to_stderr(f"{title} ... {estimate.rest() if estimate.unit == SECONDS else ''}".rstrip())
        while not ended.wait(max(_SECONDS_BETWEEN_LINES, estimate.seconds / 10)):
            print_to_stderr(f"{title} ... {', '.join(filter(None, (estimate.so_far(), estimate.rest())))}")

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield estimate.advance
    finally:
        ended.set()
        reporter.join()
