"""The table's rows about compiled packages in general: what their binaries fit, and what they need from outside."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.table.conditions import Condition, read_condition
from dsenv.table.rows import Torch
from dsenv.util.schema import Element

SECTIONS = ("new-abi", "built-for", "libraries", "native", "compile-seconds", "namesake")


@dataclass(frozen=True)
class Native:
    """Something from conda that a PyPI package needs and cannot declare."""

    name: str  # as --use-site takes it
    package: str  # "" for a need of every package that is built with one of `tools`
    releases: SpecifierSet
    only_compiled: bool  # the package's wheels bring their own
    tools: tuple[str, ...]
    conda: tuple[str, ...]
    instead: tuple[str, ...]  # conda packages that would do as well, if the user asks for one
    warning: str

    def is_needed_by(self, name: str, version: Version | None, tools: Collection[str] | None) -> bool:
        """`tools` are those that build the package, and None if it is a wheel."""
        if not self.package:
            return any(tool in self.tools for tool in tools or ())
        is_in_range = version is None or self.releases.contains(version, prereleases=True)
        return name == self.package and is_in_range and (tools is not None or not self.only_compiled)


@dataclass(frozen=True)
class BinaryRows:
    new_abi: tuple[Condition, ...]  # the builds of torch that have C++11's ABI
    built_for: Mapping[str, Mapping[SpecifierSet, SpecifierSet]]  # by package and its releases: torch's releases
    hints: re.Pattern[str]  # a wheel's libraries are read if its name, a library's or a requirement's matches
    driver: re.Pattern[str]  # these libraries come with the driver
    essential: re.Pattern[str]  # no library that needs one of these is optional
    optional: re.Pattern[str]  # libraries that need one of these are plugins
    interchangeable: re.Pattern[str]  # packages that may overwrite each other
    natives: tuple[Native, ...]
    compile_seconds: Mapping[str, int]  # by a file's ending
    namesakes: Mapping[str, str]  # by package: what to tell whoever takes it from PyPI

    def has_new_abi(self, torch: Torch) -> bool:
        return any(condition.matches({"torch": torch}) for condition in self.new_abi)

    def torch_of(self, package: str, version: Version) -> SpecifierSet:
        """Return the releases of torch that a package's wheels are built for, although they do not declare that."""
        ranges = self.built_for.get(package, {})
        return next((torch for releases, torch in ranges.items() if version in releases), SpecifierSet())


def read_binary_rows(root: Element) -> BinaryRows:
    libraries = root["libraries"].only("hints", "driver", "essential", "optional", "interchangeable")
    return BinaryRows(
        new_abi=tuple(_torch_condition(row) for _, row in root["new-abi"].items()),
        built_for={key.text(): _ranges(row) for key, row in root["built-for"].items()},
        hints=libraries["hints"].pattern(),
        driver=libraries["driver"].pattern(),
        essential=libraries["essential"].pattern(),
        optional=libraries["optional"].pattern(),
        interchangeable=libraries["interchangeable"].pattern(),
        natives=tuple(_native(row) for _, row in root["native"].items()),
        compile_seconds={key.text(): row.integer() for key, row in root["compile-seconds"].items()},
        namesakes={key.text(): row.text() for key, row in root["namesake"].items()},
    )


def _torch_condition(row: Element) -> Condition:
    return read_condition(row.only("torch", "torch.cuda"))


def _ranges(row: Element) -> dict[SpecifierSet, SpecifierSet]:
    return {key.parse(SpecifierSet): value.parse(SpecifierSet) for key, value in row.items()}


def _native(row: Element) -> Native:
    row.only("name", "package", "releases", "only-compiled", "tools", "conda", "instead", "warning")
    if bool(row["package"]) == bool(row["tools"]):
        row.fail("must have either `package` or `tools`")
    return Native(
        name=row["name"].text(),
        package=row["package"].text(""),
        releases=row["releases"].maybe(SpecifierSet) or SpecifierSet(),
        only_compiled=row["only-compiled"].flag(),
        tools=row["tools"].texts(),
        conda=row["conda"].texts(),
        instead=row["instead"].texts(),
        warning=row["warning"].text(""),
    )
