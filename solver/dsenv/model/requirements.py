"""Parse requirements and version ranges, and judge markers for the target."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable
from functools import cache

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from dsenv.errors import InputError
from dsenv.model.machine import PLATFORMS

USUAL_PYTHON = Version("3.12")
_BEYOND_PATCHES = 99


def parse_requirement(text: str) -> Requirement:
    """Parse a PEP 508 requirement, and put its name in canonical form."""
    try:
        requirement = Requirement(text.strip())
    except InvalidRequirement as error:
        hint = 'Write it as pip would: "torch==2.4.*".'
        if re.search(r"\w=\d", text):
            hint = "Write == for an exact version."
        problem = str(error).splitlines()[0]
        raise InputError("bad-requirement", f"{text!r} is not a requirement: {problem}.", hint) from error
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def squeezed(name: str) -> str:
    """Return what a package's name and its module's mostly have in common."""
    return re.sub(r"[-_.]", "", name.lower())


def is_exact(requirement: Requirement) -> bool:
    """Return whether it allows only one release, or names an address."""
    pins = [clause for clause in requirement.specifier if clause.operator in ("==", "===")]
    return bool(requirement.url) or any("*" not in clause.version for clause in pins)


def name_with_extras(requirement: Requirement) -> str:
    if not requirement.extras:
        return requirement.name
    return f"{requirement.name}[{','.join(sorted(requirement.extras))}]"


def without_marker_and_address(requirement: Requirement) -> str:
    return f"{name_with_extras(requirement)}{requirement.specifier}"


def parse_declared(text: str) -> Requirement | None:
    """Parse a requirement from a package's metadata. Of an invalid one, such as `six>=1.9.*`, the range is dropped."""
    name, marker = re.match(r"\s*[\w.-]*", text), text.partition(";")[2]
    for spelling in (text, f"{name[0] if name else ''} ; {marker}".rstrip("; ")):
        with contextlib.suppress(InputError):
            return parse_requirement(spelling)
    return None


def version_range(what: str, text: str) -> SpecifierSet:
    """Parse a range for the part `what`. A bare version stands for its whole series: 3.11 is ==3.11.*."""
    is_bare = re.fullmatch(r"\d+(\.\d+)*", text)
    try:
        return SpecifierSet(f"=={text}.*" if is_bare else text)
    except InvalidSpecifier as error:
        raise InputError("bad-request", f"{text!r} is not a version or range for {what}.") from error


def allows_series(wanted: SpecifierSet, series: Version) -> bool:
    """Return whether `wanted` allows any release of a series that the table names, such as Python 3.11."""
    return not wanted.is_disjoint(SpecifierSet(f"=={series}.*"))


def without_local(version: Version) -> Version:
    """Return the version without a local part such as +cu118."""
    return Version(version.public) if version.local else version


def patch_limits(series: Version, wanted: str) -> SpecifierSet:
    """Return the clauses of a range for Python that tell the releases of `series` apart, such as ==3.11.2.*."""
    start = re.compile(rf"{series.major}\.{series.minor}\.\d+(\.\*)?")
    return SpecifierSet(
        ",".join(str(clause) for clause in version_range("python", wanted) if start.fullmatch(clause.version))
    )


@cache
def newest_allowed(series: Version, wanted: str) -> Version:
    """Return the series of Python, or its newest release that `wanted` allows if that rules out later ones."""
    limits = patch_limits(series, wanted)
    allowed = [patch for patch in range(_BEYOND_PATCHES + 1) if f"{series}.{patch}" in limits]
    return series if not allowed or allowed[-1] == _BEYOND_PATCHES else Version(f"{series}.{allowed[-1]}")


def latest_patch(python: Version) -> str:
    """Return the whole version. For a series that is above every release, as conda installs the newest."""
    return str(python) if len(python.release) > 2 else f"{python}.{_BEYOND_PATCHES}"


def marker_applies(marker: Marker | None, platform: str, python: Version, extra: str = "") -> bool:
    """Evaluate a marker for the target, not for the machine that solves."""
    try:
        return marker is None or _evaluate(marker, platform, python, extra)
    except (UndefinedComparison, UndefinedEnvironmentName, InvalidVersion) as error:
        raise InputError("bad-requirement", f"The marker `{marker}` cannot be evaluated: {error}") from error


def _evaluate(marker: Marker, platform: str, python: Version, extra: str) -> bool:
    return marker.evaluate(
        {
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": PLATFORMS[platform],
            "platform_release": "",
            "platform_version": "",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "python_version": f"{python.major}.{python.minor}",
            "python_full_version": latest_patch(python),
            "implementation_version": latest_patch(python),
            "extra": extra,
        }
    )


def marker_may_apply(marker: Marker | None, platform: str) -> bool:
    """Evaluate a marker before the Python is chosen: return whether it holds for any."""
    return any(marker_applies(marker, platform, Version(f"3.{minor}")) for minor in range(7, 20))


def range_of(allowed: Collection[Version], known: Iterable[Version]) -> str:
    """Return a range that admits, of the `known` versions, just the `allowed` ones, and nothing beyond their ends."""
    oldest, newest = min(allowed), max(allowed)
    if oldest == newest:
        return f"=={oldest}"
    gaps = [f"!={version}" for version in sorted(known) if oldest < version < newest and version not in allowed]
    return ",".join([f">={oldest}", f"<={newest}", *gaps])


def extras_in(requires: Iterable[str]) -> set[str]:
    """Return the extras that a package's requirements speak of."""
    return set(map(canonicalize_name, re.findall(r"""extra *== *['"]([^'"]+)""", " ".join(requires))))
