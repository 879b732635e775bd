"""Time `dsenv doctor` on two logs of 100 MB: a training run, and one in which every line is different prose."""

from __future__ import annotations

import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable

dice = random.Random(0)
WORDS = "the of on and error time value model found in to is for with that a as not by it this from be".split()  # noqa: SIM905
LOGS: dict[str, Callable[[int], str]] = {
    "training": lambda step: (
        f"[2026-01-01 10:00:{step % 60:02}] [INFO] [timer.py:260:stop] deepspeed step={step} loss={dice.random():.4f}"
    ),
    "prose": lambda step: " ".join(dice.choices(WORDS, k=24)),
}

for name, line in LOGS.items():
    with tempfile.NamedTemporaryFile("w") as log:
        size = step = 0
        while size < 100_000_000:
            size, step = size + log.write(line(step) + "\n"), step + 1
        log.write("x.h:1: fatal error: Python.h: No such file or directory\n")
        log.flush()
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        said = subprocess.run(
            [sys.executable, "-m", "dsenv", "doctor", log.name], capture_output=True, text=True
        ).stdout
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    sys.stdout.write(f"{name}: {seconds:.1f} s of CPU, {after.ru_maxrss >> 10} MB, {said.partition(':')[0]}\n")
