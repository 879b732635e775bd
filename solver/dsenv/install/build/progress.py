"""Show a build's progress by file, from the object files that it keeps."""

from __future__ import annotations

import json
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from dsenv.runtime.source_build import RUNNING
from dsenv.util.progress import FILES, Progress
from dsenv.util.text import counted
from dsenv.util.threads import Workers

T = TypeVar("T")
_SECONDS_BETWEEN_LOOKS = 0.5


def watch_compiling(build: Callable[[], T], objects: Path, package: str, progress: Progress) -> T:
    """Run `build`, with a step for each run of ninja that it makes. `objects` is where it keeps its object files."""
    note = objects / RUNNING
    note.unlink(missing_ok=True)
    with Workers(1) as workers:
        future = workers.submit(build)
        shown = ""
        while not future.done() or _read(note) != shown:
            if _read(note) == shown:
                wait([future], _SECONDS_BETWEEN_LOOKS)
            else:
                shown = _read(note)
                _follow(future, note, shown, package, progress)
        return future.result()


def _follow(future: Future[T], note: Path, text: str, package: str, progress: Progress) -> None:
    """Count the files of one run of ninja, until it or the whole build has ended."""
    run = json.loads(text)
    waiting = set(run["waiting"])
    if not waiting:
        return
    earlier = f" ({run['earlier']} were compiled earlier)" if run["earlier"] else ""
    with progress.step(
        f"Compiling {counted(len(waiting), 'file')} of {package}{earlier}", len(waiting), FILES
    ) as advance:
        has_ended = False
        while waiting and not has_ended:
            wait([future], _SECONDS_BETWEEN_LOOKS)
            has_ended = future.done() or _read(note) != text
            if finished := {name for name in waiting if note.with_name(name).exists()}:
                waiting -= finished
                advance(len(finished))


def _read(note: Path) -> str:
    return note.read_text() if note.exists() else ""
