"""The proof of a project's packages, and `fix`, once the ops are built."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import dsenv
from bench.measure import Row, Sample, median, remove, timed, within
from bench.setting import DSENV, Setting
from dsenv.util.progress import Advance, ignore_progress

FRAMEWORKS = ("transformers", "accelerate", "peft", "trl", "datasets", "lightning")
# Flask 2.0 cannot import beside Werkzeug 3, and no rule of the table knows that.
BROKEN = ("transformers", "accelerate", "flask==2.0.3")
SOLVE = (DSENV, "solve", "--gpu", "a100", "--driver", "535", "-o", "env.lock")


class _ProofClock(dsenv.Progress):
    """Notes when the ops are done and the first import starts."""

    started = 0.0

    @contextmanager
    def step(self, title: str, total: int | None = None, unit: str = "") -> Iterator[Advance]:
        if title.startswith("Importing"):
            self.started = time.perf_counter()
        yield ignore_progress


def proof(setting: Setting) -> Iterator[Row]:
    folder = setting.work / "proof"
    timed([*SOLVE, *FRAMEWORKS], cwd=folder)
    samples = []
    for _ in range(setting.runs):
        remove(folder / "env")  # so that no run finds the bytecode of the one before
        clock = _ProofClock()
        report = dsenv.create(folder / "env.lock", folder / "env", ignore_gpu=True, progress=clock)
        assert report.passed, report.error
        samples.append(Sample(time.perf_counter() - clock.started, 0))
    remove(folder)
    yield within("imports and training runs in `create`, with every framework", median(samples), 60)


def fix(setting: Setting) -> Iterator[Row]:
    folder = setting.work / "fix"
    samples = []
    for _ in range(setting.runs):
        remove(folder)
        timed([*SOLVE, *BROKEN], cwd=folder)
        timed([DSENV, "create", "--ignore-gpu"], cwd=folder, status=1)
        samples.append(timed([DSENV, "fix", "--ignore-gpu"], cwd=folder))
    remove(folder)
    yield within("`fix` after a failed `create`", median(samples), 180)
