"""An answer: the packages that uv picked, and the stack around them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.fetch.index import IndexFile
from dsenv.model.parts import ALWAYS_INSTALLED, PACKAGE_PARTS
from dsenv.model.request import FIND_LINKS
from dsenv.model.requirements import is_exact, marker_applies, parse_requirement, without_local
from dsenv.resolve.facts import Party
from dsenv.resolve.uv.needs import active_needs, declared_requirements
from dsenv.resolve.uv.releases import Release, files_by_version, list_releases
from dsenv.resolve.uv.resolution import Resolution, ResolvedPackage
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.describe import stack_versions
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.table.conditions import is_within


@dataclass(frozen=True, eq=False)
class Answer:
    resolver: PypiResolver
    problem: Problem  # the user's own, with the fixes and with what the compiled packages need
    stack: Combination
    resolution: Resolution
    best_stack: Combination  # what the stack would be on this Python, if no package had a say
    from_conda: Collection[str]  # the Python packages that conda installs, in place of those of the resolution

    @property
    def python(self) -> Version:
        return self.problem.python_in(self.stack)

    def applies(self, requirement: Requirement) -> bool:
        return marker_applies(requirement.marker, self.problem.target.platform, self.python)

    @cached_property
    def wanted(self) -> list[Requirement]:
        """The user's requirements whose markers apply."""
        return list(filter(self.applies, self.problem.request.wanted))

    @cached_property
    def asked(self) -> set[str]:
        """The names in the user's requirements, and in those of a folder that is installed in place."""
        folders = {parse_requirement(text).name for text in self.problem.request.editables} - {*PACKAGE_PARTS}
        of_folders = [need for name in folders for need in self.needs.get(name, ())]
        return {wanted.name for wanted in (*self.wanted, *of_folders)}

    @cached_property
    def own_packages(self) -> set[str]:
        """The asked packages that come from an index, and are no matter of the stack."""
        from_indexes = {name for name, package in self.resolution.items() if package.file}
        return (self.asked & from_indexes) - {*PACKAGE_PARTS, *self.problem.table.torch_family}

    @cached_property
    def packages(self) -> list[ResolvedPackage]:
        """Those that conda does not install, in the order of their names."""
        return [package for name, package in sorted(self.resolution.items()) if name not in self.from_conda]

    @cached_property
    def wheels(self) -> dict[str, IndexFile]:
        return {package.name: package.file for package in self.packages if package.file and package.has_wheel}

    @cached_property
    def versions(self) -> dict[str, Version]:
        return versions_in(self.resolution, self.problem) | stack_versions(self.stack)

    @cached_property
    def declared(self) -> dict[str, list[Requirement]]:
        """All that each package declares, including what only its extras need."""
        return declared_requirements(self.resolver, self.resolution, self.python)

    @cached_property
    def needs(self) -> dict[str, tuple[Requirement, ...]]:
        """What each package needs of the others."""
        return active_needs(self.declared, self.wanted, self.problem.target.platform, self.python)

    def needs_on(self, name: str) -> list[tuple[str, Requirement]]:
        """Return each package that needs `name`, with its requirement."""
        return [(other, need) for other, needs in self.needs.items() for need in needs if need.name == name]

    def objectors(self, name: str, version: Version) -> list[str]:
        """Return the packages that need another version of `name` than this."""
        return sorted({other for other, need in self.needs_on(name) if not is_within(version, need.specifier)})

    @cached_property
    def certain(self) -> list[Requirement]:
        """What is required whatever else moves: the user's requirements, and all that a pinned package needs."""
        certain, pinned = list(self.wanted), set()
        for requirement in certain:  # it grows
            if is_exact(requirement) and requirement.name not in pinned:
                pinned.add(requirement.name)
                certain += self.needs.get(requirement.name, ())
        return certain

    def may_be(self, name: str, version: Version) -> bool:
        """Return whether the user's pins allow this version."""
        return all(is_within(version, limit.specifier) for limit in self._limits.get(name, ()))

    @cached_property
    def _limits(self) -> dict[str, list[Requirement]]:
        limits: dict[str, list[Requirement]] = {}
        for limit in (*self.certain, *filter(self.applies, self.problem.request.limits)):
            limits.setdefault(limit.name, []).append(limit)
        return limits

    def releases(self, name: str) -> list[Release]:
        """Return the package's final releases that the target could install, oldest first."""
        package = self.resolution.get(name)
        if package and not package.file:
            return []
        return list_releases(self.resolver.indexes, self.problem, name, self.stack["python"].version)

    def without_fitting_wheel(self, name: str) -> set[Version]:
        """Return the releases that have wheels only for other machines, so that they would be compiled."""
        indexes = self.resolver.indexes
        if name not in self.wheels or name in PACKAGE_PARTS:
            return set()
        published = files_by_version(indexes.files(indexes.index_of(name), name)).keys()
        return published - {self.versions[name], *(release.version for release in self.releases(name))}

    def newer_releases(self, name: str) -> list[Version]:
        """Return the versions above the answer's that the user's pins allow, oldest first."""
        newer = [release.version for release in self.releases(name) if release.version > self.versions[name]]
        return [version for version in newer if self.may_be(name, version)]

    def party(self, name: str, offends: Callable[[Version], bool]) -> Party:
        """Return the party of a package's versions that `offends` is true of."""
        known = self._known_versions(name)
        offending = frozenset(filter(offends, known))
        is_there = name in (*PACKAGE_PARTS, *ALWAYS_INSTALLED) or any(need.name == name for need in self.certain)
        is_given = is_there and not any(self.may_be(name, version) for version in known - offending)
        return Party(name, offending, is_given, has_wheel=name in self.wheels)

    def _known_versions(self, name: str) -> set[Version]:
        """Return every version that uv could pick."""
        if name in PACKAGE_PARTS:
            return {row.version for row in self.problem.options[name]}
        indexes = self.resolver.indexes
        files = []
        if self.resolution[name].file:
            files = [*indexes.files(indexes.index_of(name), name), *indexes.files(FIND_LINKS, name)]
        return {self.versions[name], *(file.version for file in files if file.version)}


def versions_in(resolution: Resolution, problem: Problem) -> dict[str, Version]:
    """Return the version of each package that has told it. The stack decides the torch family's local part."""
    versions = {}
    for name, package in resolution.items():
        if version := package.entry.version:
            versions[name] = without_local(version) if name in problem.table.torch_family else version
    return versions
