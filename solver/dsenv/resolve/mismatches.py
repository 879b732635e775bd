"""Find the packages in a resolution that do not work together, although none of them declares that.

The sources are the table's package rules, the bounds in a package's extras, the names that a package uses when it is
imported, and releases that were yanked or are only namesakes.
"""

from __future__ import annotations

import bisect
import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from dsenv.fetch.index import IndexFile
from dsenv.model.request import PYPI
from dsenv.model.requirements import marker_applies, parse_declared, parse_requirement, without_local
from dsenv.resolve.stack_fit import Fit
from dsenv.resolve.uv.releases import list_releases, short
from dsenv.resolve.uv.resolution import ResolvedPackage
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.describe import stack_versions
from dsenv.stack.model import Added
from dsenv.table.conditions import is_within
from dsenv.table.rules import Rule
from dsenv.util.threads import in_parallel

# Reading a wheel's code means downloading it. A larger one is read, in pieces, only if the user asked for it.
_SMALL_WHEEL = 2 << 20


@dataclass(frozen=True)
class Mismatch:
    key: str  # the same for the same kind of trouble in another resolution
    packages: tuple[str, ...]
    reason: str
    remedies: Callable[[], list[Added]]  # each one alone may mend it. Finding them can take requests.
    precaution: bool = False  # it fails only for some uses
    is_fatal: bool = False  # no lock is written with it, unless the user accepts it
    is_doubtful: bool = False  # it may never matter, so no other package that was asked for goes back for it
    is_notice: bool = False  # its reason is all that the user is told
    wrong_results: bool = False

    @property
    def rule(self) -> str:
        """What `--accept` and the lock call it."""
        return re.sub(r"[^\w.]+", "-", self.key).strip("-")


def versions_of(fit: Fit) -> dict[str, Version]:
    """Return each package's version, as the package rules see it."""
    versions = {}
    for name, package in fit.resolution.items():
        with contextlib.suppress(InvalidVersion):  # only its build will tell
            versions[name] = Version(package.version)
    return versions | stack_versions(fit.answer)


