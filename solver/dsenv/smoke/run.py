"""Run the probe in an environment: on its GPU if it has one, and once for each target GPU."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsenv.errors import mentions_full_disk, surroundings_error
from dsenv.lock.model import Lock
from dsenv.model.machine import Capability
from dsenv.smoke import probe
from dsenv.smoke.report import FAILED, PASSED, SKIPPED, Report, Step
from dsenv.smoke.runner import Place, here
from dsenv.table.model import Table
from dsenv.util.files import cache_dir
from dsenv.util.first_error import first_error
from dsenv.util.progress import Progress

_SECONDS_FOR_EACH_OP = 1800
_STEP_LINE = re.compile(rf"\n{probe.MARK}(\{{.*\}})\n")
_NUMBERS = "cpu_adam steps"
_JOB: dict[str, Any] = {
    "pretend": "", "arch_list": "", "extensions": "",
    "find_gpu": False, "need_gpu": False, "zero": False, "without_cuda": False, "hide_triton": False,
}  # fmt: skip


class Smoke:
    """One smoke build. It stops at the first step that fails.

    With `reuse`, it links object files that an earlier one compiled from the same. With `keep`, it keeps its own.
    """

    def __init__(
        self,
        python: Path,
        ops: Mapping[str, str],
        place: Place,
        progress: Progress,
        *,
        reuse: bool = False,
        keep: bool = False,
    ) -> None:
        self.python, self.ops, self.place, self.progress = python, ops, place, progress
        self.options = {"reuse": reuse, "keep": keep}
        self.steps: dict[str, Step] = {}
        self.output = ""
        self.failed_output = ""

    def status(self, name: str) -> str:
        return self.steps[name].status if name in self.steps else ""

    def probe(self, title: str, **changes: Any) -> None:
        if self.failed_output:
            return
        job = _JOB | {"ops": dict(self.ops)} | self.options | changes
        command = [str(self.python), "-u", "-", json.dumps(job)]
        with self.progress.step(f"{self.place.name}: {title}" if self.place.name else title):
            # On stdin, so that a node needs no dsenv.
            result = self.place.run(command, Path(probe.__file__).read_text(), _SECONDS_FOR_EACH_OP * len(self.ops))
        reported = _STEP_LINE.findall(result.stdout)
        result = replace(result, stdout=_STEP_LINE.sub("", result.stdout))
        output = result.stdout + result.stderr
        self.output += f"######## {title}\n{output}\n"
        if not result.ok and "0 active drivers" in output and not job["find_gpu"] and not job["hide_triton"]:
            # triton 3.2 cannot even be imported without a GPU. That says nothing about a node that has one.
            self.probe(f"{title}, without triton", **changes, hide_triton=True)
            return
        steps = {step.name: step for step in (Step(**json.loads(line)) for line in reported)}
        if not result.ok and all(step.status != FAILED for step in steps.values()):
            name = next((step.name for step in steps.values() if step.status == "started"), "start")
            steps[name] = Step(name, FAILED, result.why_it_failed())
            output += f"\n{result.why_it_failed()}\n"
        for name, step in steps.items():
            if step.status == FAILED or self.status(name) != PASSED:
                self.steps[name] = step
        self.failed_output = "" if result.ok else output

    def run(self, targets: Sequence[Capability], *, extensions: str, use_gpu: bool, arch_list: bool = False) -> None:
        """Ops are built in `extensions`, under the scratch folder; with "", in the environment's own cache."""
        if not targets:
            self.probe("Building ops for the CPU", extensions=extensions)
            return
        if use_gpu and self.place.may_have_gpu:
            self.probe(
                "Building and running ops on this machine's GPU",
                extensions=extensions,
                find_gpu=True,
                need_gpu=self.place.must_have_gpu,
                zero=True,
            )
        else:
            self.steps["gpu"] = Step(
                "gpu", SKIPPED, "this machine has no GPU" if use_gpu else "this machine's GPU was left out"
            )
        on_gpu = self.status("gpu") == PASSED
        for target in targets:
            if not (on_gpu and self.steps["gpu"].detail.endswith(f"({target})")):
                # Builds for other nodes must not displace this node's own.
                folder = extensions or ("other-nodes" if on_gpu else "")
                title = f"Building ops for compute capability {target}"
                self.probe(title, pretend=str(target), extensions=folder, arch_list=str(target) if arch_list else "")
        if self.status(_NUMBERS) == SKIPPED and not self.failed_output:
            self._check_cpu_flavour()

    def _check_cpu_flavour(self) -> None:
        """Before 0.14.3, cpu_adam's CUDA build cannot start without a GPU. Its CPU build does the same arithmetic."""
        other = Smoke(self.python, {"cpu_adam": self.ops["cpu_adam"]}, self.place, self.progress, **self.options)
        other.probe(
            "Building cpu_adam without CUDA, to check its steps",
            without_cuda=True,
            extensions="cpu",
        )
        self.output += other.output
        if step := other.steps.get(_NUMBERS):  # before 0.8.1 there is no such build
            self.steps[_NUMBERS] = replace(step, detail=f"{step.detail} (built without CUDA)")
            self.failed_output = other.failed_output

    def level(self, targets: Sequence[Capability]) -> tuple[str, tuple[str, ...]]:
        """The level that was proven, and what was not."""
        if self.failed_output:
            return "none", ("anything: the smoke build failed",)
        if not targets:
            return "cpu", ("GPU ops: the lock has no GPU target",)
        gaps = [f"cpu_adam's arithmetic: {self.steps[_NUMBERS].detail}"] if self.status(_NUMBERS) != PASSED else []
        gpu = self.steps["gpu"]
        if gpu.status != PASSED:
            return "build", (*gaps, f"running on a GPU (fused_adam, a ZeRO offload step): {gpu.detail}")
        others = [str(target) for target in targets if not gpu.detail.endswith(f"({target})")]
        return "gpu", (*gaps, *(f"running on compute capability {other}: only compiled for it" for other in others))


