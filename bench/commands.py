"""The commands that need no network."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from functools import partial

from bench.measure import Row, in_turns, timed, within
from bench.setting import DSENV, ROOT, TARGET, Setting

_WORDS = "the of on and error time value model found in to is for with that a as not by it this from be"


def quick(setting: Setting) -> Iterator[Row]:
    paste = max(ROOT.glob("tests/cases/founding*/input.txt"), key=lambda path: path.stat().st_size)
    commands = {
        "plan": ([DSENV, "plan", *TARGET], 0),
        "check": ([DSENV, "check", ROOT / "envs/h100-580.lock"], 0),
        "detect": ([DSENV, "detect"], 0),
        "doctor FILE": ([DSENV, "doctor", paste], 1),
    }
    env = {"DSENV_CACHE_DIR": setting.work / "quick"}
    runs = {
        name: partial(timed, command, cwd=setting.work, env=env, status=status)
        for name, (command, status) in commands.items()
    }
    in_turns(1, runs)
    for name, sample in in_turns(5 * setting.runs, runs).items():
        yield within(f"`{name}`", sample, 0.3)


def logs(setting: Setting) -> Iterator[Row]:
    """A training run's lines differ only in their numbers. In the other log, each is different prose."""
    dice = random.Random(0)
    kinds: dict[str, Callable[[int], str]] = {
        "training": lambda step: (
            f"[2026-01-01 10:00:{step % 60:02}] [INFO] [timer.py:260] deepspeed step={step} loss={dice.random():.4f}"
        ),
        "prose": lambda step: " ".join(dice.choices(_WORDS.split(), k=24)),
    }
    path = setting.work / "large.log"
    for name, line in kinds.items():
        with path.open("w") as log:
            size = step = 0
            while size < 100_000_000:
                size, step = size + log.write(line(step) + "\n"), step + 1
            log.write("x.h:1: fatal error: Python.h: No such file or directory\n")
        found = in_turns(setting.runs, {name: partial(timed, [DSENV, "doctor", path], cwd=setting.work, status=1)})
        yield within(f"`doctor`, 100 MB of {name} log", found[name], None)
    path.unlink()
