"""One folder of installed packages: where dsenv keeps its own files in it, and its state."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dsenv.install.launch import launcher
from dsenv.runtime.settings import GENERATIONS
from dsenv.util.files import MARKER, expand_home, remove, write_atomically
from dsenv.util.schema import Element

FORMAT = 2  # a folder of generations. In format 1, the packages lie in the folder itself.


@dataclass(frozen=True)
class Environment:
    prefix: Path

    @classmethod
    def at(cls, path: str | Path) -> Environment:
        return cls(Path(expand_home(path)).resolve())

    @property
    def home(self) -> Path:
        """The folder that the user knows it by."""
        return self.prefix.parents[1] if self.prefix.parent.name == GENERATIONS else self.prefix

    def sibling(self, role: Literal["new", "old", "busy"]) -> Environment:
        """Return a place beside this one: for its replacement, for itself while it is replaced, or for a lock file."""
        return Environment(self.prefix.with_name(f"{self.prefix.name}.dsenv-{role}"))

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def activate(self) -> Path:
        return self.prefix / "bin/activate"

    def site_packages(self, python: str) -> Path:
        return self.prefix / f"lib/python{python}/site-packages"

    @property
    def own(self) -> Path:
        """The folder of dsenv's own files."""
        return self.prefix / "dsenv"

    @property
    def lock(self) -> Path:
        """A copy of the lock that it was made from."""
        return self.own / "env.lock"

    @property
    def settings(self) -> Path:
        """What the runtime hook needs to know from the lock, as KEY=VALUE lines."""
        return self.own / "settings"

    @property
    def misrecorded(self) -> Path:
        """A list of the files that differ from their RECORD in the wheel itself."""
        return self.own / "misrecorded"

    @property
    def extensions(self) -> Path:
        """Where torch builds ops, in one folder for each kind of node."""
        return self.own / "extensions"

    @property
    def kept_ops(self) -> Path:
        """The object files that proofs compiled, for later builds of the same to reuse."""
        return self.own / "ops"

    @property
    def last_report(self) -> Path:
        """The last proof of `create` that passed."""
        return self.own / "proof.json"

    @property
    def fingerprint(self) -> Path:
        """A hash of its files' sizes and times, from when they were last known to be the lock's."""
        return self.own / "fingerprint"

    @property
    def jobs(self) -> Path:
        """The notes of the processes that have started from it. It is made when the generation is first put to use."""
        return self.own / "jobs"

    @property
    def predecessor(self) -> Path:
        """The name of the generation that it has replaced."""
        return self.own / "predecessor"

    @property
    def left(self) -> Path:
        """An empty file, touched when another generation takes its place."""
        return self.own / "left"

    @property
    def origin(self) -> Path:
        """Which lock file it was made from, and with which options."""
        return self.own / "origin.json"

    @property
    def project(self) -> Path:
        """The folder where its lock's paths start. An environment that does not say is taken to lie in it."""
        note = self.own / "project"
        return Path(os.fsdecode(note.read_bytes())) if note.exists() else self.home.parent

    def note_project(self, base: Path) -> None:
        if self.project != base:
            (self.own / "project").write_bytes(os.fsencode(base))

    @property
    def is_ours(self) -> bool:
        return (self.prefix / MARKER).is_file()

    @property
    def is_installed(self) -> bool:
        marker = self.prefix / MARKER
        try:
            root = Element(json.loads(marker.read_text()), str(marker), "bad-environment")
        except (FileNotFoundError, NotADirectoryError, ValueError):  # killed while it was first written
            return False
        root.check_format(FORMAT)
        return root["state"].text() == "installed"

    @property
    def changing(self) -> tuple[Path, ...]:
        """What changes while the environment is in use, and belongs to this generation alone."""
        return self.extensions, self.last_report, self.fingerprint, self.jobs, self.predecessor, self.origin, self.left

    def start_installing(self) -> None:
        """Empty the folder. The marker comes first and goes last, so the folder stays ours through any crash."""
        self.prefix.mkdir(parents=True, exist_ok=True)
        self._empty()
        self.set_state("installing")

    def set_state(self, state: Literal["installing", "installed"]) -> None:
        write_atomically(self.prefix / MARKER, json.dumps({"format": FORMAT, "state": state}) + "\n")

    def remove(self, *, keep_folder: bool = False) -> None:
        """Remove the environment. A folder that dsenv did not make is left alone."""
        if self.is_ours:
            self._empty()
            (self.prefix / MARKER).unlink()
            if not keep_folder:
                self.prefix.rmdir()

    def _empty(self) -> None:
        (self.prefix / MARKER).write_text("")  # needs no space, so it works on a full disk
        for entry in self.prefix.iterdir():
            if entry.name != MARKER:
                remove(entry)

    def launcher(self) -> tuple[str, ...]:
        """Return the words to put before a command to run it in the environment. The command replaces the shell."""
        return launcher(str(self.prefix))
