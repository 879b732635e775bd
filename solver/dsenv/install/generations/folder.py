"""The folder that a user names with -p. It holds generations of the environment, and shows one of them.

    .dsenv/bin -> .generations/current/bin
    .dsenv/.generations/current -> 00002
    .dsenv/.generations/00002/bin/python

No package changes in a generation once it has been in use. A switch is one rename of the link `current`. All names have
one length, so that a copy's paths can be replaced even inside binaries.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from dsenv.errors import InputError
from dsenv.inputs.folders import all_files
from dsenv.inputs.root import PREFIX
from dsenv.install.environment import Environment
from dsenv.install.generations import jobs
from dsenv.install.generations.belongings import Belongings
from dsenv.install.generations.migrate import OF_FORMAT_1, recover, swap
from dsenv.install.toolkit.build_settings import made_as, read_settings
from dsenv.model.arguments import as_path
from dsenv.runtime.settings import GENERATIONS
from dsenv.util.file_locks import exclusive_lock_on_all_nodes
from dsenv.util.files import MARKER, expand_home, remove
from dsenv.util.log import log
from dsenv.util.progress import Progress
from dsenv.util.signals import uninterrupted

CURRENT = "current"
_LINK = "link"
# Writes the files that go with a switch, and puts them back if the block that it opens fails.
Commit = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Generations:
    prefix: Path
    link: Path | None = field(default=None, compare=False)  # a project's .dsenv, if that leads here

    @classmethod
    def at(cls, path: str | Path) -> Generations:
        named = Path(expand_home(as_path("prefix", path)))
        link = named.parent.resolve() / PREFIX if named.name == PREFIX and named.is_symlink() else None
        return cls(Environment.at(named).home, link)

    @property
    def named(self) -> Path:
        """The path that the user knows it by."""
        return self.link or self.prefix

    def note_link(self) -> None:
        """Note which link is the project's own. A rename keeps its inode, and a copy has another."""
        if self.link:
            with suppress(OSError):
                (self.folder / _LINK).write_text(str(self.link.lstat().st_ino))

    @property
    def is_link_a_copy(self) -> bool:
        note = self.folder / _LINK
        return bool(self.link and note.exists() and note.read_text() != str(self.link.lstat().st_ino))

    @property
    def whole(self) -> Environment:
        """The folder itself. In format 1, that is the environment."""
        return Environment(self.prefix)

    @property
    def folder(self) -> Path:
        return self.prefix / GENERATIONS

    @property
    def is_format_1(self) -> bool:
        return self.whole.is_installed and not (self.folder / CURRENT).is_symlink()

    @property
    def current(self) -> Environment | None:
        if not self.whole.is_installed:
            return None
        return self.whole if self.is_format_1 else self._installed(os.readlink(self.folder / CURRENT))

    @property
    def previous(self) -> Environment | None:
        """The generation that the current one has replaced. One from before it was moved is of no use."""
        current = self.current
        if current is None or not current.predecessor.exists():
            return None
        previous = self._installed(current.predecessor.read_text("ascii", "replace"))
        if not previous or made_as(previous) != self.prefix:
            return None
        return previous if previous.project == current.project or previous.project.exists() else None

    def _installed(self, name: str) -> Environment | None:
        generation = Environment(self.folder / name)
        is_there = name.isdecimal() and not generation.prefix.is_symlink()
        return generation if is_there and generation.is_installed else None

    def require_current(self) -> Environment:
        recover(self.whole)
        current = self.current
        if current and current.settings.exists() and not read_settings(current):
            raise InputError("bad-environment", f"{current.settings} is damaged.", "`dsenv create` makes it anew.")
        if current:
            return current
        problem = "was not finished" if self.whole.is_ours else "is not a dsenv environment"
        hint = "Run `dsenv sync` or `dsenv create`, or name the environment with -p."
        raise InputError("no-environment", f"{self.prefix} {problem}.", hint)

    @contextmanager
    def reserved(self, progress: Progress) -> Iterator[None]:
        """Keep every other dsenv from changing the folder, and clear up what a crash has left beside it."""
        with exclusive_lock_on_all_nodes(self.whole.sibling("busy").prefix, str(self.prefix), progress):
            recover(self.whole)
            _discard(self.whole.sibling("new"), progress)
            _discard(self.whole.sibling("old"), progress)
            yield

    @contextmanager
    def new(self, progress: Progress) -> Iterator[Environment]:
        """Yield the place for a new generation. It is removed again unless it becomes the current one."""
        folder_existed = self.prefix.exists()
        if self.current:
            self._remove_never_used(progress)
        elif not (self.folder / CURRENT).is_symlink():
            self._start()
        self.folder.mkdir(exist_ok=True)
        numbers = [int(name) for name in os.listdir(self.folder) if name.isdecimal()]
        generation = Environment(self.folder / f"{max(numbers, default=0) + 1:05}")
        try:
            generation.start_installing()
            yield generation
        finally:
            with suppress(OSError):
                if not self.whole.is_installed:
                    self._give_up(keep_folder=folder_existed)
                elif self.current != generation:
                    _discard(generation, progress)

    def _start(self) -> None:
        """Make the folder ours, and clear away the generations that a crash has left. The user's files stay."""
        self.prefix.mkdir(parents=True, exist_ok=True)
        (self.prefix / MARKER).touch()
        remove(self.folder)
        self.whole.set_state("installing")
        if not (self.prefix / ".gitignore").exists():
            (self.prefix / ".gitignore").write_text("*\n")

    def _give_up(self, *, keep_folder: bool) -> None:
        """Take back what `_start` and a first generation have added."""
        remove(self.folder)
        for path in self.prefix.iterdir():
            if _is_shown(path):
                path.unlink()
        if set(os.listdir(self.prefix)) <= {MARKER, ".gitignore"}:
            self.whole.remove(keep_folder=keep_folder)

    def switch_to(
        self, generation: Environment, progress: Progress, commit: Commit = nullcontext, *, with_packages: bool = True
    ) -> None:
        """Make the generation the current one. Then remove those that neither a job nor a rollback needs.

        The user's files go along, and `with_packages` the packages that were installed by hand.
        """
        before = self.current
        if before and (before == self.whole or before.prefix.name == OF_FORMAT_1):
            jobs.refuse_while_used(before)
        jobs.start_noting(generation)
        if before:
            Belongings(before).carry_to(generation, progress, with_packages=with_packages)
        with uninterrupted(), commit():
            if before:
                generation.predecessor.write_text(OF_FORMAT_1 if before == self.whole else before.prefix.name)
                with suppress(OSError):  # it may be damaged
                    Belongings(before).note_leaving()
            generation.left.unlink(missing_ok=True)
            if before == self.whole:
                self._leave_format_1(generation, progress)
            else:
                self._show(generation.prefix.name, progress)
        self.note_link()
        self._prune(progress)

    def _show(self, name: str, progress: Progress) -> None:
        """The links at the top come first, and lead nowhere until the switch."""
        shown = {entry for entry in os.listdir(self.folder / name) if entry not in (MARKER, ".gitignore")}
        for entry in sorted(shown):
            if not _is_shown(self.prefix / entry):
                self._make_room(entry, Environment(self.folder / name), progress)
                (self.prefix / entry).symlink_to(f"{GENERATIONS}/{CURRENT}/{entry}")
        draft = self.folder / "next"
        draft.unlink(missing_ok=True)
        draft.symlink_to(name)
        draft.replace(self.folder / CURRENT)
        if not self.whole.is_installed:
            self.whole.set_state("installed")
        for path in self.prefix.iterdir():
            if path.name not in shown and _is_shown(path):
                path.unlink()

    def _make_room(self, entry: str, generation: Environment, progress: Progress) -> None:
        """Move into the generation what the user has at the top under the name of one of its folders."""
        path = self.prefix / entry
        if os.path.lexists(path):
            inside = [f"{entry}/{name}" for name in all_files(path)] if path.is_dir() and not path.is_symlink() else []
            Belongings(self.whole).carry_files(inside or [entry], Belongings(generation), progress)
            remove(path)

    def _leave_format_1(self, generation: Environment, progress: Progress) -> None:
        """Exchange the whole folder for one with generations. The old environment becomes the first of them."""
        staged = Generations(self.whole.sibling("new").prefix)
        staged.whole.start_installing()
        (staged.prefix / ".gitignore").write_text("*\n")
        self.folder.rename(staged.folder)
        if not (staged.folder / CURRENT).is_symlink():  # `cp -L` has made a copy of it
            remove(staged.folder / CURRENT)
        staged._show(generation.prefix.name, progress)
        swap(staged.whole, self.whole).prefix.rename(self.folder / OF_FORMAT_1)

    def _others(self) -> list[Environment]:
        """Return the generations but the current one and the one before it."""
        kept = (self.current, self.previous)
        paths = [path for path in sorted(self.folder.glob("[0-9]*")) if not path.is_symlink()]
        return [Environment(path) for path in paths if Environment(path) not in kept]

    def _remove_never_used(self, progress: Progress) -> None:
        for generation in self._others():
            if not generation.jobs.exists():
                self._remove(generation, progress)

    def _prune(self, progress: Progress) -> None:
        for generation in self._others():
            if user := jobs.possible_user(generation):
                log.debug("decided: keep %s for %s", generation.prefix, user)
                continue
            self._rescue_from(generation, progress)
            self._remove(generation, progress)
            if generation.prefix.name.isdecimal():  # and not what an earlier removal has left
                with suppress(OSError):  # a notebook's kernel or a queued job may have stored the path
                    generation.prefix.symlink_to(CURRENT)

    def _rescue_from(self, generation: Environment, progress: Progress) -> None:
        """Give the current generation the files that a job wrote into this one after the switch."""
        current = self.current
        if not current or not generation.is_installed:
            return
        belongings = Belongings(generation)
        if generation.left.exists():
            files = list(filter(belongings.is_late, belongings.files()))
        else:  # nothing says when it was left, so the user's files may not have gone along
            files = [path for path in belongings.files() if not os.path.lexists(current.prefix / path)]
        belongings.carry_files(files, Belongings(current), progress)

    def _remove(self, generation: Environment, progress: Progress) -> None:
        if generation.is_ours:
            _discard(generation, progress)
        else:  # a crash fell before its marker was written, or after it was removed
            with suppress(OSError):
                remove(generation.prefix)


def _discard(leftover: Environment, progress: Progress) -> None:
    """Remove an environment. What cannot be removed, such as a file that a job has open on NFS, is moved aside."""
    try:
        leftover.remove()
    except OSError as error:
        waste = leftover.prefix.rename(leftover.prefix.with_suffix(f".dsenv-waste-{os.urandom(3).hex()}"))
        shutil.rmtree(waste, ignore_errors=True)
        if waste.exists():
            progress.warn(f"Part of an old environment could not be removed ({error.strerror}). It is in {waste}.")


def _is_shown(path: Path) -> bool:
    """Return whether this is one of the links at the top of the folder."""
    return path.is_symlink() and os.readlink(path).startswith(GENERATIONS)
