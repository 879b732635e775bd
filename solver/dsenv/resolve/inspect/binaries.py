"""Find the wheels whose compiled code does not fit torch, the machines or each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial

from packaging.version import Version

from dsenv.fetch.index import IndexFile
from dsenv.model.binary import BinaryNeeds, without_cuda_suffix
from dsenv.model.machine import Driver
from dsenv.model.request import PYPI
from dsenv.model.requirements import parse_declared
from dsenv.resolve.inspect.binary_needs import needs_of_direct_wheel, needs_of_wheel, needs_without_reading
from dsenv.resolve.inspect.compiled import is_direct_wheel
from dsenv.resolve.mismatches import Mismatch, first_release_that
from dsenv.resolve.stack_fit import Fit
from dsenv.resolve.uv.releases import list_releases, short
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack import binaries
from dsenv.stack.model import Added
from dsenv.table.rows import Torch
from dsenv.util.threads import in_parallel

_MOST_RELEASES = 30  # whose libraries are read, in the search for one that fits
_RUNTIME = "nvidia-cuda-runtime"


class Binaries:
    """The compiled wheels of one resolution."""

    def __init__(self, resolver: PypiResolver, fit: Fit, from_conda: Collection[str]) -> None:
        """`from_conda` names the Python packages that conda installs, whose wheels are not used."""
        self.resolver = resolver
        self.indexes = resolver.indexes
        self.fit = fit
        self.table = fit.problem.table
        self.target = fit.problem.target
        self.torch = fit.answer["torch"]
        packages = [package for name, package in sorted(fit.resolution.items()) if name not in from_conda]
        self.wheels = {package.name: package.file for package in packages if package.file and package.has_wheel}

    @cached_property
    def of_torch(self) -> set[str]:
        """torch and all that it requires. Those fit it."""
        needs = self.fit.needs(self.resolver)
        found, waiting = set(), ["torch"]
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += [need.name for need in needs.get(name, ())]
        return found

    @cached_property
    def needs(self) -> dict[str, BinaryNeeds]:
        """By package, for all wheels but torch's own."""
        names = [name for name in self.wheels if name not in self.of_torch]
        read = in_parallel(lambda name: needs_of_wheel(self.indexes, self.table, self.wheels[name]), names)
        needs = dict(zip(names, read, strict=True))
        for package in filter(is_direct_wheel, self.fit.resolution.values()):
            needs[package.name] = needs_of_direct_wheel(self.resolver, self.table, package)[1]
        return needs

    def oldest_driver(self) -> Driver | None:
        """Return the driver that the wheels need. One that the target cannot run was warned of, and does not count."""
        used = [needs for name, needs in self.needs.items() if not self._is_spare(name, needs)]
        runnable = [needs for needs in used if not binaries.driver_misfit(self.table, self.target, needs)]
        drivers = filter(None, (binaries.oldest_driver(self.table, needs) for needs in runnable))
        return max(drivers, key=lambda driver: driver.version, default=None)

    def oldest_glibc(self) -> Version:
        versions = [Version(needs.glibc) for needs in self.needs.values() if needs.glibc]
        return max((version for version in versions if version <= self.target.glibc), default=Version("2.0"))

    def mismatches(self) -> list[Mismatch]:
        found = list(self._overlaps())
        for name, needs in self.needs.items():
            if why := self._misfit(name, needs):
                reason = f"{name} {self.fit.resolution[name].version} {why}"
                mismatch = Mismatch(f"binary {name}", (name,), reason, partial(self._remedies, name, needs, reason))
                if self._is_sure(name, needs):
                    found.append(replace(mismatch, is_fatal=True))
                else:
                    found.append(replace(mismatch, precaution=True, is_doubtful=True))
        return found

    def _misfit(self, name: str, needs: BinaryNeeds) -> str:
        why = binaries.torch_misfit(self.table, needs, self.torch) or binaries.glibc_misfit(self.target, needs)
        if why or not binaries.cuda_misfit(needs, self.torch) or self._is_spare(name, needs):
            return why
        if why := binaries.driver_misfit(self.table, self.target, needs):
            return why
        if needs.brings_runtime or name.startswith("nvidia-") or self._has_runtime_for(needs):
            return ""
        return f"{binaries.cuda_misfit(needs, self.torch)}, and no package brings its CUDA libraries"

    def _is_sure(self, name: str, needs: BinaryNeeds) -> bool:
        """A library that some other package brings along may never be loaded."""
        if needs.links_torch or binaries.glibc_misfit(self.target, needs):
            return True
        is_asked = any(wanted.name == name for wanted in self.fit.problem.request.wanted)
        is_too_new = bool(binaries.driver_misfit(self.table, self.target, needs))
        return is_too_new and (is_asked or without_cuda_suffix(name) != name)

    def _is_spare(self, name: str, needs: BinaryNeeds) -> bool:
        """Return whether it is one of a package's builds for several CUDAs, of which torch's is there too."""
        stem = without_cuda_suffix(name)
        if stem == name or self.torch.cuda is None or self.torch.cuda.major in needs.cuda:
            return False
        sibling = f"{stem}-cu{self.torch.cuda.major}"
        return sibling in self.fit.resolution and sibling not in self.of_torch

    def _has_runtime_for(self, needs: BinaryNeeds) -> bool:
        runtimes = [one for name, one in self.fit.resolution.items() if without_cuda_suffix(name) == _RUNTIME]
        return any(Version(runtime.version).major in needs.cuda for runtime in runtimes)

    def _overlaps(self) -> Iterator[Mismatch]:
        """Yield a mismatch for each two wheels that have different libraries under one path."""
        owners: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for name in sorted(self.wheels, key=lambda name: name in self.of_torch):
            for path, checksum in self.indexes.read_wheel(self.wheels[name]).libraries.items():
                owners[path].append((name, checksum))
        pairs: dict[tuple[str, str], str] = {}
        for path, ((first, checksum), *others) in sorted(owners.items(), reverse=True):
            pairs |= {(first, second): path for second, other in others if other != checksum}
        for names, path in sorted(pairs.items()):
            reason = f"{' and '.join(names)} both write {path}"
            if all(map(self.table.binaries.interchangeable.fullmatch, names)):
                notice = f"{reason}, so only one of them is used"
                yield Mismatch(f"overlap {names}", names, notice, list, precaution=True, is_notice=True)
            else:
                remedies = partial(self._remedies_for_overlap, names, reason)
                yield Mismatch(f"overlap {names}", names, reason, remedies, is_fatal=True)

    def _remedies_for_overlap(self, names: tuple[str, str], reason: str) -> list[Added]:
        remedies = []
        for name in (name for name in names if name not in self.of_torch):
            if binaries.cuda_misfit(self.needs[name], self.torch):
                remedies += self._other_torch(name, self.needs[name], reason)
            remedies += self._older_dependents(name, reason)
        return remedies

    def _remedies(self, name: str, needs: BinaryNeeds, reason: str) -> list[Added]:
        remedies = self._other_torch(name, needs, reason) if binaries.misfit(self.table, needs, self.torch) else []
        if name not in self.wheels:
            return remedies
        return remedies + (self._other_release(name, reason) or self._older_dependents(name, reason))

    def _other_torch(self, name: str, needs: BinaryNeeds, reason: str) -> list[Added]:
        problem = self.fit.problem
        rows = [torch for torch in problem.torches if torch.index == self.torch.index]
        fitting = [torch for torch in rows if not binaries.misfit(self.table, needs, torch)]
        answer = problem.among("torch", fitting).any_answer()
        if answer is None:
            return []
        if self.torch.index != PYPI:  # a release has a build for each CUDA there
            return [Added(f"torch=={answer['torch']}", reason, because_of=(name,))]
        return [Added(f"torch{_range_of(fitting, rows)}", reason, because_of=(name,))]

    def _other_release(self, name: str, reason: str) -> list[Added]:
        """Return a requirement for the newest release that fits. One without libraries is only a placeholder."""
        releases = list_releases(self.indexes, self.fit.problem, name, self.fit.answer["python"].version)
        wheels = [(release.version, release.wheel) for release in reversed(releases) if release.wheel]
        likely = [pair for pair in wheels if not self._misfit(name, needs_without_reading(self.table, pair[1].name))]
        for version, file in likely[:_MOST_RELEASES]:
            if self.indexes.read_wheel(file).libraries and self._fits(name, file):
                newer = [other for other, _ in wheels if other > version]
                return [Added(name + self._range_around(name, version, newer), reason, because_of=("torch",))]
        return []

    def _fits(self, name: str, file: IndexFile) -> bool:
        return not self._misfit(name, needs_of_wheel(self.indexes, self.table, file))

    def _range_around(self, name: str, version: Version, newer: list[Version]) -> str:
        if version.local or any(other.local or other.base_version == version.base_version for other in newer[-1:]):
            return f"=={version}"
        bounds = [f">={short(version)}"] if version > Version(self.fit.resolution[name].version) else []
        return ",".join([*bounds, *(f"<{short(other)}" for other in newer[-1:])])

    def _older_dependents(self, name: str, reason: str) -> list[Added]:
        """Return, for each package that requires `name`, a requirement for its last release that did not."""

        def requires_it(wheel: IndexFile) -> bool:
            declared = filter(None, map(parse_declared, self.indexes.read_wheel(wheel).requires))
            return any(need.name == name and "extra" not in str(need.marker) for need in declared)

        remedies = []
        for other in (other for other, wheel in self.wheels.items() if requires_it(wheel)):
            if first := first_release_that(self.resolver, self.fit, self.fit.resolution[other], requires_it):
                why = f"from {first} on, {other} requires {name}, and {reason}"
                remedies.append(Added(f"{other}<{first}", why, because_of=("torch",)))
        return remedies


def _range_of(fitting: list[Torch], rows: list[Torch]) -> str:
    """Return the bounds of the fitting releases, where there are others beyond them."""
    oldest, newest = min(torch.release for torch in fitting), max(torch.release for torch in fitting)
    bounds = [f">={short(oldest)}"] if any(torch.release < oldest for torch in rows) else []
    if newer := [torch.release for torch in rows if torch.release > newest]:
        bounds.append(f"<{short(min(newer))}")
    return ",".join(bounds)
