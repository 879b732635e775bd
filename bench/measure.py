"""Time commands, and put the figures into a table."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dsenv.util import files

Command = Sequence[object]  # words and paths


@dataclass(frozen=True)
class Sample:
    seconds: float
    megabytes: float  # the peak of the largest process
    output: str = ""

    @property
    def duration(self) -> str:
        if self.seconds < 3:
            return f"{self.seconds:.2f} s"
        return f"{self.seconds:.1f} s" if self.seconds < 30 else f"{self.seconds:.0f} s"

    def __str__(self) -> str:
        return f"{self.duration}, {self.megabytes:.0f} MB"


def timed(*commands: Command, cwd: Path, env: Mapping[str, object] | None = None, status: int = 0) -> Sample:
    """Run the commands in turn. A failure ends the benchmark: it must never pass for a quick result."""
    cwd.mkdir(parents=True, exist_ok=True)
    # Python's default, which some images turn off, is to keep bytecode.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    variables |= {name: str(value) for name, value in (env or {}).items()}
    peak = 0
    os.sync()  # so that no run pays for the writes of the one before
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        for command in commands:
            child = subprocess.Popen(
                [*map(str, command)], cwd=cwd, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            _, ending, usage = os.wait4(child.pid, 0)
            child.returncode, peak = os.waitstatus_to_exitcode(ending), max(peak, usage.ru_maxrss)
            if child.returncode != status:
                log.seek(0)
                sys.exit(f"{' '.join(map(str, command))} exited with {child.returncode}:\n{log.read()[-4000:]}")
        seconds = time.perf_counter() - start
        log.seek(0)
        return Sample(seconds, peak / 1024, log.read())


def median(samples: Sequence[Sample]) -> Sample:
    return Sample(
        statistics.median(sample.seconds for sample in samples),
        max(sample.megabytes for sample in samples),
        "".join(sample.output for sample in samples),
    )


def in_turns(runs: int, contenders: Mapping[str, Callable[[], Sample]]) -> dict[str, Sample]:
    """Return each contender's median. The contenders alternate, so that a slow minute hits them all."""
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            samples[name].append(contender())
            sys.stderr.write(f"{name}: {samples[name][-1]}\n")
    return {name: median(found) for name, found in samples.items()}


def remove(*paths: Path) -> None:
    for path in paths:
        files.remove(path)


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    other: str
    ratio: str
    target: str
    met: bool

    @property
    def verdict(self) -> str:
        if not self.target:
            return ""
        return "met" if self.met else "**missed**"


def against(work: str, ours: Sample, name: str, other: Sample, most: float | None) -> Row:
    ratio = ours.seconds / other.seconds
    return Row(
        work, str(ours), f"{name}: {other}", f"{ratio:.2f}", f"{most:g}" if most else "", ratio <= (most or ratio)
    )


def within(work: str, ours: Sample, seconds: float | None) -> Row:
    """Return a row for a limit in seconds. It has no memory, as a child's figure starts at this process's own."""
    return Row(
        work,
        ours.duration,
        "",
        "",
        f"{seconds:g} s" if seconds else "",
        ours.seconds <= (seconds or ours.seconds),
    )


def table(rows: Iterable[Row]) -> str:
    lines = ["| work | dsenv | beside | ratio | aim | |", "|---|---|---|---|---|---|"]
    lines += [f"| {row.work} | {row.ours} | {row.other} | {row.ratio} | {row.target} | {row.verdict} |" for row in rows]
    return "\n".join(lines)
