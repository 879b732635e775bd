"""Read what a wheel declares, and which modules it has."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from email.parser import HeaderParser
from zipfile import BadZipFile, ZipFile


@dataclass(frozen=True)
class WheelFacts:
    requires: tuple[str, ...]  # with their markers, so those of the extras too
    modules: tuple[str, ...]  # the top-level ones


def read_wheel(wheel: ZipFile) -> WheelFacts:
    paths = wheel.namelist()
    metadata = next((path for path in paths if re.fullmatch(r"[^/]+\.dist-info/METADATA", path)), None)
    if metadata is None:
        raise BadZipFile("it has no METADATA")
    headers = HeaderParser().parsestr(wheel.read(metadata).decode(errors="replace"))
    return WheelFacts(tuple(headers.get_all("Requires-Dist") or ()), _top_level_modules(paths))


def _top_level_modules(paths: Iterable[str]) -> tuple[str, ...]:
    names = {re.split(r"[/.]", path)[0] for path in paths if path.endswith((".py", ".so"))}
    return tuple(sorted(filter(str.isidentifier, names)))
