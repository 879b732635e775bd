"""Which wheels a target can use."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache

from packaging import tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from dsenv.model.machine import PLATFORMS

_UV_GLIBCS = (17, 28, *range(31, 41))
GLIBCS = tuple(Version(f"2.{minor}") for minor in _UV_GLIBCS)  # those that uv can resolve for
_LEGACY = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def _usable_minor(glibc: Version) -> int:
    """Return the newest glibc up to this one that uv can resolve for."""
    return max((minor for minor in _UV_GLIBCS if minor <= glibc.minor), default=_UV_GLIBCS[0])


def uv_platform(platform: str, glibc: Version) -> str:
    return f"{PLATFORMS[platform]}-manylinux_2_{_usable_minor(glibc)}"


@cache
def _ranks(platform: str, glibc: Version, python: Version) -> dict[tags.Tag, int]:
    """Return the tags that the target can use, each with its rank. The best has rank 0."""
    systems = []
    for minor in range(_usable_minor(glibc), 4, -1):
        systems.append(f"manylinux_2_{minor}")
        if minor in _LEGACY:
            systems.append(_LEGACY[minor])
    platforms = [f"{system}_{PLATFORMS[platform]}" for system in (*systems, "linux")]
    interpreter = f"cp{python.major}{python.minor}"
    abi = interpreter + ("m" if python < Version("3.8") else "")
    ordered = (
        *tags.cpython_tags(python.release[:2], [abi], platforms),
        *tags.compatible_tags(python.release[:2], interpreter, platforms),
    )
    return {tag: rank for rank, tag in reversed(list(enumerate(ordered)))}


def best_wheel(names: Iterable[str], platform: str, glibc: Version, python: Version) -> str | None:
    """Return the wheel that pip would take on the target: best tag, then highest build number."""
    ranks = _ranks(platform, glibc, python)
    usable = []
    for name in names:
        try:
            _, _, build, wheel_tags = parse_wheel_filename(name)
        except ValueError:
            continue
        if fitting := [ranks[tag] for tag in wheel_tags if tag in ranks]:
            usable.append((-min(fitting), build, name))
    return max(usable)[2] if usable else None


def wheel_glibc(name: str) -> Version:
    """Return the oldest glibc that the wheel's tags allow."""
    minors = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)", name)]
    minors += [minor for minor, legacy in _LEGACY.items() if f"{legacy}_" in name]
    return Version(f"2.{min(minors, default=0)}")
