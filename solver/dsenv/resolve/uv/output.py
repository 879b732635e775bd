"""What the output of uv's resolver means."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from packaging.pylock import Package, Pylock, PylockValidationError

from dsenv.errors import DsenvError, NoFitError, SurroundingsError
from dsenv.fetch.http.client import NETWORK_HINT
from dsenv.fetch.http.login_pages import ACCESS_DENIED, LOGIN_HINT
from dsenv.resolve.uv.guards import LAST
from dsenv.util import process
from dsenv.util.text import bullet_list, parse_toml

PYPI_CONFLICT = "pypi-conflict"
NO_METADATA = "no-metadata"
CONFLICT_HEADLINE = "The PyPI packages cannot be resolved together:"
_MOST_SENTENCES = 4
_MANY_RANGES = re.compile(r"(?:all|one) of: ([\w.-]+)[<>=]\S*(?: \1(?:,?[<>=][^\s,]*)+){2,}")
_MOST_WORDS = 50
_BUILD_FAILED = re.compile(r"Failed to (?:download and )?build `([\w.-]+)(?:==([^`]+)| @ ([^`]+))`")
_UNLISTED = re.compile(r"there is no version of|was not found in the package registry|only \S+ is available")
_UNAVAILABLE = (
    r"([\w.-]+) was not found in the (?:package registry|provided)",
    r"there (?:are no versions|is no version) of ([\w.-]+)",
    r"Failed to download `([\w.-]+) @",
)
_DENIED = re.compile(r"40[13] (Unauth|Forb)")
_UNREACHABLE = re.compile(
    r"Failed to (fetch|download)|error sending request|Git operation failed|network was disabled|40[13] (Unauth|Forb)"
)


@dataclass(frozen=True)
class FailedBuild:
    """A source package that uv tried to build. It has either a version, or an address."""

    name: str
    version: str
    address: str


def read_pylock(text: str) -> Sequence[Package]:
    """Return the packages in uv's answer."""
    head, *entries = re.split(r"(?m)^(?=\[\[packages\]\]$)", text)
    return [package for entry in entries for package in _read_entry(head + entry.rstrip())]


@lru_cache(maxsize=4096)  # most packages are the same from one answer to the next
def _read_entry(text: str) -> Sequence[Package]:
    data = parse_toml(text, "uv's answer", "uv-failed")
    for entry in data["packages"]:
        if "sdist" in entry:  # uv still takes old endings such as .tar.bz2, which the standard forbids
            entry["sdist"]["name"] = f"{entry['name']}-{entry['version']}.tar.gz"
    try:
        return Pylock.from_dict(data).packages
    except PylockValidationError as error:
        raise SurroundingsError("uv-failed", f"uv's answer is not a valid pylock.toml: {error}.") from error


def failed_build(result: process.ProcessResult) -> FailedBuild | None:
    """Return the source package whose build stopped uv, unless the cause was the network."""
    found = _BUILD_FAILED.search(result.stderr)
    if not found or _UNREACHABLE.search(result.stderr.replace(found[0], "")):
        return None
    return FailedBuild(found[1], found[2] or "", found[3] or "")


def yanked_releases(result: process.ProcessResult) -> dict[tuple[str, str], str]:
    """Return what uv says of each yanked release in its answer, by name and version."""
    found = re.findall(r"(?m)^warning: `([\w.-]+)==([^`]+)` is yanked(.*)", result.stderr)
    return {(name, version): reason.rstrip(".") for name, version, reason in found}


def mentions(result: process.ProcessResult, package: str) -> bool:
    return package in re.findall(r"[a-z0-9][\w-]*", result.stderr)


def unavailable_package(result: process.ProcessResult) -> str:
    """Return a package of which uv got no file at all, unless a server was slow or down. Return "" if there is none."""
    said = " ".join(result.stderr.split())
    if _DENIED.search(said) or not re.search(r"timed out|error sending request|Git operation", said):
        for pattern in _UNAVAILABLE:
            if found := re.search(pattern, said):
                return found[1]
    return "pip" if _DENIED.search(said) else ""


def compile_error(result: process.ProcessResult) -> DsenvError:
    """Return the error for a run of uv that failed. All of uv's output decides which error that is."""
    said = re.sub(r"(?m)^warning: .*\n", "", result.output + "\n")
    said = re.sub(r"your-request(==0)? depends on", "you require", said).strip()
    said = re.sub(rf"(all versions of )?{LAST}(==1)? depends? on", "the stack needs", said)
    ending = "\n".join(said.splitlines()[-40:])
    if _DENIED.search(said):
        return SurroundingsError(ACCESS_DENIED, f"uv was refused by a package index:\n{ending}", LOGIN_HINT)
    if _UNREACHABLE.search(_BUILD_FAILED.sub("", said)):
        return SurroundingsError("network", f"uv could not read a package index:\n{ending}", NETWORK_HINT)
    if "No solution found" in said:
        hint = "For a release that is only minutes old, pass --refresh." if _UNLISTED.search(said) else ""
        if minors := re.findall(r"manylinux_2_(\d+)", said.partition("Wheels are available")[2]):
            hint = f"If your machines have glibc 2.{min(map(int, minors))} or newer, say so with --glibc."
        return NoFitError(PYPI_CONFLICT, CONFLICT_HEADLINE + bullet_list(_short_explanation(said)), hint)
    if failed := _BUILD_FAILED.search(said):
        message = f"{failed[1]} has no wheel, and its setup.py fails to give its requirements:\n{ending}"
        return NoFitError(NO_METADATA, message)
    return SurroundingsError("uv-failed", f"uv failed:\n{ending}")


def _short_explanation(said: str) -> list[str]:
    """Return the sentences of uv's explanation. Of a long chain, only the first and the last ones are kept."""
    chain, *hints = re.split(r"\n\s*hint: ", said.partition("No solution found")[2].partition("\n")[2])
    chain = " ".join(chain.split()).removeprefix("cause: ")
    chain = _MANY_RANGES.sub(r"several ranges of \1", chain)
    sentences = re.split(r"(?<=\.) (?=And because|Because)", chain)
    if len(sentences) > _MOST_SENTENCES:
        sentences = [sentences[0], "...", *sentences[-2:]]
    sentences += [hint for hint in hints if hint.startswith("Wheels are available")][:1]
    return [_without_middle(" ".join(sentence.split())) for sentence in sentences]


def _without_middle(sentence: str) -> str:
    """Shorten a long sentence between two words. Its middle is usually a list of versions."""
    words = sentence.split()
    if len(words) <= _MOST_WORDS:
        return sentence
    return " ".join([*words[: _MOST_WORDS // 2], "...", *words[-_MOST_WORDS // 2 :]])
