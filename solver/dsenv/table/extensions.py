"""The table's rows about extensions: packages whose CUDA code is compiled against one build of torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.machine import PLATFORMS, Capability, parse_glibc
from dsenv.table.conditions import is_within
from dsenv.table.read_rules import read_extension_rule
from dsenv.table.rules import Rule
from dsenv.util.schema import Element

SECTIONS = ("extension", "prebuilt", "extension-rule", "sdist")
_capability = cache(Capability.parse)
_range = cache(SpecifierSet)


@dataclass(frozen=True, eq=False)
class Sdist:
    """What the sources of one release say."""

    version: Version
    files: int  # how many it compiles. Some sdists were published without them.
    archs: tuple[Capability, ...]  # empty if it has only C++ files, or takes any
    nvcc: Version | None  # the oldest that it accepts
    std: Version | None  # the C++ standard that it forces
    cuda_field: str  # how its wheels' names spell CUDA 12.3: "major" (cu12) or "minor" (cu123)
    requires: tuple[str, ...]  # CUDA_MAJOR stands for that of torch
    requires_python: str
    released: str


CUDA_MAJOR = "{cuda}"


@dataclass(frozen=True, eq=False)
class Prebuilt:
    """The wheels that a project attaches to some of its releases."""

    releases: SpecifierSet
    torch: SpecifierSet
    python: SpecifierSet
    nvccs: tuple[Version, ...]  # one set of wheels was built with each
    glibc: Version
    new_abi_from: Version  # a wheel has the ABI of the torch that it was built with, whatever its name says
    platforms: tuple[str, ...]
    arm_from: Version  # the first torch that has wheels for Arm too
    tag: str  # the release's tag, where that is not "v" and the version


@dataclass(frozen=True, eq=False)
class Extension:
    name: str
    seconds: int  # that one core takes for one file and one architecture
    gigabytes: int  # that one compiler takes
    sdists: tuple[Sdist, ...]  # newest first
    prebuilt: tuple[Prebuilt, ...]
    rules: tuple[Rule, ...]  # what the stack must be, for some releases to be compiled on it

    def sdist(self, version: Version) -> Sdist | None:
        return next((sdist for sdist in self.sdists if sdist.version == version), None)

    def rules_for(self, sdist: Sdist) -> Iterator[Rule]:
        for rule in self.rules:
            has_std = "std" not in rule.when or (sdist.std is not None and is_within(sdist.std, rule.when["std"]))
            if has_std and is_within(sdist.version, rule.when.get("releases", "")):
                yield rule


def read_extensions(root: Element) -> Mapping[str, Extension]:
    names = [key.text() for key, _ in root["extension"].items()]
    root["sdist"].only(*names)
    root["prebuilt"].only(*names)
    return {key.text(): _extension(root, key.text(), row, names) for key, row in root["extension"].items()}


def _extension(root: Element, name: str, row: Element, names: list[str]) -> Extension:
    row.only("seconds", "gigabytes")
    sdists = [read_sdist_row(key, sdist) for key, sdist in root["sdist"][name].items()]
    rules = []
    for key, rule in root["extension-rule"].items():
        if not rule["extension"] or rule["extension"].choice(names) == name:
            rules.append(read_extension_rule(key, rule))
    return Extension(
        name=name,
        seconds=row["seconds"].integer(),
        gigabytes=row["gigabytes"].integer(),
        sdists=tuple(sorted(sdists, key=lambda sdist: sdist.version, reverse=True)),
        prebuilt=tuple(_prebuilt(key, wheels) for key, wheels in root["prebuilt"][name].items()),
        rules=tuple(rules),
    )


def read_sdist_row(key: Element, row: Element) -> Sdist:
    row.only("files", "archs", "nvcc", "std", "cuda-field", "requires", "python", "released")
    return Sdist(
        version=key.parse(Version),
        files=row["files"].integer(),
        archs=row["archs"].words(_capability),
        nvcc=row["nvcc"].maybe(Version),
        std=row["std"].maybe(Version),
        cuda_field=row["cuda-field"].choice(("major", "minor")) if row["cuda-field"] else "",
        requires=row["requires"].words(str),
        requires_python=row["python"].text(""),
        released=row["released"].text(""),
    )


def _prebuilt(key: Element, row: Element) -> Prebuilt:
    row.only("torch", "python", "nvcc", "glibc", "new-abi-from", "arm", "arm-from", "tag")
    row["nvcc"].require()
    return Prebuilt(
        releases=key.parse(_range),
        torch=row["torch"].parse(_range),
        python=row["python"].parse(_range),
        nvccs=row["nvcc"].words(Version),
        glibc=row["glibc"].maybe(parse_glibc) or Version("2.17"),
        new_abi_from=row["new-abi-from"].maybe(Version) or Version("2.7"),
        platforms=tuple(PLATFORMS) if row["arm"].flag() else ("linux-64",),
        arm_from=row["arm-from"].maybe(Version) or Version("0"),
        tag=row["tag"].matching(r"\w[\w.-]*", "a git tag", default=""),
    )
