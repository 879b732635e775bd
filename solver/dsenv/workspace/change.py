"""Change a project's files, its lock and its environment together: all three, or none."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsenv import api
from dsenv.context import Context
from dsenv.errors import InputError, NoFitError
from dsenv.install.create import Creator
from dsenv.install.generations.folder import Generations
from dsenv.install.package_source import PackageSource
from dsenv.install.pick import pick_environment
from dsenv.install.state import Origin, read_origin
from dsenv.lock.check.manifest import manifest_of
from dsenv.lock.check.whole import why_stale
from dsenv.lock.file import LockFile
from dsenv.lock.format.read import read_lock, read_locks
from dsenv.lock.format.write import dump_lock
from dsenv.lock.model import Locks
from dsenv.lock.sources import SOURCE_CHANGED
from dsenv.metadata.source_package import read_source_package
from dsenv.proof.report import Report
from dsenv.resolve.environments import Upgrade
from dsenv.util.signals import uninterrupted
from dsenv.workspace.edit.editor import Editor
from dsenv.workspace.environment_requests import Flags
from dsenv.workspace.history import History
from dsenv.workspace.solving import solve_over, warn_if_behind


@dataclass(frozen=True)
class ChangeOutcome:
    before: Locks
    locks: Locks
    notes: tuple[str, ...]  # what was edited
    report: Report | None = None  # None if the environment was left alone


@dataclass(frozen=True)
class Project:
    context: Context
    lock_file: Path
    generations: Generations
    env: str | None = None
    smoke: bool = True
    ignore_gpu: bool = False
    # It is given the locks before and after a solve, ahead of an installation that may be long.
    announce: Callable[[Locks, Locks], None] = lambda before, after: None

    @property
    def exists(self) -> bool:
        return self._has_lock or bool(manifest_of(self.lock_file))

    @property
    def _has_lock(self) -> bool:
        return self.lock_file.exists() and bool(self.lock_file.stat().st_size)

    def change(
        self,
        edit: Callable[[Editor], None],
        *,
        dry_run: bool = False,
        install: bool = True,
        moving: Collection[str] = (),
    ) -> ChangeOutcome:
        """Edit, solve, install and prove. The files are written only as the environment is switched.

        `moving` names the packages, indexes and channels that may change their source.
        """
        if not self.exists:
            message = f"There is no manifest here, and no lock at {self.lock_file}."
            raise InputError("file-not-found", message, "Start with `dsenv lock`, or with `dsenv init`.")
        with LockFile.reserved(self.lock_file, self.context.progress) as file:
            before = file.locks()
            editor = Editor(self.lock_file, manifest_of(self.lock_file), before, self.env or self._origin.env, moving)
            edit(editor)
            editor.keep_input_files()
            context = replace(self.context, drafts=editor.drafts.texts)
            outcome = ChangeOutcome(before, self._solve(context, editor, before, moving), tuple(editor.notes))
            if dry_run:
                return outcome
            return replace(outcome, report=self._apply(context, editor, file, outcome.locks, install=install))

    def sync(self, *, may_solve: bool = True) -> ChangeOutcome:
        """Solve if the lock is behind its inputs, and then make the environment match the lock."""
        before = read_locks(self.lock_file) if self._has_lock else {}
        why = why_stale(self.lock_file, before, self.context.table) if before else "it has not been solved yet"
        if why and not may_solve:
            raise NoFitError("stale-lock", f"{self.lock_file} is behind its inputs: {why}.", "Run `dsenv lock`.")
        if why:
            return self.change(lambda editor: None)
        creator = self._creator(self.context, before)
        if current := self.generations.current:
            with suppress(InputError):  # its copy of the lock is damaged
                if dump_lock(installed := read_lock(current.lock)) != dump_lock(creator.lock):
                    self.announce({creator.lock.name: installed}, {creator.lock.name: creator.lock})
        report = creator.create(self.generations, commit=nullcontext)
        return ChangeOutcome(before, before, (), api.diagnosed(self.context, report))

    def _solve(self, context: Context, editor: Editor, before: Locks, moving: Collection[str]) -> Locks:
        manifest, previous = editor.lists.manifest, before
        if not manifest:
            previous = {name: replace(before[name], request=request) for name, request in editor.lists.requests.items()}
        locks = solve_over(context, previous, manifest, Flags(), editor.base, Upgrade(change_source=moving))
        for wanted in editor.ranges:
            _require_range(wanted, locks, editor.base)
        for name in editor.must_be_locked:
            _require_locked(name, locks)
        self.announce(before, locks)
        if manifest:
            warn_if_behind(context, locks, manifest)
        return locks

    def _apply(self, context: Context, editor: Editor, file: LockFile, locks: Locks, *, install: bool) -> Report | None:
        before = self.generations.current

        @contextmanager
        def commit() -> Iterator[None]:
            file.check(locks)
            with editor.drafts.saving(), file.writing(locks):
                yield
                History(self.generations).record(editor.drafts, file, before)

        creator = self._creator_if_it_fits(context, locks) if install else None
        if creator is None:
            with uninterrupted(), commit():
                return None
        return api.diagnosed(context, creator.create(self.generations, commit))

    @property
    def _origin(self) -> Origin:
        current = self.generations.current
        return (read_origin(current) if current else None) or Origin()

    def _creator_if_it_fits(self, context: Context, locks: Locks) -> Creator | None:
        """A project for other machines, which has no environment here, is only locked."""
        try:
            creator = self._creator(context, locks)
            creator.check(self.generations)
        except NoFitError as error:
            if error.code != "wrong-machine" or self.generations.current or self.env:
                raise
            context.progress.warn("The lock is for other machines, so no environment is made here.")
            return None
        return creator

    def _creator(self, context: Context, locks: Locks) -> Creator:
        """The environment is updated with the options that it was created with."""
        origin = self._origin
        ignore_gpu = self.ignore_gpu or origin.ignore_gpu
        lock = pick_environment(context, locks, str(self.lock_file), self.env, self.generations, ignore_gpu=ignore_gpu)
        base = self.lock_file.resolve().parent
        source = PackageSource(api.with_addresses_of(lock, base, context).downloads, base)
        cuda_home = origin.cuda_home if lock.request.cuda_home else ""
        path = os.path.abspath(self.lock_file)
        return Creator(context, lock, source, cuda_home, self.smoke, ignore_gpu, path, keeps_packages=True)


def _require_locked(name: str, locks: Locks) -> None:
    packages = [package for lock in locks.values() for package in (*lock.python_packages, *lock.conda)]
    if not any(canonicalize_name(package.name) == name for package in packages):
        message = f"Your files have {name}, but in a way that no environment takes. Nothing was changed."
        raise InputError("not-locked", message, "Its entry may be optional, or have a marker. Edit that.")


def _require_range(wanted: Requirement, locks: Locks, base: Path) -> None:
    """Refuse a range that the package at its own address does not meet."""
    for lock in locks.values():
        for package in lock.direct:
            if package.name != wanted.name:
                continue
            version = package.version or (read_source_package(base / package.path).version if package.path else "")
            if version[:1].isdigit() and not wanted.specifier.contains(version, prereleases=True):
                message = f"You take {wanted.name} from {package.source}, which has {version}. Nothing was changed."
                hint = (
                    f"To take {wanted.name}{wanted.specifier} from an index, pass --change-source {wanted.name}. "
                    "If [tool.uv.sources] has its address, remove that first."
                )
                raise NoFitError(SOURCE_CHANGED, message, hint)
