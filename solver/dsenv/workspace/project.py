"""Change a project's files, its lock and its environment together: all three, or none."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dsenv import api
from dsenv.context import Context
from dsenv.errors import InputError, NoFitError
from dsenv.install.create import Creator
from dsenv.install.generations import Generations
from dsenv.install.origin import Origin, read_origin
from dsenv.install.package_source import PackageSource
from dsenv.install.pick import pick_environment
from dsenv.lock.check import why_stale
from dsenv.lock.manifest_fit import manifest_of
from dsenv.lock.model import Locks
from dsenv.lock.read import read_locks
from dsenv.lock.write import dump_locks
from dsenv.resolve.environments import Upgrade
from dsenv.smoke.report import Report
from dsenv.util.file_locks import exclusive_lock_on_all_nodes
from dsenv.workspace.editor import Editor
from dsenv.workspace.solving import solve_over, warn_if_behind
from dsenv.workspace.wishes import Flags


@dataclass(frozen=True)
class Outcome:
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

    def change(self, edit: Callable[[Editor], None], *, dry_run: bool = False, install: bool = True) -> Outcome:
        """Edit, solve, install and prove. The files are written only just before the environment is switched."""
        if not self.lock_file.exists() and not manifest_of(self.lock_file):
            message = f"There is no manifest here, and no lock at {self.lock_file}."
            raise InputError("file-not-found", message, "Start a project with `dsenv init`.")
        with self._reserved():
            before = self._read_locks()
            editor = Editor(self.lock_file, manifest_of(self.lock_file), before)
            editor.drafts.read(self.lock_file)
            edit(editor)
            with editor.drafts.all_or_nothing():
                outcome = self._apply(editor, before, dry_run=dry_run, install=install)
            if dry_run or (outcome.report and outcome.report.failed):
                editor.drafts.restore()
            return outcome

    def sync(self) -> Outcome:
        """Solve if the lock is behind its inputs, and then make the environment match the lock."""
        before = self._read_locks()
        if not before or why_stale(self.lock_file, before, self.context.table):
            return self.change(lambda editor: None)
        report = self._creator(self.context, before).create(self.generations, commit=lambda: None)
        return Outcome(before, before, (), api.diagnosed(self.context, report))

    def _read_locks(self) -> Locks:
        return read_locks(self.lock_file) if self.lock_file.exists() else {}

    @contextmanager
    def _reserved(self) -> Iterator[None]:
        """Of two changes at once, the second starts from the result of the first."""
        busy = self.lock_file.with_name(f".{self.lock_file.name}.dsenv-busy")
        with exclusive_lock_on_all_nodes(busy, str(self.lock_file), self.context.progress):
            yield

    def _apply(self, editor: Editor, before: Locks, *, dry_run: bool, install: bool) -> Outcome:
        drafts = editor.drafts
        if _installs_an_edited_folder(editor, before):
            drafts.save()
        context = replace(self.context, drafts=drafts.texts)
        manifest, previous = editor.manifest, before
        if not manifest:
            previous = {name: replace(before[name], request=request) for name, request in editor.requests.items()}
        locks = solve_over(context, previous, manifest, Flags(), editor.base, Upgrade())
        outcome = Outcome(before, locks, tuple(editor.notes))
        self.announce(before, locks)
        if manifest:
            warn_if_behind(context, locks, manifest)
        if dry_run:
            return outcome
        drafts.write(self.lock_file, dump_locks(locks))
        creator = self._creator_if_it_fits(context, locks) if install else None
        if creator is None:
            drafts.save()
            return outcome
        return replace(outcome, report=api.diagnosed(context, creator.create(self.generations, commit=drafts.save)))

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
        current = self.generations.current
        origin = (read_origin(current) if current else None) or Origin()
        ignore_gpu = self.ignore_gpu or origin.ignore_gpu
        lock = pick_environment(context, locks, str(self.lock_file), self.env, self.generations, ignore_gpu=ignore_gpu)
        base = self.lock_file.resolve().parent
        source = PackageSource(api.with_addresses_of(lock, base, context).downloads, base)
        cuda_home = origin.cuda_home if lock.request.cuda_home else ""
        return Creator(context, lock, source, cuda_home, self.smoke, ignore_gpu, os.path.abspath(self.lock_file))


def _installs_an_edited_folder(editor: Editor, before: Locks) -> bool:
    """With `-e .`, uv and the build read the project's files themselves. So those cannot stay drafts."""
    folders = {(editor.base / one.path).resolve() for lock in before.values() for one in lock.direct if one.path}
    return any(path.parent in folders and path.name == "pyproject.toml" for path in editor.drafts.texts)
