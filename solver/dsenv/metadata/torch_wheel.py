"""Read a torch row from a release's wheels, by range requests."""

from __future__ import annotations

import ast
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from dsenv.errors import SurroundingsError
from dsenv.fetch.http.client import Http
from dsenv.fetch.index import IndexFile
from dsenv.model.machine import PLATFORMS, Capability

# Older wheels say manylinux1, but are built on CentOS 7.
_OLDEST_GLIBC = Version("2.17")


def releases(files: Iterable[IndexFile], platform: str) -> dict[Version, list[IndexFile]]:
    """Return each version's wheels for ordinary CPython on `platform`."""
    found = defaultdict(list)
    for file in files:
        try:
            _, version, _, tags = parse_wheel_filename(file.name)
        except InvalidWheelFilename:
            continue
        fits = any("linux" in tag.platform and tag.platform.endswith(f"_{PLATFORMS[platform]}") for tag in tags)
        is_free_threaded = any(tag.abi.endswith("t") for tag in tags)
        if fits and not is_free_threaded and not file.yanked:
            found[version].append(file)
    return dict(found)


def read_row(http: Http, wheels: list[IndexFile]) -> dict[str, str]:
    """Return the columns of a release's row in the table. Only three members of one wheel are fetched."""
    tags = [tag for wheel in wheels for tag in parse_wheel_filename(wheel.name)[3]]
    pythons = sorted({Version(f"3.{tag.interpreter[3:]}") for tag in tags})
    glibcs = [Version(f"2.{found[1]}") for tag in tags if (found := re.match(r"manylinux_2_(\d+)", tag.platform))]
    wheel = max(wheels, key=lambda wheel: wheel.name)
    row = {}
    try:
        with zipfile.ZipFile(http.open(wheel.url)) as archive:
            if cuda := _assigned(archive.read("torch/version.py"), "cuda"):
                row["cuda"] = ".".join(str(cuda).split(".")[:2])
                row["archs"] = _joined(_machine_code(archive.read("torch/lib/libtorch_python.so")))
            known = _assigned(archive.read("torch/utils/cpp_extension.py"), "supported_arches")
            row["jit-archs"] = _joined(map(Capability.parse, known if isinstance(known, list) else ()))
    except (KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise SurroundingsError("unreadable-artifact", f"{wheel.name} is not laid out as expected: {error}.") from error
    row |= {"python": " ".join(map(str, pythons)), "glibc": str(max([_OLDEST_GLIBC, *glibcs]))}
    if released := min(wheel.uploaded for wheel in wheels):
        row["released"] = released
    return row


def _assigned(source: bytes, name: str) -> object:
    """Return the literal that `name` is first given, anywhere in a module. Nothing is executed."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and target.id == name:
                return ast.literal_eval(node.value)
    raise ValueError(f"no value for {name}")


def _machine_code(library: bytes) -> list[Capability]:
    """Return the capabilities in the string behind `torch.cuda.get_arch_list()`."""
    flags = max(re.findall(rb"sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)+", library), key=len, default=None)
    if flags is None:
        raise ValueError("no arch flags in libtorch_python.so")
    return [Capability.parse(flag) for flag in flags.decode().split() if flag.startswith("sm_")]


def _joined(capabilities: Iterable[Capability]) -> str:
    return " ".join(map(str, sorted(set(capabilities))))
