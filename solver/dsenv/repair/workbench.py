"""An environment that no job uses, in which locks are tried."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dsenv.install.build import op_cache
from dsenv.install.build.run import BuildError
from dsenv.install.create import Creator
from dsenv.install.environment import Environment
from dsenv.install.update import has_same_toolchain
from dsenv.lock.model import Lock, locked_versions
from dsenv.proof.blame import Blame
from dsenv.proof.jobs import Device
from dsenv.proof.project_proof import CheckOutcome
from dsenv.proof.report import Report
from dsenv.proof.runner import LocalRunner
from dsenv.util.progress import SILENT

INSTALLING = "installing"


@dataclass(frozen=True)
class FailedCheck:
    check: str  # its name, or INSTALLING
    blame: Blame


@dataclass(frozen=True)
class Verdict:
    """How a check ended. With neither `passed` nor a failure, it could not be run as before."""

    passed: bool = False
    failure: FailedCheck | None = None
    gaps: Sequence[tuple[str, str]] = ()


class Workbench:
    def __init__(self, creator: Creator, staged: Environment, scratch: Path) -> None:
        """`creator` has the options; its lock is replaced."""
        self.creator = creator
        self.staged = staged
        self.runner = LocalRunner(scratch)
        self._installed: Lock | None = None
        self._device = Device(is_gpu=False, runs_deepspeed=False, ops=())  # as the last whole proof found it
        self._trial_device: Device | None = None  # the same, for what is installed now

    def prove(self, lock: Lock) -> tuple[Report | None, list[FailedCheck]]:
        """Run the whole proof, or as far as the first kind of check that fails. There is no report if a build fails."""
        creator = replace(self.creator, lock=lock)
        try:
            self._switch(creator)
        except BuildError as error:
            return None, [_failed_build(lock, error)]
        proof, build = creator.build_ops(self.staged, self.runner)
        self._device = self._trial_device = proof.device_after(build)
        project = proof.of_project(self._device)
        # Where the ops fail on `import deepspeed`, the imports tell which packages are at odds.
        imports = project.run_imports()
        outcomes = imports if _failures(imports) else [*imports, *project.run_scripts(), *project.check_libraries()]
        if not build.failed_output and not _failures(outcomes):
            outcomes = [*outcomes, *project.run_trainings(imports)]
            outcomes += [] if _failures(outcomes) else project.run_commands()
        report = proof.report(build, [] if build.failed_output else outcomes, project.gaps())
        return replace(report, prefix=self.staged.home), _failures(outcomes)

    def rerun(self, lock: Lock, check: str) -> Verdict:
        """Install `lock`, and run only this check. It runs on the CPU unless `prove` has found a GPU."""
        creator = replace(self.creator, lock=lock, context=replace(self.creator.context, progress=SILENT))
        try:
            self._switch(creator)
        except BuildError as error:
            return Verdict(failure=_failed_build(lock, error)) if check == INSTALLING else Verdict()
        if check == INSTALLING:
            return Verdict(passed=True)
        proof = creator.proof(self.staged, self.runner)
        if not self._trial_device and not proof.of_project(self._device).is_import(check):
            self._trial_device = proof.prepare_device(self._device)
            op_cache.copy_to_cache(creator.build_cache, self.staged, lock)
        device = self._trial_device or self._device
        outcome = proof.of_project(device).rerun(check)
        # A DeepSpeed that cannot train here would pass by being left out.
        if outcome is None or (self._device.runs_deepspeed and not device.runs_deepspeed):
            return Verdict()
        # With a fault of the user's own, it has got further, and the whole proof will tell.
        if outcome.blame and not outcome.blame.own_fault:
            return Verdict(failure=FailedCheck(check, outcome.blame))
        return Verdict(passed=True, gaps=outcome.gaps)

    def _switch(self, creator: Creator) -> None:
        old, new = self._installed, creator.lock
        if old == new:
            return
        self._installed = None
        if old is None or not has_same_toolchain(self.staged, creator.settings(self.staged)):
            self._trial_device = None
            creator.install(self.staged)
        else:
            if old.stack.deepspeed != new.stack.deepspeed:
                self._trial_device = None
            creator.update(self.staged, old)
        self._installed = new


def _failures(outcomes: list[CheckOutcome]) -> list[FailedCheck]:
    """Those that involve the fewest packages come first: their suspects are the surest, and others often follow."""
    failures = [FailedCheck(outcome.check.name, outcome.blame) for outcome in outcomes if outcome.blame]
    return sorted(failures, key=lambda failure: len(failure.blame.involved))


def _failed_build(lock: Lock, error: BuildError) -> FailedCheck:
    package = f"{error.package} {locked_versions(lock)[error.package]}"
    return FailedCheck(INSTALLING, Blame(" ".join(error.message.split()), (error.package,), (package,), "", ""))