class MismatchFinder:
    def __init__(self, resolver: PypiResolver, fit: Fit, from_conda: Collection[str]) -> None:
        """`from_conda` names the Python packages that conda installs."""
        self.resolver = resolver
        self.indexes = resolver.indexes
        self.fit = fit
        self.rows = fit.problem.table.packages
        self.python = fit.python
        self.versions = versions_of(fit)
        self.present = {*fit.resolution, *from_conda}

    def find(self) -> list[Mismatch]:
        packages = [package for _, package in sorted(self.fit.resolution.items())]
        in_parallel(lambda package: self.resolver.requirements_of(package, self.python), packages)
        found = [mismatch for package in packages for mismatch in self._in_extras(package)]
        found += self._in_imports(packages)
        found += [mismatch for package in packages for mismatch in self._in_itself(package)]
        found += [mismatch for rule in self.rows.rules if (mismatch := self._of_rule(rule))]
        return found

    def _of_rule(self, rule: Rule) -> Mismatch | None:
        unmet = rule.unmet(self.versions, has_gpu=bool(self.fit.problem.target.gpus))
        if not unmet:
            return None
        names = rule.packages(unmet)
        remedies = [_limit(requirement, rule.reason, names) for requirement in rule.ways_out(unmet)]
        return Mismatch(
            rule.name,
            names,
            rule.reason,
            lambda: remedies,
            precaution=rule.severity in ("precaution", "doubt"),
            is_fatal=rule.severity == "fatal",
            is_doubtful=rule.severity == "doubt",
            wrong_results=rule.wrong_results,
        )

    def _in_itself(self, package: ResolvedPackage) -> Iterator[Mismatch]:
        name, version = package.name, package.version
        if (why := self.fit.problem.table.binaries.namesakes.get(name)) and package.index == PYPI:
            is_asked = any(wanted.name == name for wanted in self.fit.problem.request.wanted)
            yield Mismatch(f"namesake {name}", (name,), why, list, is_fatal=is_asked, is_notice=True)
        if (name, version) in self.resolver.yanked:
            reason = f"{name} {version} was yanked{self.resolver.yanked[name, version]}"
            remedies = [_limit(f"{name}!={version}", reason, ())]
            needs = [need for needs in self.fit.needs(self.resolver).values() for need in needs]
            pins = [need for need in (*self.fit.problem.request.limits, *needs) if need.name == name]
            is_pinned = any(
                one.operator in ("==", "===") and "*" not in one.version for pin in pins for one in pin.specifier
            )
            yield Mismatch(
                f"yanked {name}",
                (name,),
                reason,
                list if is_pinned else lambda: remedies,
                is_fatal=not is_pinned,
                is_notice=True,
            )

    def _in_extras(self, package: ResolvedPackage) -> Iterator[Mismatch]:
        """The extra `torch` of transformers says which torch it needs, whether or not the user asked for that extra."""
        for name, (extra, wanted) in self._bounds(
            package.name, self.resolver.requirements_of(package, self.python)
        ).items():
            names = (package.name, name)
            reason = f"the extra `{extra}` of {package.name} asks for {name}{wanted}"
            remedies = partial(self._remedies_for_bound, package, Requirement(f"{name}{wanted}"), reason)
            yield Mismatch(f"extra {package.name} {name}", names, reason, remedies)

    def _bounds(self, package: str, declared: Iterable[Requirement]) -> dict[str, tuple[str, SpecifierSet]]:
        """Return the bounds that the resolution breaks, each with the extra that states it."""
        extras = self.rows.extras
        in_use = [name for name in extras.floors if name in self.versions]
        broken = {}
        for need in declared:
            if need.name not in in_use or need.name == package or "extra" not in str(need.marker):
                continue
            obeys_caps = need.name in extras.caps and package not in extras.stale_caps
            kept = [clause for clause in need.specifier if obeys_caps or clause.operator in (">=", ">", "!=")]
            wanted = SpecifierSet(",".join(map(str, kept)))
            platform = self.fit.problem.target.platform
            stating = [extra for extra in in_use if marker_applies(need.marker, platform, self.python, extra)]
            if stating and not is_within(self.versions[need.name], wanted):
                broken[need.name] = (need.name if need.name in stating else stating[0], wanted)
        return broken

    def _remedies_for_bound(self, package: ResolvedPackage, need: Requirement, reason: str) -> list[Added]:
        def has_bound(wheel: IndexFile) -> bool:
            declared = filter(None, map(parse_declared, self.indexes.read_wheel(wheel).requires))
            return need.name in self._bounds(package.name, declared)

        remedies = [_limit(str(need), reason, (package.name,))]
        if self._is_too_old(need) and (first := first_release_that(self.resolver, self.fit, package, has_bound)):
            version = self.versions[need.name]
            why = f"from {first} on, {package.name} asks in its extras for a newer {need.name} than {version}"
            remedies.append(_limit(f"{package.name}<{first}", why, (need.name,)))
        return remedies

    def _in_imports(self, packages: list[ResolvedPackage]) -> Iterator[Mismatch]:
        wheels = {package.name: package.file for package in packages if package.file and package.has_wheel}
        facts = {name: self.indexes.read_wheel(wheel) for name, wheel in wheels.items()}
        modules = {module for one in facts.values() for module in one.modules}
        asked = {wanted.name for wanted in self.fit.problem.request.wanted} - set(self.indexes.stack_packages)
        readable = [name for name in wheels if name in asked or facts[name].size <= _SMALL_WHEEL]
        all_used = in_parallel(lambda name: self.indexes.names_used_on_import(wheels[name], name), readable)
        for name, used in zip(readable, all_used, strict=True):
            for module in sorted({one.partition(".")[0] for one in used} - modules):
                yield from self._missing_module(name, module)
            for dotted, need in self.rows.names.items():
                lacks_it = need.name in self.versions and not is_within(self.versions[need.name], need.specifier)
                if lacks_it and _uses(used, dotted):
                    yield self._missing_name(self.fit.resolution[name], dotted, need)

    def _missing_module(self, importer: str, module: str) -> Iterator[Mismatch]:
        owners = self.rows.owners.get(module, ())
        if owners and self.present.isdisjoint(owner.name for owner in owners):
            reason = f"{importer} imports {module}, and does not declare that"
            remedy = Added(str(owners[0]), reason, because_of=(importer,), install=True)
            yield Mismatch(f"module {module}", (importer,), reason, lambda: [remedy])

    def _missing_name(self, package: ResolvedPackage, dotted: str, need: Requirement) -> Mismatch:
        reason = f"{package.name} uses {dotted}, which only {need} has"

        def uses_it(wheel: IndexFile) -> bool:
            return _uses(self.indexes.names_used_on_import(wheel, package.name), dotted)

        def remedies() -> list[Added]:
            found = [_limit(str(need), reason, (package.name,))]
            if self._is_too_old(need) and (first := first_release_that(self.resolver, self.fit, package, uses_it)):
                found.append(_limit(f"{package.name}<{first}", f"from {first} on, {reason}", (need.name,)))
            return found

        is_imported = any(wanted.name == package.name for wanted in self.fit.problem.request.wanted)
        names = (package.name, need.name)
        return Mismatch(f"name {package.name} {dotted}", names, reason, remedies, is_fatal=is_imported)

    def _is_too_old(self, need: Requirement) -> bool:
        return need.specifier.is_disjoint(SpecifierSet(f"<={self.versions[need.name].public}"))


def first_release_that(
    resolver: PypiResolver, fit: Fit, package: ResolvedPackage, holds: Callable[[IndexFile], bool]
) -> str:
    """Return the release from which on `holds` is true, as it is for `package`. It is "" if it always was."""
    if not package.file:
        return ""
    version = Version(package.version)
    releases = list_releases(resolver.indexes, fit.problem, package.name, fit.answer["python"].version)
    older = [(release.version, release.wheel) for release in releases if release.wheel and release.version < version]
    at = bisect.bisect_left(older, True, key=lambda release: holds(release[1]))
    if at == 0:
        return ""
    return short(without_local(older[at][0] if at < len(older) else version))


def _uses(used: Iterable[str], dotted: str) -> bool:
    return any(name == dotted or name.startswith(f"{dotted}.") for name in used)


def _limit(requirement: str, reason: str, packages: Iterable[str]) -> Added:
    name = parse_requirement(requirement).name
    return Added(requirement, reason, because_of=tuple(other for other in packages if other != name))
