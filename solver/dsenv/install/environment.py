"""Where dsenv keeps its own files in an environment, and the environment's state."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from dsenv.errors import InputError
from dsenv.util.files import remove, write_atomically
from dsenv.util.schema import Element

FORMAT = 1
MARKER = ".dsenv-state"  # whatever folder holds it may be emptied, so it has a name that no user would choose
INSTALLING, INSTALLED = "installing", "installed"
LIBRARY_SUFFIX = re.compile(r"\.so(\.\d+)*$")


@dataclass(frozen=True)
class Prefix:
    root: Path

    @classmethod
    def at(cls, path: str | Path) -> Prefix:
        return cls(Path(path).expanduser().resolve())

    @property
    def python(self) -> Path:
        return self.root / "bin/python"

    @property
    def own(self) -> Path:
        return self.root / "dsenv"

    @property
    def lock(self) -> Path:
        """A copy of the lock that it was made from."""
        return self.own / "env.lock"

    @property
    def misrecorded(self) -> Path:
        """Lists the files that differ from their RECORD in the wheel itself."""
        return self.own / "misrecorded"

    @property
    def ops(self) -> Path:
        """The object files that smoke builds compiled, for later builds of the same to reuse."""
        return self.own / "ops"

    @property
    def proof(self) -> Path:
        """The last smoke build of `create` that passed."""
        return self.own / "proof.json"

    def site_packages(self, python: str) -> Path:
        return self.root / f"lib/python{python}/site-packages"

    @property
    def is_ours(self) -> bool:
        return (self.root / MARKER).is_file()

    @property
    def is_installed(self) -> bool:
        marker = self.root / MARKER
        try:
            node = Element(json.loads(marker.read_text()), str(marker), "bad-environment")
        except (FileNotFoundError, NotADirectoryError, ValueError):  # killed while it was first written
            return False
        node.check_format(FORMAT)
        return node["state"].text() == INSTALLED

    def require_installed(self) -> None:
        if not self.is_installed:
            problem = "was not finished" if self.is_ours else "is not a dsenv environment"
            hint = "Run `dsenv create`, or name the environment with -p."
            raise InputError("no-environment", f"{self.root} {problem}.", hint)

    def forget_proof(self) -> None:
        with contextlib.suppress(OSError):  # it may be read-only
            self.proof.unlink()

    def claim(self) -> None:
        """Start afresh. The marker comes first and goes last, so the folder stays ours through any crash."""
        self.root.mkdir(parents=True, exist_ok=True)
        self._empty()
        self.mark(INSTALLING)

    def mark(self, state: str) -> None:
        write_atomically(self.root / MARKER, json.dumps({"format": FORMAT, "state": state}) + "\n")

    def remove(self, *, keep_folder: bool = False) -> None:
        if self.is_ours:
            self._empty()
            (self.root / MARKER).unlink()
            if not keep_folder:
                self.root.rmdir()

    def _empty(self) -> None:
        (self.root / MARKER).write_text("")  # needs no space, so it works on a full disk
        for entry in self.root.iterdir():
            if entry.name != MARKER:
                remove(entry)

    def launcher(self) -> tuple[str, ...]:
        """Put this before a command to run it in the environment. The shell replaces itself with the command."""
        shell = shutil.which("bash") or "/bin/sh"  # conda packages' activation scripts often need bash
        return shell, "-c", '. "$1" && shift && exec "$@"', "dsenv", str(self.root / "bin/activate")
