"""Why a package is in a lock, and what keeps it from being newer. All of it is read from the lock and the table."""

from __future__ import annotations

import contextlib
import difflib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from dsenv.errors import DsenvError, InputError
from dsenv.inputs.declarations import Declared
from dsenv.lock.graph import Key, Kind, asked_for, links_from, packages_of
from dsenv.lock.model import CondaFile, Lock, LockedFile
from dsenv.lock.own_inputs import read_own_inputs
from dsenv.lock.suitability import locked_rows
from dsenv.model.hold import Cause, Hold
from dsenv.model.parts import ALWAYS_INSTALLED, PACKAGE_PARTS, Part
from dsenv.model.requirements import marker_may_apply, parse_requirement
from dsenv.stack.not_newer import why_no_newer
from dsenv.stack.problem import Problem
from dsenv.table.model import Table

_PART_OF_CONDA: dict[str, Part] = {"python": "python", "gxx": "gxx", "cuda-nvcc-impl": "cuda", "cuda-nvcc": "cuda"}
_OTHER_NAMES = {"g++": "gxx", "nvcc": "cuda-nvcc-impl", "cuda": "cuda-nvcc-impl", "pytorch": "torch"}

_FINDERS = {"rule": "dsenv", "fix": "`dsenv fix`", "code": "your code", "notes": "a note", "time": "a date"}


