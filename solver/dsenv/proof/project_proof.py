"""The proof of the user's project: its packages and scripts import, each framework trains, and its commands pass."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsenv.context import Context
from dsenv.lock.graph import with_needs
from dsenv.lock.model import Lock
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.proof.blame import Blame, blame
from dsenv.proof.checks.job import Check, Result
from dsenv.proof.checks.process import room_for_cpu_ranks
from dsenv.proof.commands import lacking_input, run_command, users_own_fault
from dsenv.proof.imports import excuse, import_check
from dsenv.proof.installed import Installed
from dsenv.proof.jobs import Device, Jobs
from dsenv.proof.libraries import Libraries, LibraryFault
from dsenv.proof.own_code import command_checks, how_it_is_run, script_checks, unused_packages
from dsenv.proof.project import ProjectToProve
from dsenv.proof.report import Status
from dsenv.proof.reuse import EarlierProof
from dsenv.proof.runner import Runner
from dsenv.proof.training.plan import PlannedCheck, TrainingPlan
from dsenv.util.threads import cores, in_parallel

_LIBRARIES = "libraries"
_MOST_AT_ONCE = 4  # each takes about 1 GB


@dataclass(frozen=True)
class CheckOutcome:
    check: Check
    status: Status
    detail: str
    seconds: float = 0
    gaps: Sequence[tuple[str, str]] = ()  # what is not proven, and why
    blame: Blame | None = None  # of a failure
    output: str = ""
    subjects: Sequence[str] = ()  # the packages that it is about
    looked_for: Sequence[str] = ()  # the modules and packages that its process asked for
    is_carried_over: bool = False

    def to_data(self) -> dict[str, Any]:
        """Return what a later proof needs to carry it over."""
        return {key: getattr(self, key) for key in ("status", "detail", "gaps", "subjects", "looked_for")}


class ProjectProof:
    """Reads what is installed when it is made, so make a new one after any change to the environment."""

    def __init__(
        self,
        context: Context,
        prefix: Path,
        lock: Lock,
        project: ProjectToProve,
        runner: Runner,
        device: Device,
        earlier: EarlierProof | None = None,
    ) -> None:
        self.earlier = earlier
        self.context = context
        self.lock = lock
        self.project = project
        self.device = device
        self.installed = Installed(prefix, lock.stack.python)
        self.jobs = Jobs(prefix / "bin/python", runner, device)
        # Each job on a node is a place in the queue.
        self._at_once = 1 if runner.name else min(cores(), _MOST_AT_ONCE)
        if device.is_gpu:
            self._at_once = min(self._at_once, device.room_for)
        self._where = f"{runner.name}: " if runner.name else ""
        self._imports = list(self._plan_imports())
        self.plan = TrainingPlan(context.table, lock, project, self.installed, device)
        self._trainings = list(self.plan.checks())
        self._scripts = list(script_checks(project, self.installed))
        self._commands = list(command_checks(project, self.installed))
        self._unused = unused_packages(project, lock, self.installed, context.table.packages)

    def run_imports(self) -> list[CheckOutcome]:
        """Return an outcome for each import. Libraries can clash in a process, so after a change of one all are run."""
        has_new_libraries = self.earlier and self.earlier.change.has_libraries
        carried = (
            {} if has_new_libraries else {planned.check.name: self._carried_over(planned) for planned in self._imports}
        )
        # Small packages come last, so that the results of the large ones do not depend on them.
        waiting = sorted(
            (planned for planned in self._imports if not carried.get(planned.check.name)), key=self._import_rank
        )
        ran = {outcome.check.name: outcome for outcome in self._import_together(waiting)} if waiting else {}
        return [carried.get(planned.check.name) or ran[planned.check.name] for planned in self._imports]

    def run_scripts(self) -> list[CheckOutcome]:
        """Import what each entry script imports, in a process of its own."""

        def run(planned: PlannedCheck) -> CheckOutcome:
            if carried := self._carried_over(planned):
                return carried
            with self.context.progress.step(f"{self._where}Running the {planned.check.name}"):
                return self._run_alone(planned)

        return in_parallel(run, self._scripts, self._at_once)

    def run_commands(self) -> list[CheckOutcome]:
        """Run the user's commands in turn, up to the first that fails."""
        outcomes: list[CheckOutcome] = []
        for planned in self._commands:
            if any(outcome.status == "failed" for outcome in outcomes):
                outcomes.append(skipped(planned.check, "an earlier command failed"))
                continue
            with self.context.progress.step(f"{self._where}Running {planned.check.command}"):
                outcomes.append(self._run_alone(planned))
        return outcomes

    def _import_rank(self, planned: PlannedCheck) -> tuple[bool, int]:
        is_stack = planned.subjects[0] in PACKAGE_PARTS
        return not is_stack, 0 if is_stack else -len(with_needs(self.lock, planned.subjects))

    def _carried_over(self, planned: PlannedCheck) -> CheckOutcome | None:
        result = self.earlier.result_of(planned.check, planned.subjects) if self.earlier else None
        return CheckOutcome(planned.check, **result, is_carried_over=True) if result else None

    def _import_together(self, imports: Sequence[PlannedCheck]) -> list[CheckOutcome]:
        """Import in one process, as a program does. A failure counts only if it also happens alone."""
        what = f"{len(imports)} packages" if len(imports) > 1 else imports[0].subjects[0]
        with self.context.progress.step(f"{self._where}Importing {what}"):
            results = self.jobs.run([planned.check for planned in imports])
            outcomes = [self._outcome(planned, *result) for planned, result in zip(imports, results, strict=True)]
            failed = [at for at, outcome in enumerate(outcomes) if outcome.status == "failed" and at > 0]
            alone = in_parallel(self._run_alone, [imports[at] for at in failed], self._at_once)
        for at, outcome in zip(failed, alone, strict=True):
            outcomes[at] = outcome
            if outcome.status == "passed":
                gap = (f"{outcome.check.name} after your other packages", "that failed, and it imports alone")
                outcomes[at] = replace(outcome, gaps=(gap,))
        return outcomes

    def check_libraries(self) -> list[CheckOutcome]:
        """Read every library. A grave fault is a failure in a package that was asked for or built, and else a gap."""
        libraries = Libraries(self.installed, self.lock.target.gpus, self.context.table.binaries)
        if not libraries.count:
            return []
        with_libraries = {name for name, package in self.installed.packages.items() if package.libraries}
        # Its result depends on which packages with libraries are asked for, and which are skipped.
        roles = [sorted(with_libraries.intersection(names)) for names in (self.project.asked, self.project.skipped)]
        check = Check(_LIBRARIES, configs=[{"roles": roles, "unused": sorted(with_libraries & self._unused)}])
        if (
            self.earlier
            and not self.earlier.change.has_libraries
            and (kept := self._carried_over(PlannedCheck(check, ())))
        ):
            return [kept]
        start = time.monotonic()
        names = [name for name in sorted(self.installed.packages) if name not in self.project.skipped]
        faults = [fault for name in names for fault in libraries.faults(name)]
        prebuilt = [file.name for file in self.lock.pypi if file.is_prebuilt]
        needed = {*self.project.asked, *prebuilt, *(recipe.package for recipe in self.lock.recipes)} - self._unused
        failures = [fault for fault in faults if fault.is_grave and fault.package in needed]
        if failures:
            return list(map(self._failed_libraries, failures))
        detail = f"{libraries.count} read"
        if libraries.with_gpu_code:
            detail += f"; code for each target GPU in {', '.join(libraries.with_gpu_code)}"
        gaps = tuple((f"a part of {fault.package}", fault.text) for fault in faults)
        return [CheckOutcome(check, "passed", detail, round(time.monotonic() - start, 1), gaps)]

    def _failed_libraries(self, fault: LibraryFault) -> CheckOutcome:
        package = str(self.installed.packages[fault.package])
        found = Blame(fault.text, (fault.package, "torch"), (package,), "", "")
        return CheckOutcome(
            Check(f"{_LIBRARIES} of {fault.package}"), "failed", fault.text, blame=found, output=fault.text
        )

    def run_trainings(self, imports: Sequence[CheckOutcome]) -> list[CheckOutcome]:
        """Make each training run in a process of its own. One that uses a package that did not import is skipped."""
        results = zip(self._imports, imports, strict=True)
        unusable = {name for planned, outcome in results for name in planned.subjects if outcome.status != "passed"}

        def train(planned: PlannedCheck) -> CheckOutcome:
            if lacking := sorted(unusable & {*planned.subjects, "torch"}):
                return skipped(planned.check, f"{lacking[0]} does not import here")
            if (carried := self._carried_over(planned)) and carried.looked_for:
                return carried
            return self.run_training(planned)

        at_once = self._at_once if self.device.is_gpu else max(1, min(self._at_once, room_for_cpu_ranks()))
        return in_parallel(train, self._trainings, at_once)

    def run_training(self, planned: PlannedCheck) -> CheckOutcome:
        with self.context.progress.step(f"{self._where}{planned.check.name[0].upper()}{planned.check.name[1:]}"):
            return self._with_config_blamed(planned, self._run_alone(planned))

    def is_import(self, name: str) -> bool:
        """Return whether the check needs no ops."""
        return name.startswith(_LIBRARIES) or any(
            planned.check.name == name for planned in (*self._imports, *self._scripts)
        )

    def rerun(self, name: str) -> CheckOutcome | None:
        """Run only the check with this name. Return None if the environment no longer calls for it."""
        if name.startswith(_LIBRARIES):
            failures = [outcome for outcome in self.check_libraries() if outcome.check.name == name]
            return failures[0] if failures else CheckOutcome(Check(name), "passed", "")
        checks = (*self._imports, *self._scripts, *self._trainings, *self._commands)
        planned = next((planned for planned in checks if planned.check.name == name), None)
        return self._run_alone(planned) if planned else None

    def gaps(self) -> list[str]:
        """Return what is not proven, however the checks end."""
        gaps = [*self.project.gaps, *self.plan.gaps]
        gaps += [f"import {name}: it is named in --skip-import" for name in self.project.skipped]
        if not self.device.runs_deepspeed:
            gaps.append(f"training under DeepSpeed: {self.device.why_no_deepspeed}")
        if self.device.hides_triton:
            gaps.append(
                "import deepspeed on this machine: it fails in triton, which finds no GPU, so the checks hid triton"
            )
        return list(dict.fromkeys(gaps))

    def _plan_imports(self) -> Iterator[PlannedCheck]:
        of_conda = [name for record in self.project.asked_of_conda for name in self.installed.of_conda_package(record)]
        for name in dict.fromkeys((*self.project.asked, *of_conda)):
            if name not in self.installed.packages or name in self.project.skipped:
                continue
            if check := import_check(self.installed, name, self.context.table.packages):
                yield PlannedCheck(check, (name,))

    def _with_config_blamed(self, planned: PlannedCheck, outcome: CheckOutcome) -> CheckOutcome:
        """Name the user's config in a failure, if the same run passes without it."""
        if not outcome.blame or outcome.blame.is_wrong_result or not planned.control:
            return outcome
        [(control, _)] = self.jobs.run([planned.control])
        if control.status != "passed":
            return outcome
        return replace(outcome, blame=replace(outcome.blame, config_file=planned.config_file))

    def _run_alone(self, planned: PlannedCheck) -> CheckOutcome:
        if planned.check.command:
            return self._outcome(planned, *run_command(planned.check, self.installed.prefix, self.jobs.runner))
        [(result, output)] = self.jobs.run([planned.check])
        return self._outcome(planned, result, output)

    def _outcome(self, planned: PlannedCheck, result: Result, output: str) -> CheckOutcome:
        return replace(self._judged(planned, result, output), subjects=planned.subjects, looked_for=result.looked_for)

    def _judged(self, planned: PlannedCheck, result: Result, output: str) -> CheckOutcome:
        check = planned.check
        if result.status == "passed":
            gaps = tuple((check.name, gap) for gap in result.gaps)
            detail = how_it_is_run(check) if check.script else result.detail
            return CheckOutcome(check, "passed", detail, result.seconds, gaps, output=output)
        if result.status == "skipped":
            return replace(skipped(check, result.detail), output=output)
        rows = self.context.table.packages
        if reason := excuse(check, result, self.device, rows, is_for_gpu=bool(self.lock.target.gpus)):
            return replace(skipped(check, f"{reason} ({result.errors[0][:150]})"), output=output)
        own_subjects = [name for name in planned.subjects if name not in PACKAGE_PARTS]
        is_own = bool(check.script or check.command)
        if not is_own and own_subjects and own_subjects[0] in self._unused:
            reason = f"it fails, and none of your scripts imports {own_subjects[0]} ({result.errors[0][:150]})"
            return replace(skipped(check, reason), output=output)
        if check.script and (lacking := lacking_input(result)):
            reason = f"that stops on your {lacking}, not on the environment ({result.errors[0][:150]})"
            return replace(skipped(check, reason), output=output)
        found = blame(result, planned.subjects, self.installed, rows, is_own_code=is_own)
        if is_own:
            fault = users_own_fault(result)
            if fault == "code" and found.at_odds and not found.importer:  # such as its own check of a version
                fault = ""
            found = replace(found, own_code=check.name.removeprefix("imports of "), own_fault=fault)
        return CheckOutcome(check, "failed", found.error, result.seconds, blame=found, output=output)


def skipped(check: Check, reason: str) -> CheckOutcome:
    return CheckOutcome(check, "skipped", reason, gaps=[(check.name, reason)])