def keep_log(text: str, name: str) -> Path:
    log = cache_dir() / "logs" / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text(text, encoding="utf-8")
    return log


def smoke_build(
    prefix: Path,
    lock: Lock,
    table: Table,
    progress: Progress,
    *,
    fresh: bool,
    keep: bool = False,
    use_gpu: bool = True,
    gpus: Sequence[Capability] = (),
    node: Place | None = None,
) -> Report:
    """With `fresh`, compile everything, in an empty cache. `gpus` replaces the lock's targets."""
    targets = list(gpus) or [gpu.capability for gpu in lock.target.gpus]
    what_if = bool(gpus) and not node  # the lock's ops need not be compiled for these
    with nullcontext(node) if node else here() as place:
        smoke = Smoke(prefix / "bin/python", lock.stack.ops, place, progress, reuse=not fresh, keep=keep)
        smoke.run(targets, extensions="extensions" if fresh else "", use_gpu=use_gpu and not what_if, arch_list=what_if)
    if mentions_full_disk(smoke.failed_output):
        line = next(filter(mentions_full_disk, smoke.failed_output.splitlines()))
        raise surroundings_error("disk-full", f"The smoke build ran out of space: {line.strip()[-300:]}")
    level, not_proven = smoke.level(targets)
    report = Report(
        prefix=prefix,
        stack=lock.stack,
        steps=tuple(sorted(smoke.steps.values(), key=lambda step: step.name == "gpu" and step.status == SKIPPED)),
        level=level,
        not_proven=not_proven,
        log=keep_log(smoke.output, "smoke"),
    )
    if not smoke.failed_output:
        return report
    from dsenv.doctor.diagnosis import diagnose_output

    return replace(report, error=first_error(smoke.failed_output), findings=diagnose_output(table, smoke.failed_output))
