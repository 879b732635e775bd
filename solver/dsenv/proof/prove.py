"""Prove a lock's environment: first the ops, then the user's project. The doctor's diagnosis is left to the caller."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from dsenv.context import Context
from dsenv.errors import mentions_full_disk, surroundings_error
from dsenv.inputs.ds_config import ops_loaded_by
from dsenv.lock.model import Lock
from dsenv.model.finding import Finding
from dsenv.model.machine import Capability
from dsenv.proof.checks.job import Check
from dsenv.proof.checks.op_builds import has_room_for_two_probes
from dsenv.proof.checks.probe import CPU_STEP, GPU_STEP, ZERO_STEP, Task
from dsenv.proof.jobs import Device
from dsenv.proof.ops.build import OpsBuild
from dsenv.proof.project import ProjectToProve
from dsenv.proof.project_proof import CheckOutcome, ProjectProof
from dsenv.proof.ranks import run_on_ranks
from dsenv.proof.report import BETWEEN_RANKS, IMPORTS, OWN_FAULT, PACKAGES_AT_ODDS, SCRIPTS, Report, Step
from dsenv.proof.reuse import EarlierProof, check_key
from dsenv.proof.runner import Runner
from dsenv.proof.shipping import check_sources
from dsenv.util.files import cache_part, text_digest
from dsenv.util.first_error import first_error

_SHM_COMM = {"shm_comm": "ShareMemCommBuilder"}  # every job on a CPU loads it
_FIRST_WITH_BF16 = Capability(8, 0)
_BYTES_FOR_EACH_CHECK = 4 << 30  # of a GPU's memory
_MOST_RANKS = 8


@dataclass(frozen=True)
class Proof:
    context: Context
    prefix: Path
    lock: Lock
    project: ProjectToProve
    runner: Runner
    earlier: EarlierProof | None = None  # what still holds of it is not run again
    with_ranks: bool = False  # it also trains on several ranks

    def run(self, build: OpsBuild) -> Report:
        """Prove the project in an environment whose ops `build` has built, and report both."""
        if build.failed_output:
            return self.report(build)
        project_proof = self.of_project(self.device_after(build))
        imports = project_proof.run_imports()
        outcomes = [*imports, *project_proof.run_scripts(), *project_proof.check_libraries()]
        outcomes += project_proof.run_trainings(imports)
        if self.with_ranks and not _has_failed(outcomes):
            outcomes += self._run_on_ranks(build)
        if not _has_failed(outcomes):
            outcomes += project_proof.run_commands()
        return self.report(build, outcomes, project_proof.gaps())

    def _run_on_ranks(self, build: OpsBuild) -> list[CheckOutcome]:
        if len(build.gpus) > 1:
            return run_on_ranks(self.of_project(self.device_after(build)), "")
        why_no_nccl = build.why_skipped(GPU_STEP)
        if build.real_gpu:
            why_no_nccl = "only one GPU is free"
            build.prepare_cpu(_SHM_COMM)
        if build.failed_output:
            return []
        return run_on_ranks(self.of_project(replace(self._cpu_after(build), count=2)), why_no_nccl)

    def build_ops(
        self, targets: Sequence[Capability], *, fresh: bool, keep: bool, use_gpu: bool, set_arch_list: bool = False
    ) -> OpsBuild:
        """Build the ops for `targets`, and those that training needs on this machine.

        With `fresh`, everything is compiled in an empty folder. With `keep`, the objects are kept for later builds.
        """
        ops = dict(self.lock.stack.ops)
        task = Task(ops=ops, reuse=not fresh, keep=keep, extensions="extensions" if fresh else "")
        task = replace(task, most_gpus=_MOST_RANKS if self.with_ranks else 1)
        minutes = {name: op.minutes for name, op in self.context.table.ops.items()}
        build = OpsBuild(self.prefix / "bin/python", task, self.runner, self.context.progress, minutes)
        loaded = {op for config in self.project.configs.values() for op in ops_loaded_by(config, self.context.table)}
        for_cpu = {op: builder for op, builder in ops.items() if op in loaded or not targets}
        if self.earlier and (results := self.earlier.ops(for_cpu)):
            build.carry_over(targets, results)
            return build
        build.asked_for_cpu = sorted(for_cpu)
        is_beside = not (use_gpu and self.runner.may_have_gpu) and not self.runner.name and has_room_for_two_probes()
        with build.preparing_cpu(_SHM_COMM) if is_beside else nullcontext():
            build.run(targets, use_gpu=use_gpu, set_arch_list=set_arch_list)
        # An op has one folder, so its build for this CPU must follow that for a GPU.
        if not build.real_gpu and (not is_beside or (for_cpu and build.trains_on_cpu)):
            build.prepare_cpu(for_cpu | _SHM_COMM)
        return build

    def device_after(self, build: OpsBuild) -> Device:
        if not build.real_gpu:
            return self._cpu_after(build)
        obstacle, first = build.why_skipped(ZERO_STEP), build.gpus[0]
        return Device(
            is_gpu=True,
            runs_deepspeed=not obstacle,
            ops=tuple(self.lock.stack.ops),
            why_no_deepspeed=obstacle,
            has_bf16=build.real_gpu >= _FIRST_WITH_BF16,
            room_for=1 if first["is_exclusive"] else max(first["free"] // _BYTES_FOR_EACH_CHECK, 1),
            count=len(build.gpus),
        )

    def _cpu_after(self, build: OpsBuild) -> Device:
        gpus = self.lock.target.gpus
        return Device(
            is_gpu=False,
            runs_deepspeed=build.trains_on_cpu,
            ops=tuple(build.cpu_ops),
            hides_triton=build.hid_triton and bool(gpus),  # without a GPU target, that is a fault
            why_no_deepspeed=build.why_skipped(CPU_STEP),
            has_bf16=all(gpu.capability >= _FIRST_WITH_BF16 for gpu in gpus),
        )

    def prepare_device(self, before: Device) -> Device:
        """Build only what training here needs, after a change of torch or DeepSpeed. On a GPU, training does that."""
        if before.is_gpu:
            return before
        build = OpsBuild(
            self.prefix / "bin/python", Task(ops={}, reuse=True, keep=True), self.runner, self.context.progress
        )
        build.prepare_cpu({op: builder for op, builder in self.lock.stack.ops.items() if op in before.ops} | _SHM_COMM)
        return self.device_after(build)

    def of_project(self, device: Device) -> ProjectProof:
        return ProjectProof(self.context, self.prefix, self.lock, self.project, self.runner, device, self.earlier)

    def report(self, build: OpsBuild, outcomes: Sequence[CheckOutcome] = (), gaps: Sequence[str] = ()) -> Report:
        failures = [outcome for outcome in outcomes if outcome.status == "failed"]
        _refuse_full_disk(build.failed_output + "".join(failure.output for failure in failures))
        steps = [*build.steps.values(), *_steps(outcomes)]
        log = build.output + "".join(
            f"######## {outcome.check.name}\n{outcome.output}\n" for outcome in outcomes if outcome.output
        )
        report = Report(
            prefix=self.prefix,
            stack=self.lock.stack,
            steps=tuple(sorted(steps, key=lambda step: step.name == GPU_STEP and step.status == "skipped")),
            level=build.level(),
            not_proven=(*build.not_proven(), *gaps, *_gaps(outcomes)),
            error=first_error(build.failed_output),
            log=save_log(log, "proof"),
            failed_output=build.failed_output,
        )
        if not failures:
            checks = {check_key(outcome.check): outcome.to_data() for outcome in outcomes}
            carried = _carried_over(build, outcomes)
            return replace(report, carried_over=carried, results={"ops": build.to_data(), "checks": checks})
        return replace(report, level="none", error=failures[0].detail, findings=_findings(failures))


def checks_digest() -> str:
    """Return a hash of all the checks. A result of other checks must not be repeated."""
    return text_digest(repr(check_sources()))


def save_log(text: str, name: str) -> Path:
    """Write a log into the cache, and return its path."""
    path = cache_part("logs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def _has_failed(outcomes: Sequence[CheckOutcome]) -> bool:
    return any(outcome.status == "failed" for outcome in outcomes)


def _refuse_full_disk(failed_output: str) -> None:
    for line in failed_output.splitlines():
        if mentions_full_disk(line):  # no fault of the environment
            raise surroundings_error("disk-full", f"The proof ran out of space: {line.strip()[-300:]}")


def _carried_over(build: OpsBuild, outcomes: Sequence[CheckOutcome]) -> tuple[str, ...]:
    of_ops = build.steps if build.is_carried_over else ()
    names = (*of_ops, *(outcome.check.name for outcome in outcomes if outcome.is_carried_over))
    imports = [outcome.is_carried_over for outcome in outcomes if outcome.check.is_of_a_package]
    return (*names, IMPORTS) if imports and all(imports) else names


def _steps(outcomes: Sequence[CheckOutcome]) -> list[Step]:
    """Return a step for each outcome. The imports that passed share one."""
    imported = [outcome for outcome in outcomes if outcome.check.is_of_a_package and outcome.status == "passed"]
    steps = [
        Step(outcome.check.name, outcome.status, outcome.detail, outcome.seconds, _topic(outcome.check))
        for outcome in outcomes
        if outcome not in imported
    ]
    if imported:
        names = ", ".join(outcome.check.name.removeprefix("import ") for outcome in imported)
        seconds = round(sum(outcome.seconds for outcome in imported), 1)
        steps.insert(0, Step(IMPORTS, "passed", names, seconds, "your packages' imports"))
    return steps


def _topic(check: Check) -> str:
    if check.framework:
        return "training on several ranks" if check.ranks > 1 else "training"
    if check.command:
        return "your commands"
    return SCRIPTS if check.script else check.name


def _gaps(outcomes: Sequence[CheckOutcome]) -> list[str]:
    """Return what the checks left unproven. What holds for every training run is said once."""
    trainings = [{why for _, why in outcome.gaps} for outcome in outcomes if outcome.check.framework]
    shared = set.intersection(*trainings) if len(trainings) > 1 else set()
    gaps = []
    for outcome in outcomes:
        for what, why in outcome.gaps:
            is_shared = outcome.check.framework and why in shared
            gaps.append(f"{'every training run' if is_shared else what}: {why}")
    return list(dict.fromkeys(gaps))


def _findings(failures: Sequence[CheckOutcome]) -> tuple[Finding, ...]:
    """Return one finding for each distinct error."""
    findings: dict[str, Finding] = {}
    for failure in failures:
        assert failure.blame
        code = OWN_FAULT if failure.blame.own_fault else PACKAGES_AT_ODDS
        code = BETWEEN_RANKS if failure.blame.between_ranks else code
        findings.setdefault(failure.detail, Finding(code, "error", failure.blame.sentence, failure.detail, ""))
    return tuple(findings.values())
