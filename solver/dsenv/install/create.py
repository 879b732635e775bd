"""`dsenv create`: install exactly a lock, and prove it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from dsenv.context import Context
from dsenv.errors import InputError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install import build_settings, last_report, op_cache, preflight
from dsenv.install.drift import find_drift
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.install.swap import discard, recover, swap
from dsenv.lock.model import Lock
from dsenv.runtime.hook import node_key
from dsenv.smoke.project import Project, read_project
from dsenv.smoke.proof import Proof, checks_digest
from dsenv.smoke.report import Report
from dsenv.smoke.runner import LocalRunner, scratch_folder
from dsenv.util.file_locks import exclusive_lock
from dsenv.util.files import remove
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
        preflight.check_folder(environment)
        machine = preflight.check_machine(self.lock, self.context.table, ignore_gpu=self.ignore_gpu)
        if self.cuda_home and not self.lock.request.cuda_home:
            raise InputError("bad-request", "This lock has its own toolkit, so --cuda-home does not apply.")
        if self._site_toolkit:
            preflight.check_site_toolkit(self.lock, self._site_toolkit)
        settings = build_settings.settings_for(environment, self.lock, self._site_toolkit)
        circumstances = f"{settings} {machine} {node_key()} {self.ignore_gpu} {self._project} {checks_digest()}"

        with exclusive_lock(environment.sibling("busy").prefix, str(environment.prefix), progress, remove=True):
            recover(environment)
            discard(environment.sibling("new"), progress)
            discard(environment.sibling("old"), progress)
            if self._may_repeat and (report := last_report.load(environment, circumstances, self.lock)):
                log.debug("decided: nothing has changed since the last smoke build, so its report is repeated")
                return report
            with reporting_full_disk(), cache.in_use(progress):
                report = self._install_and_prove(environment, settings)
            if report.passed:
                last_report.save(environment, circumstances, report)
            return report

    def _install_and_prove(self, environment: Environment, settings: dict[str, str]) -> Report:
        if not environment.is_installed:
            self._install(environment, environment, settings)
        elif self._is_current(environment, settings):
            log.debug("decided: the environment is already what the lock says")
        else:
            return self._replace(environment, settings)
        return self._prove(environment)

    def _replace(self, environment: Environment, settings: dict[str, str]) -> Report:
        """Install and prove a new environment beside this one, and swap them if it passes."""
        preflight.check_replaceable(environment)
        staged = environment.sibling("new")
        log.debug("decided: build the replacement at %s", staged.prefix)
        try:
            self._install(staged, environment, settings)
            report = replace(self._prove(staged), prefix=environment.prefix)
            if report.failed:
                return replace(report, kept_previous=True)
            build_settings.rewrite_paths(staged, environment)
            for built in staged.extensions.iterdir():  # they name the staging folder, and are linked anew
                remove(built)
            swap(staged, environment, self.context.progress)
            return report
        finally:
            discard(staged, self.context.progress)

    def _install(self, staged: Environment, final: Environment, settings: dict[str, str]) -> None:
        from dsenv.install.installer import Installer

        Installer(self.lock, self.source, self.context.progress, staged, final).install(settings)
        op_cache.copy_to_environment(staged, self.lock)

    def _prove(self, environment: Environment) -> Report:
        environment.note_project(self.source.base)
        if not self.smoke:
            return Report(prefix=environment.prefix, stack=self.lock.stack)
        environment.forget_last_report()
        targets = [gpu.capability for gpu in self.lock.target.gpus]
        with scratch_folder() as scratch:
            proof = Proof(self.context, environment.prefix, self.lock, self._project, LocalRunner(scratch))
            build = proof.build_ops(targets, fresh=False, keep=True, use_gpu=not self.ignore_gpu)
            if not build.failed_output:
                op_cache.copy_to_cache(environment, self.lock)
            return proof.run(build, targets)

    @cached_property
    def _project(self) -> Project:
        return read_project(self.lock, self.source.base)

    def _is_current(self, environment: Environment, settings: dict[str, str]) -> bool:
        """Return whether the environment was made from this lock, here, by this dsenv, and has not changed since."""
        stored = build_settings.read_settings(environment)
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
