"""Believe a package that says in an error what it requires."""

from __future__ import annotations

import re
from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from dsenv.diagnose.evidence import PackageFinding
from dsenv.diagnose.facts import Facts
from dsenv.diagnose.logs.package_names import PackageNames
from dsenv.diagnose.packages.advice import CLASH, MISSING, is_met, package_finding, with_version
from dsenv.diagnose.packages.owners import caller_in
from dsenv.util.tracebacks import Failure

_NAME = r"(?<![\w./-])(?P<name>[a-z][a-z0-9_-]{0,39}[a-z0-9])(?![a-z0-9_+/]|://)(?:\[[\w,-]{1,40}\])?"
_PIP_INSTALL = r"pip3? install (?:-[uqv]+ |--(?:upgrade|user|quiet|pre|force-reinstall|no-[\w-]+) )*"
_VERSION = r"v?\d+(?:\.\d+)+\w{0,8}"
_CLAUSE = rf"(?:[<>=!~]=|[<>]) ?{_VERSION}(?:\.\*)?"
_LINK = r"(?: (?:version|library|package|of|to|must|should|needs|be|is|has)){0,4}:? ?"
_RANGES = [
    re.compile(pattern)
    for pattern in (
        rf"{_NAME}{_LINK}(?P<range>{_CLAUSE}(?:(?:, ?| and ){_CLAUSE}){{0,6}})",
        rf"{_NAME}{_LINK}(?:at least|(?:newer|greater|higher) than(?: or equal to)?)"
        rf"(?: version)? (?P<least>{_VERSION})",
        rf"{_NAME}{_LINK}(?P<least>{_VERSION})(?:\+| (?:or|and) (?:higher|later|newer|above|greater))",
        rf"incompatible version of {_NAME}\. .{{0,60}} versions? (?:above|>=?) ?(?P<least>{_VERSION})",
    )
]
_NEWER = re.compile(
    r"(?:(?:latest|newer|more recent|incompatible) version of|install (?:-u|--upgrade)"
    rf"|please (?:upgrade|update)(?: your)?) {_NAME}"
)
_ABSENT = [
    re.compile(pattern)
    for pattern in (
        rf"(?:no package metadata was found for|requires the|need to (?:have|install)|please install) {_NAME}",
        rf"{_NAME}(?: library| package| distribution| module)? (?:is|was|seems to be|must be|needs to be|to be|has)"
        r"(?: not)? (?:installed|available|found|been installed)",
        rf"{_PIP_INSTALL}{_NAME}",
    )
]
_DEMANDS = re.compile(r"requir|need|must|should|upgrad|install|support|compatib|at least|minimum")
_SAYS_IT_IS_ABSENT = re.compile(r"not (?:been )?installed|no package metadata|not found|not available|no module named")
_OF_IMPORTS = ("ImportError", "ModuleNotFoundError", "PackageNotFoundError", "DistributionNotFound", "VersionConflict")
_NO_PACKAGES = (
    "python",
    "cuda",
    "version",
    "pip",
    "it",
    "them",
    "the",
    "and",
    "found",
    "nvcc",
    "gcc",
    "glibc",
    "is",
    "this",
    "requirements",
    "dependencies",
)


def stated_requirement(failure: Failure, facts: Facts, names: PackageNames) -> PackageFinding | None:
    text = " ".join(re.sub(r"[`'\"]", "", failure.message.lower()).split())
    if not _DEMANDS.search(text) and failure.kind not in _OF_IMPORTS:
        return None
    caller = caller_in(failure, names).package

    def package(found: re.Match[str]) -> str:
        """Any word may be a package where an import failed, or where pip is to install it."""
        word = found["name"]
        is_to_install = re.search(rf"{_PIP_INSTALL}{word}\b|install {word}(?:[.,!]|$| (?:to|first|with|via)\b)", text)
        is_surely_one = failure.kind in _OF_IMPORTS and (found.groupdict().get("range") or is_to_install)
        return names.known(word) or (canonicalize_name(word) if is_surely_one and word not in _NO_PACKAGES else "")

    def finding(name: str, requirement: str, code: str, what: str, fix: str = "") -> PackageFinding:
        who = with_version(facts, caller) if caller and caller != name else "The error"
        needs = [requirement] if requirement else []
        message = f"{who} says that {what}."
        return package_finding(facts, message, [failure.quote], (name, caller), needs, code=code, fix=fix)

    for found, versions in _ranges(text):
        if name := package(found):
            if is_met(facts, Requirement(name + versions)):
                return None  # it is not this package's version that the run stumbled on
            is_absent = name not in facts.known and _SAYS_IT_IS_ABSENT.search(text)
            here = f", and this is {with_version(facts, name)}" if name in facts.known else ""
            return finding(name, name + versions, MISSING if is_absent else "", f"{name}{versions} is needed{here}")
    for found in _NEWER.finditer(text):
        if name := package(found):
            what = f"a newer {name} is needed"
            if version := facts.version(name):
                return finding(name, f"{name}>{version}", "", what)
            return finding(name, "", CLASH, what, f"pip install --upgrade {name}")
    says_so = failure.kind in _OF_IMPORTS or re.search(r"install|metadata", text)
    mentions = [found for pattern in _ABSENT for found in pattern.finditer(text)] if says_so else []
    for found in mentions:
        if (name := package(found)) and name != caller:
            if name in facts.known:
                what = f"{name} is needed. {with_version(facts, name)} is listed, so it is broken or in another Python"
                return finding(name, "", MISSING, what, "Run `dsenv doctor` with the Python that failed.")
            return finding(name, name, MISSING, f"{name} is needed, and is not installed")
    return None


def _ranges(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each range of versions that the text demands. What it says that it has found is none."""
    for pattern in _RANGES:
        for found in pattern.finditer(text):
            if re.search(r"(?:found|got|you have|installed:?|current(?:ly)?) $", text[: found.start()]):
                continue
            versions = found.groupdict().get("range") or f">={found['least']}"
            versions = re.sub(r" |(?<=[<>=])v", "", versions.replace(" and ", ",").replace("= v", "="))
            try:
                Requirement(f"x{versions}")
            except InvalidRequirement:
                continue
            yield found, versions
