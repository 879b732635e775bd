"""What an environment has installed, read from its files without importing any of it."""

from __future__ import annotations

import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from dsenv.diagnose.facts import NO_CUDA
from dsenv.errors import InputError
from dsenv.util import process
from dsenv.util.files import MARKER

INSPECT_PYTHON = Path(__file__).with_name("inspect_python.py")


def inspection_of(result: process.ProcessResult) -> dict[str, Any]:
    """Return what inspect_python.py printed, or nothing if it did not get that far."""
    found = re.search(r"^dsenv-sees:(.*)", result.stdout, re.MULTILINE)
    return dict(json.loads(found[1])) if found else {}


class TorchBuild(NamedTuple):
    version: str
    cuda: str  # or NO_CUDA


@dataclass(frozen=True)
class LiveEnvironment:
    """Any conda environment or venv, whether or not dsenv made it."""

    python: Path
    version: str
    prefix: Path
    path: tuple[str, ...]  # its sys.path
    include: str  # the folder of Python.h
    environ: dict[str, str]  # as its Python has them once it has started

    @classmethod
    def of(cls, python: str) -> LiveEnvironment:
        """Ask a Python, given as a program's name, its path, or its environment's folder."""
        program = Path(python, "bin/python") if Path(python).is_dir() else Path(shutil.which(python) or python)
        program = program.absolute()  # not resolved: a venv's python is a link, and following it leaves the venv
        result = process.run([program, "-B", INSPECT_PYTHON], timeout=60)
        seen = inspection_of(result)
        if not seen:
            message = f"{python} is not a working Python 3.7 or newer: {result.tail(3) or 'it printed nothing'}"
            raise InputError("bad-python", message, "Pass the environment's bin/python with --python.")
        return cls(
            program, seen["version"], Path(seen["prefix"]), tuple(seen["path"]), seen["include"], seen["environ"]
        )

    @cached_property
    def packages(self) -> dict[str, Distribution]:
        """The packages by name. Of two with one name, it is the one that `import` finds."""
        packages: dict[str, Distribution] = {}
        for package in reversed(list(distributions(path=list(self.path)))):
            if name := package.metadata.get_all("Name", [""])[0]:
                packages[canonicalize_name(name)] = package
        return packages

    @property
    def is_dsenvs(self) -> bool:
        return (self.prefix / MARKER).is_file()

    def folder(self, module: str) -> Path | None:
        """Return the folder that `import module` would use."""
        return next((Path(entry, module) for entry in self.path if Path(entry, module, "__init__.py").is_file()), None)

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.environ.get("PATH", ""))

    @cached_property
    def torch(self) -> TorchBuild | None:
        folder = self.folder("torch")
        if not folder or not (folder / "version.py").is_file():
            return None
        source = (folder / "version.py").read_text()
        version = _assigned_text(source, "__version__")
        cuda = ".".join(_assigned_text(source, "cuda").split(".")[:2])
        return TorchBuild(version, cuda or NO_CUDA) if version else None


def _assigned_text(source: str, name: str) -> str:
    found = re.search(rf"^{name}\b.*= *['\"]([^'\"]+)", source, re.MULTILINE)
    return found[1] if found else ""
