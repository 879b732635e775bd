"""Install exactly a lock, and prove it."""

from __future__ import annotations

import hashlib
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from dsenv.errors import InputError
from dsenv.files import cache_dir
from dsenv.lock.model import Lock
from dsenv.lock.write import dump_lock
from dsenv.prefix import preflight, toolchain
from dsenv.prefix.drift import find_drift
from dsenv.prefix.fetch import Remote, download, missing_files, remote_files, stored_name
from dsenv.prefix.layout import INSTALLED, Prefix
from dsenv.prefix.swap import beside, exclusively, recover, swap
from dsenv.prefix.wheels import Wheels
from dsenv.progress import Progress
from dsenv.smoke.report import Report
from dsenv.smoke.run import smoke_build
from dsenv.sources import conda
from dsenv.sources.store import Store
from dsenv.table.model import Table


@dataclass(frozen=True, kw_only=True)
class Creation:
    lock: Lock
    base: Path  # where the lock's relative paths start
    store: Store
    table: Table
    progress: Progress
    cuda_home: str = ""
    smoke: bool = True
    ignore_gpu: bool = False

    def create(self, prefix: Prefix) -> Report:
        """An environment that is already there keeps working until its successor has passed."""
        preflight.check_folder(prefix)
        preflight.check_machine(self.lock, self.table, ignore_gpu=self.ignore_gpu)
        if self.cuda_home and not self.lock.request.cuda_home:
            raise InputError("bad-request", "This lock has its own toolkit, so --cuda-home does not apply.")
        if self._toolkit:
            preflight.check_site_toolkit(self.lock, self._toolkit)
        with exclusively(prefix, self.progress):
            recover(prefix)
            staged = beside(prefix, "new")
            for leftover in (staged, beside(prefix, "old")):
                leftover.remove()
            if self._is_current(prefix):
                return self._prove(prefix)
            self._fetch(prefix)
            if not prefix.is_installed:
                self._install(prefix, prefix)
                return self._prove(prefix)
            try:
                self._install(staged, prefix)
                report = self._prove(staged)
                if report.failed:
                    return replace(report, prefix=prefix.root, kept_previous=True)
                toolchain.repoint(staged, prefix)
                for cache in (staged.own / "extensions").iterdir():  # its build files name the staging folder
                    shutil.rmtree(cache)
                swap(staged, prefix)
                return replace(report, prefix=prefix.root)
            finally:
                staged.remove()

    @property
    def _toolkit(self) -> str:
        return (self.cuda_home or self.lock.request.cuda_home) if self.lock.stack.cuda else ""

    @property
    def _identity(self) -> str:
        return hashlib.sha256((dump_lock(self.lock) + self._toolkit).encode()).hexdigest()

    def _is_current(self, prefix: Prefix) -> bool:
        settings = prefix.own / "settings"
        if not prefix.is_installed or not settings.exists() or f"identity={self._identity}" not in settings.read_text():
            return False
        # A moved environment still names its old place, and a local folder's content is not in the lock.
        activate = prefix.root / "bin/activate"
        in_place = activate.exists() and f"{prefix.python} " in activate.read_text()
        if not in_place or any(entry.path and not entry.editable and not entry.sha256 for entry in self.lock.direct):
            return False
        drift = find_drift(prefix, self.lock)
        if differences := [*drift.changed, *(f"{name} was added" for name in drift.added)]:
            self.progress.warn(
                f"The environment has drifted from the lock, so it is made anew: {'; '.join(differences[:5])}."
            )
        return not differences

    def _fetch(self, prefix: Prefix) -> None:
        missing = missing_files(self.store, self.lock, self.progress)
        self._check_space(prefix, missing)
        download(self.store, missing, self.progress)
        for entry in self.lock.direct:
            Wheels(prefix, self.lock, self.store, self.base).path(entry)

    def _check_space(self, prefix: Prefix, missing: list[Remote]) -> None:
        paths = (self.store.path(stored_name(file), file.sha256) for file in remote_files(self.lock))
        new, had = sum(remote.size for remote in missing), sum(path.stat().st_size for path in paths if path.exists())
        cache, parent = cache_dir(), prefix.root.parent
        cache.mkdir(parents=True, exist_ok=True)
        # On the cache's filesystem, an environment is hard links to what is unpacked there.
        copied = 0 if cache.stat().st_dev == parent.stat().st_dev else new + had
        preflight.check_space([(cache, new * (1 + preflight.UNPACKED)), (parent, copied * preflight.UNPACKED)])

    def _install(self, place: Prefix, final: Prefix) -> None:
        lock, step, site = self.lock, self.progress.step, self.store.http.site
        place.claim()
        with step("Installing conda packages", len(lock.conda)) as advance:
            archives = [(self.store.path(file.file, file.sha256), site.channel(file.channel)) for file in lock.conda]
            conda.link(archives, place.root, final.root, advance)
        toolchain.write_settings(place, lock, self._identity, self._toolkit)
        wheels = Wheels(place, lock, self.store, self.base)
        # Built before any wheel is there, a package sees its locked tools and nothing else.
        early = [recipe for recipe in lock.recipes if not recipe.with_environment]
        wheels.build_all(early, self.progress)
        with step(f"Installing {sum(package.is_wheel for package in lock.python_packages)} wheels"):
            wheels.install_locked()
        toolchain.link_cuda(place, lock, self._toolkit)
        wheels.build_all([recipe for recipe in lock.recipes if recipe.with_environment], self.progress)
        place.lock.write_text(dump_lock(lock), encoding="utf-8")
        place.mark(INSTALLED)

    def _prove(self, prefix: Prefix) -> Report:
        if not self.smoke:
            return Report(prefix=prefix.root, stack=self.lock.stack)
        return smoke_build(prefix, self.lock, self.table, self.progress, fresh=False, use_gpu=not self.ignore_gpu)
