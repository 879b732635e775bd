"""The table's rows about Python packages beyond the stack, from `packages.toml`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.model.project import Use
from dsenv.model.requirements import squeezed
from dsenv.table.read_rules import read_package_rule
from dsenv.table.rules import Rule
from dsenv.util.schema import Element

SECTIONS = (
    "backend",
    "imports",
    "lazy",
    "module",
    "implied",
    "of-their-time",
    "mention",
    "removed-in-python",
    "name",
    "extras",
    "package-rule",
    "dated",
    "released",
)


@dataclass(frozen=True)
class Backend:
    """A build backend that asks for more tools than a package's pyproject.toml names."""

    name: str
    tools: tuple[str, ...]
    below: Version | None  # later releases need none of them


@dataclass(frozen=True)
class Extras:
    """Which bounds in a package's extras hold even if the user did not ask for that extra."""

    floors: tuple[str, ...]  # these packages' lower bounds, in an extra that is named after one that is installed
    caps: tuple[str, ...]  # these packages' upper bounds too
    stale_caps: tuple[str, ...]  # but not the upper bounds that these packages state


@dataclass(frozen=True)
class PackageRows:
    backends: tuple[Backend, ...]
    needs_gpu: re.Pattern[str]  # matches the error of an import that cannot work without a GPU
    only_for_printing: tuple[str, ...]  # whether these are there changes no op and no training run
    lazy_parts: Mapping[str, tuple[str, ...]]  # by module: what `import` alone does not load
    owners: Mapping[str, tuple[Requirement, ...]]  # by module: the packages that have it, the usual one first
    implied: Mapping[str, tuple[str, ...]]  # by dotted name: the packages that it needs, and that nothing declares
    fast_moving: tuple[str, ...]
    mentions: Mapping[str, re.Pattern[str]]  # by package: how errors speak of it
    removals: Mapping[Version, re.Pattern[str]]  # by Python: the errors of code that uses what it removed
    names: Mapping[str, Requirement]  # by dotted name, CLASS.attribute or CALLEE(argument): who has it
    extras: Extras
    rules: tuple[Rule, ...]
    released: Mapping[str, Mapping[Version, str]]  # by package: the day on which each series began

    def implied_by(self, dotted: str) -> tuple[str, ...]:
        """A name that the table has at a package's top counts also where it is taken from its own module."""
        at_top = f"{dotted.partition('.')[0]}.{dotted.rpartition('.')[2]}"
        return self.implied.get(dotted) or self.implied.get(at_top, ())

    def need_of(self, use: Use) -> Requirement | None:
        """Return the releases that have the name, or the argument, if those are known."""
        if use.argument:
            need = self.names.get(f"{use.dotted.rpartition('.')[2]}({use.argument})")
            return need if need and squeezed(need.name) == squeezed(use.module) else None
        parts = use.dotted.split(".")
        starts = (".".join(parts[:depth]) for depth in range(len(parts), 0, -1))
        return next((self.names[start] for start in starts if start in self.names), None)

    def python_without(self, module: str) -> Version | None:
        """Return the Python that removed this module of the standard library."""
        error = f"No module named '{module}'"
        return next((python for python, pattern in self.removals.items() if pattern.search(error)), None)


def read_package_rows(root: Element) -> PackageRows:
    imports = root["imports"].only("needs-gpu", "only-for-printing")
    return PackageRows(
        backends=tuple(_backend(key, row) for key, row in root["backend"].items()),
        needs_gpu=imports["needs-gpu"].pattern(),
        only_for_printing=imports["only-for-printing"].words(str),
        lazy_parts={key.text(): _lazy_parts(row) for key, row in root["lazy"].items()},
        owners={key.text(): row.words(_requirement) for key, row in root["module"].items()},
        implied={key.text(): row.words(str) for key, row in root["implied"].items()},
        fast_moving=root["of-their-time"].only("packages")["packages"].words(str),
        mentions={key.text(): row.pattern() for key, row in root["mention"].items()},
        removals={key.parse(Version): row.pattern() for key, row in root["removed-in-python"].items()},
        names={key.text(): row.parse(_requirement) for key, row in root["name"].items()},
        extras=_extras(root["extras"].only("floors", "caps", "stale-caps")),
        rules=tuple(read_package_rule(key, row) for key, row in root["package-rule"].items()),
        released={key.text(): dict(row.words(_series_and_day)) for key, row in root["released"].items()},
    )


def _extras(row: Element) -> Extras:
    return Extras(row["floors"].words(str), row["caps"].words(str), row["stale-caps"].words(str))


def _backend(key: Element, row: Element) -> Backend:
    row.only("tools", "below")
    return Backend(key.text(), row["tools"].texts(), row["below"].maybe(Version))


def _lazy_parts(row: Element) -> tuple[str, ...]:
    return tuple(entry.matching(r"[\w.]+(:\w+)?", "MODULE or MODULE:ATTRIBUTE") for entry in row)


def _requirement(text: str) -> Requirement:
    requirement = Requirement(text)
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def _series_and_day(text: str) -> tuple[Version, str]:
    series, _, day = text.partition(":")
    return Version(series), day
