"""The faults of wheels whose compiled code does not fit torch, the machines or each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from packaging.version import Version

from dsenv.fetch.index import IndexFile
from dsenv.model.binary import BinaryNeeds, without_cuda_suffix
from dsenv.model.hold import Hold
from dsenv.model.machine import Driver
from dsenv.model.request import PYPI
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Case, Clash, Strength, rule_name
from dsenv.resolve.inspect.binary_needs import needs_of_direct_wheel, needs_of_wheel, needs_without_reading
from dsenv.resolve.inspect.older_releases import NO_FLOOR, read_older, spans
from dsenv.stack import binaries
from dsenv.util.graph import reachable
from dsenv.util.threads import in_parallel

_READERS = 2  # each unpacks tens of megabytes

_MOST_RELEASES = 30  # whose libraries are read, in the search for one that fits
_RUNTIME = "nvidia-cuda-runtime"


class Binaries:
    """The compiled wheels of one answer."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer
        self.indexes = answer.resolver.indexes
        self.table = answer.problem.table
        self.target = answer.problem.target
        self.torch = answer.stack["torch"]
        # torch and all that it requires. Those fit it.
        self.of_torch = reachable(["torch"], lambda name: [need.name for need in answer.needs.get(name, ())])
        self.wheels = answer.wheels
        if self.torch.index != PYPI and "torch" in self.wheels and answer.resolution["torch"].index == PYPI:
            stand_ins = {*self.of_torch, *self.table.torch_family}  # of a plan, for the PyTorch index's
            self.wheels = {name: wheel for name, wheel in self.wheels.items() if name not in stand_ins}

    @cached_property
    def needs(self) -> dict[str, BinaryNeeds]:
        """By package, for all wheels but torch's own."""
        names = [name for name in self.wheels if name not in self.of_torch]
        read = in_parallel(lambda name: needs_of_wheel(self.indexes, self.table, self.wheels[name]), names, _READERS)
        needs = dict(zip(names, read, strict=True))
        for package in self.answer.packages:
            if package.is_direct_wheel:
                needs[package.name] = needs_of_direct_wheel(self.answer.resolver, self.table, package)[1]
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

    def faults(self) -> Iterator[Clash]:
        yield from self._overlaps()
        for name, needs in self.needs.items():
            if self._misfit(name, needs):
                cases = tuple(self._cases(name, needs))
                strength = Strength.FATAL if self._is_sure(name, needs) else Strength.DOUBT
                rule = rule_name("binary", name)
                yield Clash(strength=strength, rule=rule, packages=(name,), reason=cases[0].reason, cases=cases)

    def _misfit(self, name: str, needs: BinaryNeeds) -> Hold | None:
        """Return why the wheel cannot be loaded here, as the end of a sentence about it."""
        if why := binaries.torch_misfit(self.table, needs, self.torch):
            return Hold("rule", why)
        if why := binaries.glibc_misfit(self.target, needs):
            return Hold("glibc", why)
        if not binaries.cuda_misfit(needs, self.torch) or self._is_spare(name, needs):
            return None
        if why := binaries.driver_misfit(self.table, self.target, needs):
            return Hold("driver", why)
        if needs.brings_runtime or name.startswith("nvidia-") or self._has_runtime_for(needs):
            return None
        return Hold("rule", f"{binaries.cuda_misfit(needs, self.torch)}, and no package brings its CUDA libraries")

    def _cases(self, name: str, own: BinaryNeeds) -> Iterator[Case]:
        """Yield the cases of the answer's release, and of the older ones down to the first that fits."""
        found, floor = {self.answer.versions[name]: own}, NO_FLOOR
        older = read_older(self.answer, name, lambda wheel: self._needs_of_older(name, wheel))
        for release, needs in islice(older, _MOST_RELEASES):
            if needs and not self._misfit(name, needs):
                floor = release
                break
            if needs:
                found[release] = needs
        for party, oldest, needs in spans(self.answer, name, found, floor):
            misfit = self._misfit(name, needs)
            assert misfit
            parties, by_torch = [party], {}
            if misfit.cause == "rule":
                whys = {row.version: binaries.misfit(self.table, needs, row) for row in self.answer.problem.torches}
                by_torch = {torch: f"{name} {oldest} {why}" for torch, why in whys.items() if why}
                parties.append(self.answer.party("torch", by_torch.__contains__))
                by_torch.pop(self.torch.version, None)
            yield Case(tuple(parties), f"{name} {oldest} {misfit.text}", misfit.cause, by_torch)

    def _needs_of_older(self, name: str, wheel: IndexFile) -> BinaryNeeds | None:
        """Return None for a wheel without libraries. It is only a placeholder, and no way out."""
        stated = needs_without_reading(self.table, wheel.name)
        if self._misfit(name, stated):
            return stated
        return needs_of_wheel(self.indexes, self.table, wheel) if self.indexes.read_wheel(wheel).libraries else None

    def _is_sure(self, name: str, needs: BinaryNeeds) -> bool:
        """A library that some other package brings along may never be loaded."""
        if needs.links_torch or binaries.glibc_misfit(self.target, needs):
            return True
        is_too_new = bool(binaries.driver_misfit(self.table, self.target, needs))
        return is_too_new and (name in self.answer.asked or without_cuda_suffix(name) != name)

    def _is_spare(self, name: str, needs: BinaryNeeds) -> bool:
        """Return whether it is one of a package's builds for several CUDAs, of which torch's is there too."""
        stem = without_cuda_suffix(name)
        if stem == name or self.torch.cuda is None or self.torch.cuda.major in needs.cuda:
            return False
        sibling = f"{stem}-cu{self.torch.cuda.major}"
        return sibling in self.answer.resolution and sibling not in self.of_torch

    def _has_runtime_for(self, needs: BinaryNeeds) -> bool:
        versions = self.answer.versions
        return any(without_cuda_suffix(name) == _RUNTIME and versions[name].major in needs.cuda for name in self.wheels)

    def _overlaps(self) -> Iterator[Clash]:
        """Yield a fault for each two wheels that have different libraries under one path."""
        owners: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for name in sorted(self.wheels, key=lambda name: name in self.of_torch):
            for path, checksum in self.indexes.read_wheel(self.wheels[name]).libraries.items():
                owners[path].append((name, checksum))
        pairs: dict[tuple[str, str], str] = {}
        for path, ((first, checksum), *others) in sorted(owners.items(), reverse=True):
            pairs |= {(first, second): path for second, other in others if other != checksum}
        for names, path in sorted(pairs.items()):
            reason = f"{' and '.join(names)} both write {path}"
            is_harmless = all(map(self.table.binaries.interchangeable.fullmatch, names))
            yield Clash(
                strength=Strength.NOTICE if is_harmless else Strength.FATAL,
                rule=rule_name("overlap", *names),
                packages=names,
                reason=f"{reason}, so only one of them is used" if is_harmless else reason,
                is_told_bare=is_harmless,
                cases=(Case(tuple(self.answer.party(name, lambda _: True) for name in names), reason),),
            )
