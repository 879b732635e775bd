"""Say for each package without a wheel whether it is prebuilt or compiled, and what packages need from conda."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dsenv.fetch.direct import fetch_source
from dsenv.inputs.conda_specs import parse_conda_spec
from dsenv.metadata.build_facts import BuildFacts, read_build_facts
from dsenv.metadata.source_package import SourcePackage, read_source_package
from dsenv.model.requirements import parse_requirement
from dsenv.resolve.answer import Answer
from dsenv.resolve.uv.direct import address_of
from dsenv.resolve.uv.resolution import ResolvedPackage
from dsenv.stack.extensions import PrebuiltWheel, WantedExtension
from dsenv.stack.model import PlannedBuild
from dsenv.table.binaries import Native
from dsenv.table.extensions import Sdist

_SECONDS_FOR_CRATES = 180  # an sdist does not hold the crates that it builds on


class Builds:
    """The packages of one answer, but for those that conda installs."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer
        self.resolver = answer.resolver
        self.table = answer.problem.table
        self.packages = answer.packages
        self.prebuilt = {package.name: wheel for package in self.packages if (wheel := self._prebuilt(package))}
        self.to_build = [
            package
            for package in self.packages
            if not (package.has_wheel or package.is_direct_wheel or package.name in self.prebuilt)
        ]

    def planned(self) -> list[PlannedBuild]:
        """Return the prebuilt extensions, and the packages that have something to compile."""
        builds = []
        for package in self.packages:
            if wheel := self.prebuilt.get(package.name):
                builds.append(PlannedBuild(package.name, package.version, prebuilt=wheel.file))
            elif package in self.to_build and (minutes := self.minutes(package)):
                builds.append(PlannedBuild(package.name, package.version, archs=self.archs(package), minutes=minutes))
        return builds

    def archs(self, package: ResolvedPackage) -> tuple[str, ...]:
        """Return what an extension is compiled for. Any other package goes by the stack's `arch_list`."""
        found = self._extension(package)
        if not found or "cuda" not in self.answer.stack:
            return ()
        wanted, sdist = found
        return tuple(map(str, wanted.archs_to_compile(sdist, self.answer.stack["cuda"])))

    def minutes(self, package: ResolvedPackage) -> int:
        """Return roughly how long one core compiles it."""
        if package.name == "deepspeed":  # its ops are built later
            return 0
        if found := self._extension(package):
            wanted, sdist = found
            return math.ceil(sdist.files * wanted.extension.seconds * max(1, len(self.archs(package))) / 60)
        sources = self.facts(package).sources
        seconds = {
            ending: count * self.table.binaries.compile_seconds.get(ending, 0) for ending, count in sources.items()
        }
        if "cu" in seconds:
            seconds["cu"] *= len(self.answer.problem.target.gpus)
        if "rs" in seconds:
            seconds["rs"] += _SECONDS_FOR_CRATES
        return math.ceil(sum(seconds.values()) / 60)

    def native_needs(self) -> tuple[dict[str, tuple[str, ...]], list[str]]:
        """Return the conda specs that each package needs, and what to warn of."""
        specs: dict[str, tuple[str, ...]] = {}
        warnings = []
        for name, native in self._natives():
            specs[name] = specs.get(name, ()) + native.conda
            if native.warning:
                warnings.append(f"{name} has no wheel that fits, and {native.warning}.")
        return specs, warnings

    def _natives(self) -> Iterator[tuple[str, Native]]:
        """Yield each package with each of its native needs, unless the site or the user's conda packages meet that."""
        request = self.answer.problem.request
        own = {parse_conda_spec(spec).name for spec in request.conda}
        for package in self.packages:
            tools = None
            if package in self.to_build:
                tools = [parse_requirement(text).name for text in self.source(package).build_requires]
            for native in self.table.binaries.natives:
                is_met = native.name in request.use_site or not own.isdisjoint((native.name, *native.instead))
                if native.is_needed_by(package.name, package.entry.version, tools) and not is_met:
                    yield package.name, native

    def source(self, package: ResolvedPackage) -> SourcePackage:
        if package.file:
            return self.resolver.indexes.read_sdist(package.file)
        return read_source_package(*fetch_source(self.resolver.downloads, address_of(package, self.resolver.request)))

    def facts(self, package: ResolvedPackage) -> BuildFacts:
        if package.file:
            return self.resolver.indexes.read_build_facts(package.file)
        return read_build_facts(*fetch_source(self.resolver.downloads, address_of(package, self.resolver.request)))

    def _prebuilt(self, package: ResolvedPackage) -> PrebuiltWheel | None:
        found = self._extension(package)
        return found[0].prebuilt(found[1], self.answer.stack) if found else None

    def _extension(self, package: ResolvedPackage) -> tuple[WantedExtension, Sdist] | None:
        wanted = self.answer.problem.extensions.get(package.name)
        if wanted is None or package.has_wheel:
            return None
        matching = [sdist for sdist in wanted.sdists if wanted.is_direct or sdist.version == package.entry.version]
        return (wanted, matching[0]) if matching else None
