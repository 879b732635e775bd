"""What reading a repository's code adds to a warm solve."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.measure import Row, Sample, in_turns, remove, timed, within
from bench.setting import DSENV, TARGET, Setting

_FUNCTION = """

def step_{number}(model, batch, scale=1.0):
    outputs = model(**batch)
    if outputs.loss is None:
        raise ValueError("no loss")
    losses = [torch.nn.functional.relu(part) * scale for part in outputs.parts]
    return {{"loss": numpy.mean(losses, axis=0), "count": len(losses)}}
"""


def _write_project(folder: Path, count: int) -> None:
    """Write modules of 200 lines each, all of which the entry script reaches."""
    remove(folder)
    (folder / "lib").mkdir(parents=True)
    (folder / "requirements.txt").write_text("numpy\n")
    (folder / "train.py").write_text("from lib import part_0\n")
    body = "".join(_FUNCTION.format(number=number) for number in range(25))
    for number in range(count):
        children = [f"from lib import part_{child}" for child in (2 * number + 1, 2 * number + 2) if child < count]
        lines = ["import numpy", "import torch", *children, f"NUMBER = {number}", body]
        (folder / f"lib/part_{number}.py").write_text("\n".join(lines))


def _solve(folder: Path, *arguments: str) -> Sample:
    remove(folder / "env.lock")
    return timed([DSENV, "solve", *TARGET, *arguments, "--default-sources-only", "-o", "env.lock"], cwd=folder)


def reading(setting: Setting) -> Iterator[Row]:
    for count, seconds in ((2_000, 2), (20_000, None)):
        folder = setting.work / f"reading-{count}"
        _write_project(folder, count)
        contenders = {"without": partial(_solve, folder, "-r", "requirements.txt"), "with": partial(_solve, folder)}
        first, warm = in_turns(1, contenders), in_turns(setting.runs, contenders)
        for title, found in (("for the first time", first), ("again", warm)):
            added = Sample(found["with"].seconds - warm["without"].seconds, 0)
            yield within(f"reading {count:,} Python files {title}", added, seconds)
