"""Tell whose code each frame of a traceback is."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from dsenv.diagnose.logs.package_names import PackageNames
from dsenv.util.tracebacks import Failure, Frame

IN_SITE_PACKAGES = re.compile(r"(?:site|dist)-packages/(?:[^/]+\.egg/)?([\w.-]+)")
_IN_A_CHECKOUT = re.compile(r"/src/(\w+)/|/([\w-]+)/(\w+)/")
_OF_PYTHON = re.compile(r"<frozen |/lib(?:64)?/python[23][\d.]*/|/Lib/|/_?dsenv_checks/")
_LOOKS_UP_NAMES = ("getattr", "getattribute", "get_module")


@dataclass(frozen=True)
class Owner:
    # A project is code that is imported, and not installed. A script is what the user has started.
    kind: Literal["package", "project", "script", "unknown"]
    name: str  # of a package, or else of the file
    source: str = ""  # the line that failed
    function: str = ""

    @property
    def package(self) -> str:
        return self.name if self.kind == "package" else ""


def caller_in(failure: Failure, names: PackageNames, provider: str = "", *, is_call: bool = False) -> Owner:
    """Return whose line failed. `provider`'s look-ups of a name are passed over, and for a call also wrappers."""
    if lazy := re.findall(r"Failed to import ([\w.]+) because", failure.message):
        return Owner("package", names.of_folder(lazy[-1]))
    frames = [frame for frame in failure.frames if _is_in_a_package(frame) or not _OF_PYTHON.search(frame.file)]
    for frame in reversed(frames):
        package = package_of_file(frame.file, names)
        if frame.function in _LOOKS_UP_NAMES and package in (provider, "torch"):
            continue
        if is_call and package and re.search(r"\(\w*,? ?\*args, \*\*kw", frame.source):
            continue
        if package:
            return Owner("package", package, frame.source, frame.function)
        is_script = frame.file.startswith("<") or (frame.file == frames[0].file and frames[0].function == "<module>")
        name = "/".join(frame.file.split("/")[-2:])
        return Owner("script" if is_script else "project", name, frame.source, frame.function)
    return Owner("unknown", "")


def package_before(failure: Failure, names: PackageNames, package: str) -> str:
    """Return the package that called into `package`, or "" if other code did."""
    owners = [package_of_file(frame.file, names) for frame in failure.frames]
    return next((owner for owner in reversed(owners) if owner != package), "")


def packages_in(failure: Failure, names: PackageNames) -> set[str]:
    return {package_of_file(frame.file, names) for frame in failure.frames} - {""}


def package_of_file(path: str, names: PackageNames) -> str:
    """Return the package that a file is installed with, or that it lies in a checkout of. Else return ""."""
    if installed := IN_SITE_PACKAGES.findall(path):
        return names.of_folder(installed[-1])
    for start in [slash.start() for slash in re.finditer("/", path)]:
        found = _IN_A_CHECKOUT.match(path, start)
        module = found and (found[1] or (found[3] if names.known(found[2]) == names.of_module(found[3]) else ""))
        if module and names.of_module(module) in names.versioned:
            return names.of_module(module)
    return ""


def _is_in_a_package(frame: Frame) -> bool:
    return bool(IN_SITE_PACKAGES.search(frame.file))
