"""`dsenv create`: install exactly a lock, and prove it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dsenv.context import Context
from dsenv.errors import InputError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install import bytecode, permissions, preflight, state
from dsenv.install.build import op_cache
from dsenv.install.build.cache import BuildCache, team_folder
from dsenv.install.drift import find_drift
from dsenv.install.environment import Environment
from dsenv.install.generations import jobs, migrate
from dsenv.install.generations.belongings import Belongings
from dsenv.install.generations.clone import clone
from dsenv.install.generations.folder import Commit, Generations
from dsenv.install.package_source import PackageSource
from dsenv.install.state import Origin, write_origin
from dsenv.install.toolkit import build_settings
from dsenv.install.update import Updater, changed_packages, has_same_toolchain, is_copied_folder
from dsenv.install.wheels import NotInPlace
from dsenv.lock.check.integrity import require_integrity
from dsenv.lock.faults import known_faults
from dsenv.lock.format.read import read_lock
from dsenv.lock.model import Lock, locked_versions
from dsenv.model.machine import Machine
from dsenv.proof.ops.build import OpsBuild
from dsenv.proof.project import Command, ProjectToProve, read_project
from dsenv.proof.prove import Proof, checks_digest
from dsenv.proof.report import Report
from dsenv.proof.reuse import EarlierProof, change_between
from dsenv.proof.runner import LocalRunner, Runner, scratch_folder
from dsenv.runtime.settings import node_key
from dsenv.util.log import log
from dsenv.util.signals import uninterrupted
from dsenv.util.text import read_text


@dataclass(frozen=True)
class Creator:
    context: Context
    lock: Lock
    source: PackageSource
    cuda_home: str = ""  # where the site's toolkit is on this machine, if not where the lock says
    smoke: bool = True
    ignore_gpu: bool = False
    lock_file: str = ""  # the absolute path of the lock, if it is a file
    keeps_packages: bool = False  # those that were installed by hand stay, unless they clash with the lock
    judge: Command | None = None  # must pass too, after the manifest's commands

    def create(self, generations: Generations, commit: Commit | None = None) -> Report:
        """Make the environment match the lock. One that is there keeps working until its replacement has passed.

        `commit` goes with the switch, once the proof has passed. With it, not even a first environment is kept that
        fails.
        """
        return replace(self._create(generations, commit), env=self.lock.name)

    def _create(self, generations: Generations, commit: Commit | None) -> Report:
        progress = self.context.progress
        self.check(generations)
        for warning in preflight.new_cautions(self.lock, self._machine, self.context.table):
            progress.warn(warning)
        for fault in known_faults(self.lock, self.source.base, self.context.table):
            if fault.is_refused:
                progress.warn(f"This lock is known not to work, so solve it again. {fault.message}.")
        with generations.reserved(progress):
            current = generations.current
            for kept in filter(None, (current, generations.previous)):
                if (report := self._repeated_report(kept)) and not self._must_drop_packages(kept):
                    log.debug("decided: nothing has changed since the proof of %s, so that is repeated", kept.prefix)
                    self._put_to_use(generations, kept, commit)
                    return report
            with reporting_full_disk(), cache.in_use(progress):
                intact = current if current and self._is_intact(current) else None
                if intact and self._is_from_this_lock(intact) and not self._must_drop_packages(intact):
                    log.debug("decided: the environment is already what the lock says")
                    report = self.prove(intact)
                    if not report.failed:
                        self._put_to_use(generations, intact, commit)
                    return report
                return self._make_generation(generations, intact, commit)

    def check(self, generations: Generations) -> None:
        """Raise if the lock cannot be installed here."""
        preflight.check_folder(generations.whole)
        team_folder()
        jobs.longest_job_seconds()
        require_integrity(self.lock, self.source.downloads.site.integrity)
        log.debug("decided: the lock fits this machine: %s", self._machine)
        if self.cuda_home and not self.lock.request.cuda_home:
            raise InputError("bad-request", "This lock has its own toolkit, so --cuda-home does not apply.")
        if self._site_toolkit:
            preflight.check_site_toolkit(self.lock, self._site_toolkit)

    def remember(self, environment: Environment, report: Report) -> None:
        """Note the files, and keep a report that passed, so that `create` need not prove the same again."""
        environment.note_project(self.source.base)
        state.note_files(environment)
        if report.passed and not self.judge:
            state.note_report(environment, self._circumstances(environment), report)

    def note_origin(self, environment: Environment) -> None:
        is_there = os.path.isfile(self.lock_file)
        text = read_text(Path(self.lock_file), "lock") if is_there else ""
        write_origin(environment, Origin(self.lock_file, self.lock.name, self.ignore_gpu, self.cuda_home, text))

    @property
    def build_cache(self) -> BuildCache:
        return BuildCache(self.context.progress, self.source.built)

    def settings(self, environment: Environment) -> dict[str, str]:
        return build_settings.settings_for(environment, self.lock, self._site_toolkit, self.source.base)

    def install(self, environment: Environment) -> None:
        """Empty the folder, and install the whole lock there."""
        from dsenv.install.installer import Installer

        Installer(self.context, self.lock, self.source, environment).install(self.settings(environment))
        op_cache.copy_to_environment(self.build_cache, environment, self.lock)
        permissions.open_up(environment.prefix)

    def update(self, environment: Environment, old: Lock) -> None:
        """Take an environment with the same toolchain from the lock `old` to this one."""
        changed = changed_packages(environment, old, self.lock)
        try:
            updater = Updater(self.context, old, self.lock, self.source, environment)
            updater.update(changed, self.settings(environment))
        except NotInPlace as reason:
            log.debug("decided: install everything anew, as %s", reason)
            self.install(environment)
        else:
            if "deepspeed" in changed:
                op_cache.copy_to_environment(self.build_cache, environment, self.lock)
            permissions.open_up(environment.prefix)

    def proof(self, environment: Environment, runner: Runner, earlier: EarlierProof | None = None) -> Proof:
        return Proof(self.context, environment.prefix, self.lock, self._project, runner, earlier)

    def build_ops(
        self, environment: Environment, runner: Runner, earlier: EarlierProof | None = None
    ) -> tuple[Proof, OpsBuild]:
        """Start the proof, and keep the ops that it builds."""
        state.forget_report(environment)
        proof = self.proof(environment, runner, earlier)
        targets = [gpu.capability for gpu in self.lock.target.gpus]
        build = proof.build_ops(targets, fresh=False, keep=True, use_gpu=not self.ignore_gpu)
        if not build.failed_output and not build.is_carried_over:
            op_cache.copy_to_cache(self.build_cache, environment, self.lock)
        return proof, build

    def _make_generation(self, generations: Generations, base: Environment | None, commit: Commit | None) -> Report:
        """Install and prove a new generation, and switch to it if it passes. It starts from `base` where it can."""
        progress = self.context.progress
        is_first = generations.current is None
        if generations.is_format_1:
            migrate.check_replaceable(generations.whole)
        belongings = Belongings(generations.current) if generations.current else None
        with generations.new(progress) as new:
            old = None
            is_beside = base and base.prefix.parent == new.prefix.parent
            if base and belongings and is_beside and has_same_toolchain(base, self.settings(new)):
                old = read_lock(base.lock)
                with progress.step("Linking the packages that stay"):
                    clone(base, new, belongings.paths())
                self.update(new, old)
            else:
                self.install(new)
            if belongings:  # now, so that the proof meets what a job will
                belongings.carry_to(new, progress, with_packages=self.keeps_packages)
            if is_first and not commit:  # it can then be looked into, whatever becomes of its proof
                new.note_project(self.source.base)
                self._put_to_use(generations, new, None)
            report = self.prove(new, self._earlier_results(base, old, new) if base and old else None)
            if report.failed:
                return replace(report, kept_previous=not is_first)
            self._put_to_use(generations, new, commit)
            return report

    def _put_to_use(self, generations: Generations, chosen: Environment, commit: Commit | None) -> None:
        @contextmanager
        def commit_and_note() -> Iterator[None]:
            with (commit or nullcontext)():
                self.note_origin(chosen)
                yield

        current, progress = generations.current, self.context.progress
        if chosen == current:
            with uninterrupted(), commit_and_note():
                return
        by_hand = Belongings(current).packages if current else {}
        dropped = [f"{name} {version}" for name, version in by_hand.items() if name not in locked_versions(self.lock)]
        generations.switch_to(chosen, progress, commit_and_note, with_packages=self.keeps_packages)
        if dropped and not self.keeps_packages:
            progress.warn(
                f"These packages were installed by hand, and are dropped: {', '.join(dropped)}. "
                "To keep one, name it to `dsenv add`."
            )

    def _must_drop_packages(self, environment: Environment) -> bool:
        return not self.keeps_packages and bool(Belongings(environment).packages)

    def prove(self, environment: Environment, earlier: EarlierProof | None = None) -> Report:
        """Run the whole proof, unless `smoke` is off, and note the result. What it imports keeps its bytecode."""
        report = Report(prefix=environment.home, stack=self.lock.stack)
        if self.smoke:
            with scratch_folder() as scratch:
                runner = LocalRunner(scratch, {"PYTHONDONTWRITEBYTECODE": ""})
                proof, build = self.build_ops(environment, runner, earlier)
                report = replace(proof.run(build), prefix=environment.home)
        else:
            with self.context.progress.step("Compiling bytecode"):
                bytecode.compile_all(environment, self.lock)
        if not earlier:
            bytecode.keep_in_cache(environment, self.lock)
        self.remember(environment, report)
        return report

    def standing_report(self, generations: Generations) -> Report | None:
        """Return the last proof of the environment in use, if nothing has changed since it passed."""
        return self._repeated_report(generations.current) if generations.current else None

    def _repeated_report(self, environment: Environment) -> Report | None:
        """What a command of the user's depends on is not known, so its result is never repeated."""
        if not self._is_settled_by_lock or self._copies_a_folder or self._project.commands:
            return None
        report = state.last_report(environment, self._circumstances(environment), self.lock)
        return report if report and state.is_unchanged(environment) else None

    def _earlier_results(self, base: Environment, old: Lock, new: Environment) -> EarlierProof | None:
        """Return what the proof of `base` found, with what has changed since. None means that nothing of it holds."""
        report = state.last_report(base, {"machine": self._circumstances(base)["machine"]}, old)
        if not report or not self._is_settled_by_lock or Belongings(base).packages != Belongings(new).packages:
            return None
        change = change_between(base.prefix, old, new.prefix, self.lock, changed_packages(base, old, self.lock))
        return EarlierProof(report.results, change, self.context.table.packages.only_for_printing) if change else None

    def _circumstances(self, environment: Environment) -> dict[str, str]:
        """Return all that the proof depends on, apart from the environment's files."""
        settings = self.settings(environment)
        machine = (self._machine, node_key(), self.ignore_gpu, checks_digest(), settings["runtime"])
        return {"machine": str(machine), "lock": f"{settings} {self._project} {self.source.base}"}

    @cached_property
    def _machine(self) -> Machine:
        return preflight.check_machine(self.lock, self.context.table, self.lock_file, ignore_gpu=self.ignore_gpu)

    @cached_property
    def _project(self) -> ProjectToProve:
        project = read_project(self.lock, self.source.base)
        return replace(project, commands=(*project.commands, self.judge)) if self.judge else project

    def _is_intact(self, environment: Environment) -> bool:
        """Return whether the environment still has what its own lock says. If it has not, tell what will be lost."""
        if build_settings.made_as(environment) != environment.home:
            return False
        if state.is_unchanged(environment):
            return True
        state.forget_report(environment)
        try:
            lock = read_lock(environment.lock)
        except InputError:
            return False
        with self.context.progress.step("Comparing the packages with their lock"):
            drift = find_drift(environment, lock)
        if drift.changed:
            changes = "; ".join(drift.changed[:5])
            self.context.progress.warn(f"The environment has drifted from the lock, so it is made anew: {changes}.")
        return environment.activate.exists() and not drift.changed

    def _is_from_this_lock(self, environment: Environment) -> bool:
        """Return whether the environment was made from this lock, here, and by this dsenv."""
        settings, stored = self.settings(environment), build_settings.read_settings(environment)
        differing = [key for key in settings if stored.get(key) != settings[key]]
        if differing:
            log.debug("decided: a new generation is made, as these settings differ: %s", ", ".join(differing))
        return not differing and not self._copies_a_folder

    @property
    def _site_toolkit(self) -> str:
        if not self.lock.stack.cuda:
            return ""
        return self.cuda_home or self.lock.request.cuda_home

    @property
    def _copies_a_folder(self) -> bool:
        return any(map(is_copied_folder, self.lock.direct))

    @property
    def _is_settled_by_lock(self) -> bool:
        """Whether the lock and the environment's own files alone settle the proof's result."""
        edits_deepspeed = any(package.editable and package.name == "deepspeed" for package in self.lock.direct)
        return self.smoke and not self._site_toolkit and not edits_deepspeed
