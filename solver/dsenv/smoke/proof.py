"""Run the smoke build for a lock's environment, and report it. Diagnosing a failure is left to the caller."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

from dsenv.errors import mentions_full_disk, surroundings_error
from dsenv.lock.model import Lock
from dsenv.model.machine import Capability
from dsenv.smoke.build import SmokeBuild
from dsenv.smoke.probe import GPU_STEP, Task
from dsenv.smoke.report import Report
from dsenv.smoke.runner import LocalRunner, Runner, scratch_folder
from dsenv.util.files import cache_dir
from dsenv.util.first_error import first_error
from dsenv.util.progress import Progress


def smoke_build(
    prefix: Path,
    lock: Lock,
    progress: Progress,
    *,
    fresh: bool,
    keep: bool,
    use_gpu: bool = True,
    other_gpus: Sequence[Capability] = (),
) -> Report:
    """Run the smoke build on this machine.

    With `fresh`, everything is compiled in an empty folder. With `keep`, the object files are kept for later builds.
    `other_gpus` replaces the lock's targets, and the real GPU is then left out.
    """
    targets = list(other_gpus) or [gpu.capability for gpu in lock.target.gpus]
    with scratch_folder() as scratch:
        build = SmokeBuild(prefix / "bin/python", _task(lock, fresh=fresh, keep=keep), LocalRunner(scratch), progress)
        build.run(targets, use_gpu=use_gpu and not other_gpus, set_arch_list=bool(other_gpus))
    return _report(prefix, lock, build, targets)


def smoke_build_on_node(
    prefix: Path, lock: Lock, progress: Progress, node: Runner, gpus: Sequence[Capability], *, keep: bool
) -> Report:
    """Compile everything afresh on a cluster's node, for its own `gpus`, or for the lock's if it has none."""
    targets = list(gpus) or [gpu.capability for gpu in lock.target.gpus]
    build = SmokeBuild(prefix / "bin/python", _task(lock, fresh=True, keep=keep), node, progress)
    build.run(targets, use_gpu=True)
    return _report(prefix, lock, build, targets)


def save_log(text: str, name: str) -> Path:
    """Write a log into the cache, and return its path."""
    path = cache_dir() / "logs" / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def _task(lock: Lock, *, fresh: bool, keep: bool) -> Task:
    return Task(ops=dict(lock.stack.ops), reuse=not fresh, keep=keep, extensions="extensions" if fresh else "")


def _report(prefix: Path, lock: Lock, build: SmokeBuild, targets: Sequence[Capability]) -> Report:
    for line in build.failed_output.splitlines():
        if mentions_full_disk(line):  # no fault of the environment
            raise surroundings_error("disk-full", f"The smoke build ran out of space: {line.strip()[-300:]}")
    skipped_gpu_last = sorted(build.steps.values(), key=lambda step: step.name == GPU_STEP and step.status == "skipped")
    return Report(
        prefix=prefix,
        stack=lock.stack,
        steps=tuple(skipped_gpu_last),
        level=build.level(),
        not_proven=build.not_proven(targets),
        error=first_error(build.failed_output),
        log=save_log(build.output, "smoke"),
        failed_output=build.failed_output,
    )
