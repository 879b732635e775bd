"""`dsenv create`: install exactly a lock, and prove it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from dsenv.context import Context
from dsenv.errors import InputError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install import build_settings, last_report, op_cache, preflight
from dsenv.install.build_cache import BuildCache, team_folder
from dsenv.install.drift import find_drift
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.install.swap import discard, put_in_place, reserved
from dsenv.lock.model import Lock
from dsenv.runtime.hook import node_key
from dsenv.smoke.build import SmokeBuild
from dsenv.smoke.project import Project, read_project
from dsenv.smoke.proof import Proof, checks_digest
from dsenv.smoke.report import Report
from dsenv.smoke.runner import LocalRunner, Runner, scratch_folder
from dsenv.util.log import log


@dataclass(frozen=True)
class Creator:
    context: Context
    lock: Lock
    source: PackageSource
    cuda_home: str = ""  # where the site's toolkit is on this machine, if not where the lock says
    smoke: bool = True
    ignore_gpu: bool = False

    def create(self, environment: Environment) -> Report:
        """Make the environment match the lock.

        One that is already there keeps working until its replacement has passed.
        """
        progress = self.context.progress
        circumstances = self.check(environment)
        with reserved(environment, progress):
            if self._may_repeat and (report := last_report.load(environment, circumstances, self.lock)):
                log.debug("decided: nothing has changed since the last smoke build, so its report is repeated")
                return report
            with reporting_full_disk(), cache.in_use(progress):
                report = self._install_and_prove(environment)
            if report.passed:
                last_report.save(environment, circumstances, report)
            return report

    def check(self, environment: Environment) -> str:
        """Raise if the lock cannot be installed here. Return all outside the environment that the proof depends on."""
        preflight.check_folder(environment)
        team_folder()
        machine = preflight.check_machine(self.lock, self.context.table, ignore_gpu=self.ignore_gpu)
        if self.cuda_home and not self.lock.request.cuda_home:
            raise InputError("bad-request", "This lock has its own toolkit, so --cuda-home does not apply.")
        if self._site_toolkit:
            preflight.check_site_toolkit(self.lock, self._site_toolkit)
        return (
            f"{self.settings(environment)} {machine} {node_key()} {self.ignore_gpu} {self._project} {checks_digest()}"
        )

    def remember(self, environment: Environment, report: Report) -> None:
        """Keep a report that passed, so that `create` need not prove the same again."""
        last_report.save(environment, self.check(environment), report)

    @property
    def build_cache(self) -> BuildCache:
        return BuildCache(self.context.progress, self.source.built)

    def settings(self, environment: Environment) -> dict[str, str]:
        return build_settings.settings_for(environment, self.lock, self._site_toolkit)

    def install(self, staged: Environment, final: Environment) -> None:
        """Install at `staged`, to be used at `final`."""
        from dsenv.install.installer import Installer

        Installer(self.context, self.lock, self.source, staged, final).install(self.settings(final))
        op_cache.copy_to_environment(self.build_cache, staged, self.lock)

    def proof(self, environment: Environment, runner: Runner) -> Proof:
        return Proof(self.context, environment.prefix, self.lock, self._project, runner)

    def build_ops(self, environment: Environment, runner: Runner) -> tuple[Proof, SmokeBuild]:
        """Start the proof, and keep the ops that it builds."""
        environment.note_project(self.source.base)
        environment.forget_last_report()
        proof = self.proof(environment, runner)
        targets = [gpu.capability for gpu in self.lock.target.gpus]
        build = proof.build_ops(targets, fresh=False, keep=True, use_gpu=not self.ignore_gpu)
        if not build.failed_output:
            op_cache.copy_to_cache(self.build_cache, environment, self.lock)
        return proof, build

    def _install_and_prove(self, environment: Environment) -> Report:
        if not environment.is_installed:
            self.install(environment, environment)
        elif self._is_current(environment):
            log.debug("decided: the environment is already what the lock says")
        else:
            return self._replace(environment)
        return self._prove(environment)

    def _replace(self, environment: Environment) -> Report:
        """Install and prove a new environment beside this one, and swap them if it passes."""
        preflight.check_replaceable(environment)
        staged = environment.sibling("new")
        log.debug("decided: build the replacement at %s", staged.prefix)
        try:
            self.install(staged, environment)
            report = replace(self._prove(staged), prefix=environment.prefix)
            if report.failed:
                return replace(report, kept_previous=True)
            put_in_place(staged, environment, self.context.progress)
            return report
        finally:
            discard(staged, self.context.progress)

    def _prove(self, environment: Environment) -> Report:
        if not self.smoke:
            environment.note_project(self.source.base)
            return Report(prefix=environment.prefix, stack=self.lock.stack)
        with scratch_folder() as scratch:
            proof, build = self.build_ops(environment, LocalRunner(scratch))
            return proof.run(build)

    @cached_property
    def _project(self) -> Project:
        return read_project(self.lock, self.source.base)

    def _is_current(self, environment: Environment) -> bool:
        """Return whether the environment was made from this lock, here, by this dsenv, and has not changed since."""
        settings, stored = self.settings(environment), build_settings.read_settings(environment)
        differing = [key for key in settings if stored.get(key) != settings[key]]
        if differing:
            log.debug("decided: the environment is made anew, as these settings differ: %s", ", ".join(differing))
            return False
        if not environment.activate.exists() or self._copies_a_folder:
            return False
        drift = find_drift(environment, self.lock)
        differences = [*drift.changed, *(f"{name} was added" for name in drift.added)]
        if differences:
            listed = "; ".join(differences[:5])
            self.context.progress.warn(f"The environment has drifted from the lock, so it is made anew: {listed}.")
        return not differences

    @property
    def _site_toolkit(self) -> str:
        if not self.lock.stack.cuda:
            return ""
        return self.cuda_home or self.lock.request.cuda_home

    @property
    def _copies_a_folder(self) -> bool:
        """Whether a package is installed from a local folder, whose content the lock does not cover."""
        return any(package.path and not package.editable and not package.sha256 for package in self.lock.direct)

    @property
    def _may_repeat(self) -> bool:
        """Whether the lock and the environment's own files alone settle the smoke build's result."""
        edits_deepspeed = any(package.editable and package.name == "deepspeed" for package in self.lock.direct)
        return self.smoke and not (self._site_toolkit or self._copies_a_folder or edits_deepspeed)
