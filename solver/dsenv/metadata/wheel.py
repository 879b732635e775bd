"""Read what a wheel declares, and which modules it has."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from email.parser import HeaderParser
from zipfile import BadZipFile, ZipFile

from dsenv.model.requirements import squeezed

# Many packages ship these by mistake.
_STRAY = re.compile(
    r"tests?|testing|docs?|examples?|benchmarks?|scripts?|tools|setup|conftest|build|src|bin|demos?|_.*"
)


@dataclass(frozen=True)
class WheelFacts:
    requires: tuple[str, ...]  # with their markers, so those of the extras too
    modules: tuple[str, ...]  # the top-level ones
    size: int  # about that of the file
    libraries: dict[str, int]  # each one's checksum, by its path in site-packages
    has_headers: bool  # for C, C++, CUDA or Cython


def read_wheel(wheel: ZipFile) -> WheelFacts:
    paths = wheel.namelist()
    metadata = next((path for path in paths if re.fullmatch(r"[^/]+\.dist-info/METADATA", path)), None)
    if metadata is None:
        raise BadZipFile("it has no METADATA")
    headers = HeaderParser().parsestr(wheel.read(metadata).decode(errors="replace"))
    size = sum(member.compress_size for member in wheel.infolist())
    return WheelFacts(
        requires=tuple(headers.get_all("Requires-Dist") or ()),
        modules=_top_level_modules(paths),
        size=size,
        libraries={
            _installed_path(member.filename): member.CRC for member in wheel.infolist() if is_library(member.filename)
        },
        has_headers=any(path.endswith((".h", ".hpp", ".cuh", ".pxd")) for path in paths),
    )


def is_library(path: str) -> bool:
    return ".so" in path and bool(re.search(r"\.so(\.\d+)*$", path))


def _installed_path(member: str) -> str:
    return re.sub(r"^[^/]+\.data/(purelib|platlib)/", "", member)


def _top_level_modules(paths: Iterable[str]) -> tuple[str, ...]:
    names = {re.split(r"[/.]", path)[0] for path in paths if path.endswith((".py", ".so"))}
    return tuple(sorted(filter(str.isidentifier, names)))


def main_modules(package: str, paths: Iterable[str], otherwise: Iterable[str] = ()) -> list[str]:
    """Return what a user of a package with these files imports. A package of data or programs has nothing."""
    modules = _importable(path for path in paths if path.endswith((".py", ".so"))) or list(otherwise)
    own = [module for module in modules if squeezed(module) == squeezed(package)]
    return own or [module for module in modules if not _STRAY.fullmatch(module.partition(".")[0])]


def _importable(files: Iterable[str]) -> list[str]:
    """Return the outermost packages and modules. Of a namespace such as `google`, the packages inside it count."""
    paths = [file.split("/") for file in files]
    packages = {tuple(path[:-1]) for path in paths if path[-1] == "__init__.py"}
    modules: set[tuple[str, ...]] = {(path[0].partition(".")[0],) for path in paths if len(path) == 1}
    modules |= {names for names in packages if not any(names[:depth] in packages for depth in range(1, len(names)))}
    valid = [names for names in modules if all(map(str.isidentifier, names)) and not names[0].startswith("__editable")]
    return sorted(".".join(names) for names in valid if not names[0].startswith(("_editable_impl", "__pycache__")))
