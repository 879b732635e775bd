"""What an environment has installed, read from its files without importing any of it."""

from __future__ import annotations

import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.util import process
from dsenv.util.files import PACKAGE

LOOK = PACKAGE / "doctor/live/inspect_python.py"


def answer_of(result: process.Result) -> dict[str, Any]:
    found = re.search(r"^dsenv-sees:(.*)", result.stdout, re.MULTILINE)
    return dict(json.loads(found[1])) if found else {}


@dataclass(frozen=True)
class Installed:
    python: Path
    version: str
    prefix: Path
    path: tuple[str, ...]
    include: str
    environ: dict[str, str]  # as its Python has them once it has started

    @classmethod
    def of(cls, python: str) -> Installed:
        # Not resolved: a venv's python is a link, and following it leaves the venv.
        program = Path(python, "bin/python") if Path(python).is_dir() else Path(shutil.which(python) or python)
        result = process.run([program.absolute(), "-B", LOOK], timeout=60)
        if not (seen := answer_of(result)):
            message = f"{python} is not a working Python 3.7 or newer: {result.tail(3) or 'it printed nothing'}"
            raise InputError("bad-python", message, "Pass the environment's bin/python with --python.")
        return cls(
            program.absolute(),
            seen["version"],
            Path(seen["prefix"]),
            tuple(seen["path"]),
            seen["include"],
            seen["environ"],
        )

    @cached_property
    def packages(self) -> dict[str, Distribution]:
        """Of two with one name, the one that `import` finds."""
        found = reversed(list(distributions(path=list(self.path))))
        return {
            canonicalize_name(name): package for package in found if (name := package.metadata.get_all("Name", [""])[0])
        }

    def folder(self, module: str) -> Path | None:
        return next((Path(entry, module) for entry in self.path if Path(entry, module, "__init__.py").is_file()), None)

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.environ.get("PATH", ""))

    @cached_property
    def torch_build(self) -> tuple[str, str]:
        """Its version, and its CUDA or "none"; both empty without torch."""
        folder = self.folder("torch")
        text = (folder / "version.py").read_text() if folder and (folder / "version.py").is_file() else ""
        version, cuda = (
            re.search(rf"^{name}\b.*= *['\"]([^'\"]+)", text, re.MULTILINE) for name in ("__version__", "cuda")
        )
        return (version[1], ".".join(cuda[1].split(".")[:2]) if cuda else "none") if version else ("", "")
