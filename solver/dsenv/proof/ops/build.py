"""The build of the ops: the probe's runs on the real GPU if there is one, and once for each target GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dsenv.model.machine import Capability
from dsenv.proof.checks.probe import CPU_ADAM_STEP, CPU_STEP, FOR_CPU, GPU_STEP, ZERO_STEP, Task
from dsenv.proof.ops.probe_run import ProbeRun, run_probe
from dsenv.proof.report import Level, Status, Step
from dsenv.proof.runner import Runner
from dsenv.util.log import log
from dsenv.util.progress import SECONDS, Progress
from dsenv.util.threads import Workers, cores

_CORES_FOR_AN_OP = 1.5  # most have two files, and one is the slower


class OpsBuild:
    """Collects the steps of the probe's runs. It stops at the first step that fails."""

    def __init__(
        self, python: Path, base: Task, runner: Runner, progress: Progress, minutes: Mapping[str, float] = {}
    ) -> None:
        """`base` holds what all runs share: the ops, where they are built, and whether objects are reused and kept.

        `minutes` says how long the ops take on one core, where that is not one minute.
        """
        self.minutes = minutes
        self.python = python
        self.base = base
        self.runner = runner
        self.progress = progress
        self.targets: Sequence[Capability] = ()
        self.steps: dict[str, Step] = {}
        self.output = ""  # of all runs
        self.failed_output = ""  # of the run that failed
        self.gpus: list[dict[str, Any]] = []  # this machine's that have room
        self.hid_triton = False
        self.trains_on_cpu = False
        self.cpu_ops: list[str] = []  # that a job on this machine's CPU can load
        self.asked_for_cpu: list[str] = []
        self.is_carried_over = False

    @property
    def real_gpu(self) -> Capability | None:
        return Capability.parse(self.gpus[0]["capability"]) if self.gpus else None

    def to_data(self) -> dict[str, Any]:
        """Return the results of a build that passed, as JSON can hold them."""
        return {
            "steps": [asdict(step) for step in self.steps.values()],
            "gpus": self.gpus,
            "hid_triton": self.hid_triton,
            "trains_on_cpu": self.trains_on_cpu,
            "cpu_ops": self.cpu_ops,
            "asked_for_cpu": self.asked_for_cpu,
        }

    def carry_over(self, targets: Sequence[Capability], data: dict[str, Any]) -> None:
        """Take what `to_data` returned as this build's results, and run nothing."""
        self.targets = targets
        self.steps = {step["name"]: Step(**step) for step in data["steps"]}
        self.gpus = data["gpus"]
        self.hid_triton, self.trains_on_cpu = data["hid_triton"], data["trains_on_cpu"]
        self.cpu_ops, self.asked_for_cpu = data["cpu_ops"], data["asked_for_cpu"]
        self.is_carried_over = True

    def run(self, targets: Sequence[Capability], *, use_gpu: bool, set_arch_list: bool = False) -> None:
        """Build for each of `targets`. With `set_arch_list`, they replace the environment's TORCH_CUDA_ARCH_LIST."""
        self.targets = targets
        if not targets:
            self.probe("Building ops for the CPU", self.base)
            return
        if not use_gpu:
            self.steps[GPU_STEP] = Step(GPU_STEP, "skipped", "this machine's GPU was left out")
        elif not self.runner.may_have_gpu:
            self.steps[GPU_STEP] = Step(GPU_STEP, "skipped", "this machine has no GPU")
        else:
            task = replace(self.base, use_gpu=True, need_gpu=self.runner.must_have_gpu, zero=True)
            self.probe("Building and running ops on this machine's GPU", task)
        for target in self._without_real_gpu(targets):
            task = replace(self.base, pretend=str(target), arch_list=str(target) if set_arch_list else "")
            if self.real_gpu and not task.extensions:  # builds for other nodes must not displace this node's own
                task = replace(task, extensions="other-nodes")
            self.probe(f"Building ops for compute capability {target}", task)
        if self.status(CPU_ADAM_STEP) == "skipped" and not self.failed_output:
            self._check_cpu_adam_without_cuda()

    @contextmanager
    def preparing_cpu(self, ops: dict[str, str]) -> Iterator[None]:
        """Do as `prepare_cpu` does, while the block builds other ops."""
        with Workers(1) as workers:
            result = workers.submit(self._probe_cpu, ops)
            yield
            if not self.failed_output:
                self._record_cpu(ops, result.result())

    def prepare_cpu(self, ops: dict[str, str]) -> None:
        """Learn whether DeepSpeed can train on this machine's CPU, and build those of `ops` that it has there."""
        if not self.failed_output:
            self._record_cpu(ops, self._probe_cpu(ops))

    def _probe_cpu(self, ops: dict[str, str]) -> ProbeRun:
        task = replace(self.base, ops=ops, for_cpu=True, hide_gpu=self.runner.may_have_gpu, hide_triton=self.hid_triton)
        return self._run_probe("Building ops for training on this CPU", task)

    def _record_cpu(self, ops: dict[str, str], result: ProbeRun) -> None:
        self._record(result)
        self.trains_on_cpu = self.status(CPU_STEP) == "passed"
        self.cpu_ops = [op for op in ops if self.status(op + FOR_CPU) == "passed"]
        if self.trains_on_cpu:  # its ops' steps say so
            del self.steps[CPU_STEP]

    def probe(self, title: str, task: Task) -> None:
        """Run the probe once, unless an earlier run has failed, and record its steps."""
        if not self.failed_output:
            self._record(self._run_probe(title, task))

    def _record(self, result: ProbeRun) -> None:
        self.gpus = self.gpus or result.gpus
        for step in result.steps:
            if step.status == "failed" or self.status(step.name) != "passed":
                self.steps[step.name] = step
        if not result.ok:
            self.failed_output = result.output

    def status(self, step: str) -> Status | None:
        return self.steps[step].status if step in self.steps else None

    def why_skipped(self, name: str) -> str:
        """Return the reason that a step was skipped for, or "" if it was not."""
        return self.steps[name].detail if self.status(name) == "skipped" else ""

    def level(self) -> Level:
        if self.failed_output:
            return "none"
        if GPU_STEP not in self.steps:
            return "cpu"
        return "gpu" if self.real_gpu and self.status(ZERO_STEP) != "skipped" else "build"

    def not_proven(self) -> tuple[str, ...]:
        if self.failed_output:
            return ("anything: the proof failed",)
        if not self.targets:
            return ("GPU ops: the lock has no GPU target",)
        gaps = []
        if self.status(CPU_ADAM_STEP) != "passed":
            gaps.append(f"cpu_adam's arithmetic: {self.steps[CPU_ADAM_STEP].detail}")
        if self.status(ZERO_STEP) == "skipped":
            gaps.append(f"a ZeRO offload step on the GPU: {self.why_skipped(ZERO_STEP)}")
        if self.real_gpu:
            gaps += [
                f"running on compute capability {gpu}: only compiled for it"
                for gpu in self._without_real_gpu(self.targets)
            ]
        else:
            gaps.append(f"running on a GPU (fused_adam, a ZeRO offload step): {self.steps[GPU_STEP].detail}")
        return tuple(gaps)

    def _without_real_gpu(self, targets: Sequence[Capability]) -> list[Capability]:
        return [target for target in targets if target != self.real_gpu]

    def _run_probe(self, title: str, task: Task) -> ProbeRun:
        seconds = round(sum(self.minutes.get(op, 1) for op in task.ops) * 60 / min(cores(), _CORES_FOR_AN_OP))
        with self.progress.step(f"{self.runner.name}: {title}" if self.runner.name else title, seconds, SECONDS):
            result = run_probe(self.python, task, self.runner)
        self.output += f"######## {title}\n{result.output}\n"
        # triton 3.2 cannot even be imported without a GPU. That says nothing about a node that has one.
        triton_found_no_gpu = not result.ok and "0 active drivers" in result.output
        if triton_found_no_gpu and not task.use_gpu and not task.hide_triton:
            log.debug("decided: triton cannot be imported without a GPU, so it is hidden from the proof")
            self.hid_triton = True
            return self._run_probe(f"{title}, without triton", replace(task, hide_triton=True))
        return result

    def _check_cpu_adam_without_cuda(self) -> None:
        """Before 0.14.3, cpu_adam's CUDA build cannot start without a GPU. Its CPU build does the same arithmetic."""
        task = replace(self.base, ops={"cpu_adam": self.base.ops["cpu_adam"]}, without_cuda=True, extensions="cpu")
        result = self._run_probe("Building cpu_adam without CUDA, to check its steps", task)
        for step in result.steps:
            if step.name == CPU_ADAM_STEP:  # before 0.8.1 there is no such build, and it is never reached
                self.steps[CPU_ADAM_STEP] = replace(step, detail=f"{step.detail} (built without CUDA)")
                self.failed_output = "" if result.ok else result.output
