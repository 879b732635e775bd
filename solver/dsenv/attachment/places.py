"""Where an environment's hook and toolchain lie.

Both bear a hash of the environment's path in their names. Environments may then share a folder for toolchains, or the
user's site-packages, and a copy of an environment does not take the original's toolchain for its own.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dsenv.attachment.toolchain import code_folder
from dsenv.diagnose.live.environment import LiveEnvironment
from dsenv.errors import SurroundingsError
from dsenv.install.environment import Environment
from dsenv.util.files import text_digest, write_atomically

_HOOK_FILE = "0-dsenv-attached-{key}.pth"
_NOTE_FILE = ".dsenv-unfinished-{key}"
# Other Pythons may read this file too. A toolchain that was deleted by hand must not make every start complain.
_HOOK = (
    "# Written by `dsenv attach`. `dsenv detach` removes it, and the toolchain.\n"
    "# toolchain: {toolchain}\n"
    "import os, site, sys; os.path.realpath(sys.prefix) == {prefix!a} and os.path.isdir({code!a})"
    " and (site.addsitedir({code!a}) or __import__('_dsenv_attached').apply())\n"
)


@dataclass(frozen=True)
class Places:
    environment: LiveEnvironment

    @property
    def usual_folder(self) -> Path:
        return self._prefix / "dsenv-toolchain"

    def hook(self) -> Path:
        """Return the hook that is there, or else where it can be written."""
        hooks = [folder / _HOOK_FILE.format(key=self._key) for folder in (*self._own_folders, *self._user_folders)]
        for hook in sorted(hooks, key=lambda hook: not hook.exists()):
            if os.access(hook.parent, os.W_OK):
                return hook
        message = f"dsenv must add one file to the site-packages of {self.environment.python}, and cannot write there."
        hint = "Make a venv over it, with `python -m venv --system-site-packages`, and attach to that."
        raise SurroundingsError("permission-denied", message, hint)

    def hooks(self) -> list[Path]:
        """Return its hooks, with those that it has from before it was copied or moved."""
        own = [hook for folder in self._own_folders for hook in folder.glob(_HOOK_FILE.format(key="*"))]
        return own + [hook for folder in self._user_folders for hook in folder.glob(_HOOK_FILE.format(key=self._key))]

    def attached(self) -> Environment | None:
        """Return the toolchain that is in use."""
        for hook in self.hooks():
            if self._key not in hook.name:
                continue
            if found := re.search(r'(?m)^# toolchain: (".*")$', hook.read_text("utf-8", "replace")):
                return Environment(Path(json.loads(found[1])))
        return None

    def free_place(self, folder: Path, taken: Environment | None) -> Environment:
        """Return where to install. A toolchain stays in use until the next one is proven."""
        first, second = self._pair(folder, self._key)
        return second if first == taken else first

    def toolchains(self, folder: Path) -> list[Environment]:
        """Return all that may be left of its toolchains. Another environment's may lie in the same folders."""
        places = [*self._pair(folder, self._key), *self._pair(self.usual_folder, self._key)]
        for hook in self.hooks():  # a copy of an environment has the original's hook, and a copy of its toolchain
            places += self._pair(self.usual_folder, hook.stem.rpartition("-")[2])
        for note in self.notes():
            places += self._pair(Path(note.read_text(encoding="utf-8")), self._key)
        return places

    def notes(self) -> list[Path]:
        """Return the notes of where a killed `attach` was installing."""
        notes = [folder / _NOTE_FILE.format(key=self._key) for folder in (*self._own_folders, *self._user_folders)]
        return [note for note in notes if note.exists()]

    @contextlib.contextmanager
    def noting(self, hook: Path, folder: Path) -> Iterator[None]:
        """Leave word of `folder` for as long as a toolchain there may have no hook."""
        note = hook.with_name(_NOTE_FILE.format(key=self._key))
        write_atomically(note, str(folder))
        try:
            yield
        finally:
            note.unlink()

    def point_at(self, hook: Path, place: Environment | None) -> None:
        if place:
            toolchain, code = json.dumps(str(place.prefix)), str(code_folder(place))
            write_atomically(hook, _HOOK.format(toolchain=toolchain, prefix=str(self._prefix), code=code))
        else:
            hook.unlink(missing_ok=True)

    def remove(self, place: Environment) -> None:
        place.remove()
        with contextlib.suppress(OSError):  # it holds more, or is gone
            self.usual_folder.rmdir()

    def _pair(self, folder: Path, key: str) -> list[Environment]:
        return [Environment(folder / f"toolchain-{key}-{letter}") for letter in "ab"]

    @property
    def _prefix(self) -> Path:
        return self.environment.prefix.resolve()

    @property
    def _key(self) -> str:
        return text_digest(str(self._prefix))[:8]

    @property
    def _site_packages(self) -> list[Path]:
        """In a venv, lib64 is a link to lib, and Python may search both."""
        folders = [Path(entry) for entry in self.environment.path if entry.endswith("-packages")]
        return list({folder.resolve(): folder for folder in folders if folder.is_dir()}.values())

    @property
    def _own_folders(self) -> list[Path]:
        """A venv may also see the folders of the Python that it was made from, which others share."""
        return [folder for folder in self._site_packages if folder.is_relative_to(self.environment.prefix)]

    @property
    def _user_folders(self) -> list[Path]:
        if (self._prefix / "pyvenv.cfg").exists():
            return []
        return [
            folder for folder in self._site_packages if ".local" in folder.parts and folder not in self._own_folders
        ]
