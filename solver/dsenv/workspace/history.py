"""`dsenv rollback`: undo the last change whole, in the user's files, the lock and the environment."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from dsenv.errors import InputError, NoFitError
from dsenv.install.environment import Environment
from dsenv.install.generations.folder import Generations
from dsenv.install.place import former_place, lock_file_of
from dsenv.install.state import read_origin
from dsenv.lock.copies import keep_copy
from dsenv.lock.file import LockFile
from dsenv.lock.format.read import read_lock
from dsenv.lock.model import Lock
from dsenv.util.files import text_digest, write_privately
from dsenv.util.progress import Progress
from dsenv.util.signals import uninterrupted
from dsenv.util.text import read_text
from dsenv.workspace.edit.drafts import Drafts
from dsenv.workspace.edit.lists import shown
from dsenv.workspace.edit.patches import Hunk, hunks_between, undone


@dataclass(frozen=True)
class Edit:
    path: str  # from the lock's folder
    hunks: list[Hunk]
    is_new: bool  # it made the file


@dataclass(frozen=True)
class LastChange:
    """What a rollback does. Generations are known by their names."""

    returns_to: str
    lock_text: str  # "" leaves the lock as it is
    lock_after: str  # a hash of the lock that the change ended in, or "" if that is not known
    edits: list[Edit] = field(default_factory=list)  # the earliest first
    led_to: str = ""  # the generation that the change ended in. It is `returns_to` if nothing was installed.
    is_rollback: bool = False


@dataclass(frozen=True)
class RolledBack:
    left: Lock
    restored: Lock
    files: list[Path]  # that were written


@dataclass(frozen=True)
class History:
    generations: Generations

    def record(self, drafts: Drafts, file: LockFile, before: Environment | None) -> None:
        """Note the edits of a change that has just been made, when `before` was the current generation."""
        current = self.generations.current
        if before == self.generations.whole:  # of format 1. If it was replaced, it has become a generation.
            before = self.generations.previous
        if not before or not current or former_place(self.generations, current):
            return
        last, text, edits = self._saved(), file.text, _edits_in(drafts, file.path.resolve().parent)
        is_waiting = last and last.returns_to == last.led_to == before.prefix.name and not last.is_rollback
        if last and is_waiting and last.lock_after == text_digest(text):  # edits with --no-sync are of this change
            text, edits = last.lock_text, [*last.edits, *edits]
        if edits or before != current:
            after = text_digest(read_text(file.path, "lock"))
            self._save(LastChange(before.prefix.name, text, after, edits, current.prefix.name))

    def roll_back(self, progress: Progress) -> RolledBack:
        """Undo the last change. That is itself a change, so a second rollback undoes the first."""
        generations = self.generations
        if former := former_place(generations, generations.require_current()):
            message = f"The environment was made as {former}, and has no earlier state here."
            raise NoFitError("nothing-to-roll-back", message, "Run `dsenv sync`.")
        lock_file = lock_file_of(generations, generations.require_current())
        with ExitStack() as held:
            if lock_file and lock_file.is_file():
                held.enter_context(LockFile.reserved(lock_file, progress))
            held.enter_context(generations.reserved(progress))
            left = generations.require_current()
            last = self._last_change(left)
            restored = left if last.returns_to == left.prefix.name else generations.previous
            assert restored
            if not lock_file or not lock_file.is_file() or lock_file_of(generations, restored) != lock_file:
                generations.switch_to(restored, progress)
                return RolledBack(read_lock(left.lock), read_lock(restored.lock), [])
            files = self._undo(last, lock_file, left, restored, progress)
        return RolledBack(read_lock(left.lock), read_lock(restored.lock), files)

    def _undo(
        self, last: LastChange, lock_file: Path, left: Environment, restored: Environment, progress: Progress
    ) -> list[Path]:
        base = lock_file.resolve().parent
        drafts = _without(last.edits, base)
        text = read_text(lock_file, "lock")
        if last.lock_after not in ("", text_digest(text)) and text != last.lock_text:
            message = f"{shown(lock_file)} has changed since the last change of the environment. Nothing was changed."
            raise InputError("file-changed", message, "Restore the lock that you want, and run `dsenv create`.")
        after, edits = text_digest(last.lock_text or text), _edits_in(drafts, base)
        redo = LastChange(left.prefix.name, text, after, edits, restored.prefix.name, is_rollback=True)
        if last.lock_text:
            drafts.write(lock_file, last.lock_text)

        @contextmanager
        def commit() -> Iterator[None]:
            with drafts.saving():
                self._save(redo)
                keep_copy(lock_file, drafts.read(lock_file))
                yield

        if restored == left:
            with uninterrupted(), commit():
                pass
        else:
            self.generations.switch_to(restored, progress, commit)
        return list(drafts.texts)

    def _last_change(self, current: Environment) -> LastChange:
        """What `create` and `fix` change is not noted: they edit no file of the user's."""
        last, previous = self._saved(), self.generations.previous
        names = (current.prefix.name, previous.prefix.name if previous else "")
        if last and last.led_to == names[0] and last.returns_to in names:
            return last
        if last and last.led_to == last.returns_to == names[1] and not last.is_rollback:  # it was installed later
            return last
        if previous is None:
            message = f"{self.generations.prefix} has no earlier state to go back to."
            raise NoFitError("nothing-to-roll-back", message, "Restore an earlier lock, and run `dsenv create`.")
        origin = read_origin(current)
        after = text_digest(origin.lock_text) if origin and origin.lock_text else ""
        return LastChange(previous.prefix.name, _lock_text_of(previous), after)

    @property
    def _path(self) -> Path:
        return self.generations.folder / "last-change.json"

    def _save(self, change: LastChange) -> None:
        write_privately(self._path, json.dumps(asdict(change)))

    def _saved(self) -> LastChange | None:
        try:
            data = json.loads(self._path.read_text(encoding="utf-8"))
            edits = [
                Edit(edit["path"], [Hunk(**hunk) for hunk in edit["hunks"]], edit["is_new"]) for edit in data["edits"]
            ]
            return LastChange(**data | {"edits": edits})
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None


def _lock_text_of(generation: Environment) -> str:
    """Return the lock's file as it was when the generation was put to use, or "" if that is not known."""
    origin = read_origin(generation)
    if origin and (origin.lock_text or origin.env):
        return origin.lock_text
    return generation.lock.read_text(encoding="utf-8")


def _edits_in(drafts: Drafts, base: Path) -> list[Edit]:
    return [
        Edit(os.path.relpath(path, base), hunks_between(old or "", new), is_new=old is None)
        for path, old, new in drafts.changes()
    ]


def _without(edits: list[Edit], base: Path) -> Drafts:
    """Return drafts of the files as they would be without these edits."""
    drafts = Drafts()
    for edit in reversed(edits):
        path = base / edit.path
        text = undone(drafts.read(path), edit.hunks)
        if text is None:
            message = f"The lines that dsenv last edited in {shown(path)} have changed since. Nothing was changed."
            raise InputError("file-changed", message, "Edit the file as you want it. `dsenv run` then follows it.")
        drafts.write(path, text)
        if edit.is_new and not text:
            drafts.remove(path)
    return drafts
