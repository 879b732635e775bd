"""`dsenv verify`: compare an environment with its lock, and run the proof from nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dsenv.context import Context
from dsenv.install import state
from dsenv.install.drift import find_drift
from dsenv.install.environment import Environment
from dsenv.lock.format.read import read_lock
from dsenv.lock.model import Lock
from dsenv.model.machine import Capability
from dsenv.proof.project import read_project
from dsenv.proof.prove import Proof
from dsenv.proof.report import Report, Step
from dsenv.proof.runner import LocalRunner, scratch_folder
from dsenv.util.progress import Progress

_UNPROVEN_OPS = (
    "the ops that jobs load: the dsenv that made this environment stored some that DeepSpeed's own build file did not "
    "compile, and `dsenv create` replaces them"
)


@dataclass(frozen=True)
class Comparison:
    """How an environment compares with the lock that it was made from."""

    lock: Lock
    step: Step  # it has failed if a locked package was replaced, removed or edited
    added: tuple[str, ...]
    not_proven: tuple[str, ...]  # whatever a proof finds

    @property
    def is_intact(self) -> bool:
        return self.step.status == "passed"

    def completing(self, report: Report) -> Report:
        """Return a proof's report with this comparison's gaps added."""
        report = replace(report, prefix=Environment(report.prefix).home)
        return replace(report, not_proven=(*report.not_proven, *self.not_proven)) if report.passed else report


def compare_with_lock(environment: Environment, progress: Progress) -> Comparison:
    lock = read_lock(environment.lock)
    with progress.step("Comparing the packages with the lock"):
        drift = find_drift(environment, lock)
    if drift.changed:
        step = Step("packages", "failed", "; ".join(drift.changed))
    else:
        step = Step("packages", "passed", "as locked", topic="the comparison with the lock")
    # An environment of format 1 may have this module, which compiled cpu_adam's two files as one.
    has_merged_ops = (environment.site_packages(lock.stack.python) / "_dsenv_thrift.py").exists()
    return Comparison(lock, step, drift.added, (_UNPROVEN_OPS,) if has_merged_ops else ())


def verify_environment(
    context: Context, environment: Environment, *, other_gpus: Sequence[Capability], use_gpu: bool
) -> Report:
    """`other_gpus` replaces the lock's targets, and the real GPU is then left out."""
    comparison = compare_with_lock(environment, context.progress)
    lock = comparison.lock
    targets = list(other_gpus) or [gpu.capability for gpu in lock.target.gpus]
    with scratch_folder() as scratch:
        project = read_project(lock, environment.project)
        proof = Proof(context, environment.prefix, lock, project, LocalRunner(scratch), with_ranks=True)
        build = proof.build_ops(
            targets,
            fresh=True,
            keep=comparison.is_intact,
            use_gpu=use_gpu and not other_gpus,
            set_arch_list=bool(other_gpus),
        )
        report = proof.run(build)
    if report.failed or not comparison.is_intact:
        state.forget_report(environment)
    return replace(comparison.completing(report), steps=(comparison.step, *report.steps), added=comparison.added)