class Explainer:
    def __init__(self, lock: Lock, base: Path, table: Table, others: tuple[Lock, ...] = ()) -> None:
        """`base` is where the lock's input files are looked for, and `others` are the file's other environments."""
        self.lock = lock
        self.base = base
        self.table = table
        self.others = others
        self.packages = packages_of(lock)
        self.asked = asked_for(lock)

    def find(self, name: str) -> Key:
        """Return the package of this name. PyPI's comes before conda's."""
        name = name.lower()
        for spelling in (name, _OTHER_NAMES.get(name, name)):
            for key in self.packages:
                if canonicalize_name(key[1]) == canonicalize_name(spelling):
                    return key
        close = difflib.get_close_matches(name, [key[1] for key in self.packages], n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else ""
        for other in self.others:
            if any(package.name == canonicalize_name(name) for package in (*other.python_packages, *other.conda)):
                hint = f"Another environment has it: dsenv why {canonicalize_name(name)} --env {other.name}"
        for recipe in self.lock.recipes:
            if any(tool.name == canonicalize_name(name) for tool in recipe.tools):
                hint = f"It only builds {recipe.package}, and is not installed."
        raise InputError("not-locked", f"{name} is not in the lock.", hint)

    def needs(self, key: Key) -> dict[Key, str]:
        """Return what a package requires, each with the requirement."""
        found: dict[Key, str] = {}
        for _, need, other in links_from(self.packages[key], self.packages):
            if other:
                found[other] = f"{found[other]} and {need}" if other in found else need
        return found

    @cached_property
    def dependents(self) -> dict[Key, dict[Key, str]]:
        """What requires each package, with the requirement."""
        found: dict[Key, dict[Key, str]] = defaultdict(dict)
        for key in self.packages:
            for other, need in self.needs(key).items():
                found[other][key] = need
        return found

    def own_reason(self, key: Key) -> str:
        """Return why the package would be there even if no other needed it, or else ""."""
        kind, name = key
        if asked := self.packages[key].links.asked:
            places = [str(entry.location) for entry in self._declared if entry.name == name and entry.location.file]
            return f"you asked for {' and '.join(asked)}" + (f" ({places[0]})" if places else "")
        if key in self.asked:
            return f"your project requires {' and '.join(self.asked[key])}"
        if part := self._part(key):
            return f"it is a part of the stack: {self.lock.stack.reasons.get(part, '')}".rstrip(": ")
        for added in self.lock.stack.added:
            if added.install and kind == "pypi" and added.name == name:
                return f"{_FINDERS[added.by]} added it: {added.reason}"
        if kind == "pypi" and name in ALWAYS_INSTALLED:
            return f"dsenv always installs it, as {ALWAYS_INSTALLED[name]}"
        if not self.dependents[key] and self.lock.has_links:
            return "the toolchain needs it" if kind == "conda" else "an extra or an override of yours brings it in"
        return ""

    def paths(self, key: Key) -> list[list[Key]]:
        """Return the shortest chain to the package from each package that has a reason of its own."""
        chains = {key: [key]}
        waiting = deque([key])
        while waiting:
            current = waiting.popleft()
            for dependent in sorted(self.dependents[current].keys() - chains.keys()):
                chains[dependent] = [dependent, *chains[current]]
                if not self.own_reason(dependent):
                    waiting.append(dependent)
        return [chain for start, chain in chains.items() if start != key and self.own_reason(start)]

    def holds(self, key: Key) -> list[Hold]:
        """Return all that rules a newer release out."""
        ranges = list(self._by_ranges(key))
        if key[0] == "pypi" and self.packages[key].version:
            ranges = _tightest_first(ranges, _release(self.packages[key]))
        found = [*ranges, *self._by_machines(key)]
        if key[0] == "pypi" and self.lock.request.exclude_newer:
            found.append(Hold("date", f"--exclude-newer allows nothing after {self.lock.request.exclude_newer}"))
        if not found:
            for other in self.others:
                theirs = Explainer(other, self.base, self.table)
                if key in theirs.packages and _release(theirs.packages[key]) == _release(self.packages[key]):
                    shared = f"it is kept the same as in the environment {other.name}, where"
                    found += [
                        Hold("environment", f"{shared} {hold.text}", hold.requirement) for hold in theirs.holds(key)[:1]
                    ]
        return list(dict.fromkeys(found))

    def _by_ranges(self, key: Key) -> Iterator[Hold]:
        kind, name = key
        package = self.packages[key]
        if not isinstance(package, CondaFile) and package in self.lock.direct:
            yield Hold("pin", f"you take it from {package.source}")
        own = [entry for entry in self._declared if entry.name == name and kind == "pypi"]
        written = {entry.text: f" ({entry.location})" if entry.location.file else "" for entry in own}
        overrides = {entry.text for entry in own if entry.is_override}
        for text, place in (written or dict.fromkeys(package.links.asked, "")).items():
            if _has_ceiling(kind, text):
                yield Hold("pin", f"{'your override is' if text in overrides else 'you ask for'} {text}{place}", text)
        for dependent, need in self.dependents[key].items():
            for clause in need.split(" and "):
                if _has_ceiling(kind, clause):
                    yield Hold("package", f"{_named(self.packages[dependent])} needs {clause}", clause)
        for added in self.lock.stack.added:
            if added.name == name and _has_ceiling("pypi", added.requirement):
                finder = "`dsenv fix` found" if added.by == "fix" else f"{_FINDERS[added.by]} sets"
                cause: Cause = "fix" if added.by == "fix" else added.cause
                yield Hold(cause, f"{finder} {added.requirement}: {added.reason}", added.requirement)

    def _by_machines(self, key: Key) -> Iterator[Hold]:
        for held in self.lock.held_back:
            if key == ("pypi", held.package):
                ending = f", and the target has {self.lock.target.glibc}" if held.by == "glibc" else ""
                yield Hold(held.by, f"{held}{ending}")
        part = self._part(key)
        if part and (asked := getattr(self.lock.request, part, "")):
            yield Hold("pin", f"you ask for {part} {asked}")
        if part in ("python", "gxx", "cuda"):
            yield Hold("rule", f"the stack has it: {self.lock.stack.reasons.get(part, '')}")
        rows = locked_rows(self.lock, self.table)
        if part in PACKAGE_PARTS and all(part in rows for part in PACKAGE_PARTS):
            for ranges in ((), self._ranges):  # what the machines alone rule out comes first
                options = replace(self.lock.request, requirements=(), editables=(), constraints=ranges, overrides=())
                with contextlib.suppress(DsenvError):  # an op that this table lacks, for one
                    yield from why_no_newer(Problem.of(self.table, self.lock.target, options), rows, part)

    @cached_property
    def _ranges(self) -> tuple[str, ...]:
        """What the user and the packages beyond the stack ask of other such packages. A newer stack may not meet it."""
        others = [package for package in self.lock.python_packages if package.name not in PACKAGE_PARTS]
        of_stack = (*PACKAGE_PARTS, *self.table.torch_family)
        needs = {parse_requirement(text) for other in others for text in (*other.links.asked, *other.links.needs)}
        return tuple(sorted(str(need) for need in needs if need.specifier and need.name not in of_stack))

    def _part(self, key: Key) -> Part | None:
        if key[0] == "conda":
            return _PART_OF_CONDA.get(key[1])
        return next((part for part in PACKAGE_PARTS if part == key[1]), None)

    @cached_property
    def _declared(self) -> list[Declared]:
        """The user's requirements, constraints and overrides. Without the input files, the lock's own must do."""
        platform = self.lock.target.platform
        try:
            own = read_own_inputs(self.lock, self.base)
        except InputError:
            return []
        entries = own.inputs.declared if own.may_quote else ()
        return [
            entry
            for entry in entries
            if entry.name and marker_may_apply(parse_requirement(entry.text).marker, platform)
        ]


def _named(package: LockedFile) -> str:
    return f"{package.name} {package.version}".rstrip()


def _release(package: LockedFile) -> str:
    return package.version.partition("+")[0]


def _tightest_first(holds: list[Hold], release: str) -> list[Hold]:
    """Put first the range that leaves the least room above the locked release: it is what holds the package there."""
    room = {
        hold: SpecifierSet(f">={release}") & parse_requirement(hold.requirement).specifier
        for hold in holds
        if hold.requirement
    }
    return sorted(
        holds, key=lambda hold: sum(hold in room and not room[hold].is_subset(other) for other in room.values())
    )


def _has_ceiling(kind: Kind, requirement: str) -> bool:
    if kind == "conda" and " " in requirement:
        return not all(clause.strip().startswith((">", "!")) for clause in requirement.partition(" ")[2].split(","))
    return not SpecifierSet(">=99999").is_subset(parse_requirement(requirement).specifier)
