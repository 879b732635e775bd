"""Install exactly a lock, and prove it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

from dsenv.errors import InputError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install import last_report as proof
from dsenv.install import op_cache as reuse
from dsenv.install import preflight, toolchain
from dsenv.install.drift import find_drift
from dsenv.install.environment import Prefix
from dsenv.install.package_source import Supply
from dsenv.install.swap import beside, discard, recover, swap
from dsenv.lock.model import Lock
from dsenv.lock.write import dump_lock
from dsenv.runtime.hook import node_key
from dsenv.smoke.report import Report
from dsenv.table.model import Table
from dsenv.util.file_locks import exclusive_lock
from dsenv.util.files import remove
from dsenv.util.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Creation:
    lock: Lock
    supply: Supply
    table: Table
    progress: Progress
    cuda_home: str = ""
    smoke: bool = True
    ignore_gpu: bool = False

    def create(self, prefix: Prefix) -> Report:
        """An environment that is already there keeps working until its successor has passed."""
        preflight.check_folder(prefix)
        machine = preflight.check_machine(self.lock, self.table, ignore_gpu=self.ignore_gpu)
        if self.cuda_home and not self.lock.request.cuda_home:
            raise InputError("bad-request", "This lock has its own toolkit, so --cuda-home does not apply.")
        if self._toolkit:
            preflight.check_site_toolkit(self.lock, self._toolkit)
        circumstances = f"{self._identity} {machine} {node_key()} {self.ignore_gpu}"
        with exclusive_lock(beside(prefix, "busy").root, str(prefix.root), self.progress, remove=True):
            recover(prefix)
            for leftover in ("new", "old"):
                discard(beside(prefix, leftover), self.progress)
            if self.smoke and self._is_self_contained and (earlier := proof.recall(prefix, circumstances, self.lock)):
                return earlier
            with reporting_full_disk(), cache.in_use(self.progress):
                report = self._bring_up(prefix)
            if report.passed:
                proof.remember(prefix, circumstances, report)
            return report

    def _bring_up(self, prefix: Prefix) -> Report:
        if self._is_current(prefix):
            return self._prove(prefix)
        if not prefix.is_installed:
            return self._make(prefix, prefix)
        preflight.check_replaceable(prefix)
        staged = beside(prefix, "new")
        try:
            report = self._make(staged, prefix)
            if report.failed:
                return replace(report, prefix=prefix.root, kept_previous=True)
            toolchain.repoint(staged, prefix)
            for built in (staged.own / "extensions").iterdir():  # they name the staging folder, and are linked anew
                remove(built)
            swap(staged, prefix, self.progress)
            return replace(report, prefix=prefix.root)
        finally:
            discard(staged, self.progress)

    @property
    def _toolkit(self) -> str:
        return (self.cuda_home or self.lock.request.cuda_home) if self.lock.stack.cuda else ""

    @property
    def _identity(self) -> str:
        return hashlib.sha256((dump_lock(self.lock) + self._toolkit).encode()).hexdigest()

    @property
    def _copies_a_folder(self) -> bool:
        """A folder's content is not in the lock."""
        return any(entry.path and not entry.editable and not entry.sha256 for entry in self.lock.direct)

    @property
    def _is_self_contained(self) -> bool:
        """Whether the lock and the environment's own files settle the smoke build's result."""
        edited = any(entry.editable and entry.name == "deepspeed" for entry in self.lock.direct)
        return not (self._toolkit or self._copies_a_folder or edited)

    def _is_current(self, prefix: Prefix) -> bool:
        settings = prefix.own / "settings"
        if not prefix.is_installed or not settings.exists() or f"identity={self._identity}" not in settings.read_text():
            return False
        activate = prefix.root / "bin/activate"
        moved = not activate.exists() or f"{prefix.python} " not in activate.read_text()
        if moved or self._copies_a_folder:
            return False
        drift = find_drift(prefix, self.lock)
        if differences := [*drift.changed, *(f"{name} was added" for name in drift.added)]:
            self.progress.warn(
                f"The environment has drifted from the lock, so it is made anew: {'; '.join(differences[:5])}."
            )
        return not differences

    def _make(self, place: Prefix, final: Prefix) -> Report:
        from dsenv.install.installation import Installation

        installation = Installation(self.lock, self.supply, self.progress, place, final)
        installation.run(self._identity, self._toolkit)
        reuse.lend(place, self.lock)
        return installation.finish(lambda: self._prove(place))

    def _prove(self, prefix: Prefix) -> Report:
        from dsenv.smoke.run import smoke_build

        if not self.smoke:
            return Report(prefix=prefix.root, stack=self.lock.stack)
        prefix.forget_proof()
        report = smoke_build(
            prefix.root, self.lock, self.table, self.progress, fresh=False, keep=True, use_gpu=not self.ignore_gpu
        )
        if report.passed:
            reuse.collect(prefix, self.lock)
        return report
