"""Learn from a resolution which compiled packages the stack has to suit, and which stacks spare a build."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from functools import cache, partial

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from dsenv.errors import NoFitError
from dsenv.fetch.direct import fetch_source
from dsenv.fetch.urls import file_name
from dsenv.metadata import extension_sdist
from dsenv.model.cutoff import last_day
from dsenv.model.parts import Part
from dsenv.model.request import PYPI
from dsenv.resolve.inspect.binary_needs import needs_of_direct_wheel
from dsenv.resolve.stack_fit import Fit
from dsenv.resolve.uv.direct import address_of
from dsenv.resolve.uv.linked_wheels import fitting_wheels, linked_wheels
from dsenv.resolve.uv.resolution import ResolvedPackage
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.binaries import glibc_misfit, wheel_check
from dsenv.stack.check import Check, Given
from dsenv.stack.extensions import WantedExtension
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.table.conditions import is_within
from dsenv.table.extensions import Extension, Sdist, read_sdist_row
from dsenv.util.schema import Element

NO_BINARY = "no-binary"


def with_compiled_packages(problem: Problem, fit: Fit, resolver: PypiResolver) -> Problem:
    """Return the problem with checks for the fit's extensions and named wheels. It is the same object if it has all."""
    for package in fit.resolution.values():
        extension = problem.table.extensions.get(package.name)
        if is_direct_wheel(package):
            problem = _with_named_wheel(problem, package, resolver)
        elif extension and not package.has_wheel and package.name not in problem.extensions:
            problem = problem.with_extension(_wanted(problem, fit, extension, resolver))
    return problem


def is_direct_wheel(package: ResolvedPackage) -> bool:
    archive = package.entry.archive
    return archive is not None and file_name(archive.url or archive.path or "").endswith(".whl")


def _with_named_wheel(problem: Problem, package: ResolvedPackage, resolver: PypiResolver) -> Problem:
    name, needs = needs_of_direct_wheel(resolver, problem.table, package)
    if package.name in problem.request.skipped_imports:
        return problem
    if why := glibc_misfit(problem.target, needs):
        raise NoFitError(NO_BINARY, f"{name} {why}.")
    check = wheel_check(problem.table, name, needs)
    if not needs.links_torch or any(other.name == check.name for other in problem.checks):
        return problem
    return problem.adding(check)


def _wanted(problem: Problem, fit: Fit, extension: Extension, resolver: PypiResolver) -> WantedExtension:
    package = fit.resolution[extension.name]
    request = problem.request
    own = _sdist_of(package, extension, resolver)
    wanted, label = allowed_range(problem, fit, package.name, resolver)
    sdists = [own]
    if package.index == PYPI:
        # An earlier major version is another product: whoever has flash-attn 2 cannot do with flash-attn 1.
        others = [sdist for sdist in extension.sdists if sdist is not own and sdist.version.major == own.version.major]
        in_time = [sdist for sdist in others if sdist.released <= (last_day(request.exclude_newer) or "9")]
        sdists += [sdist for sdist in in_time if sdist.version in wanted]
    integrity = resolver.downloads.site.integrity
    needs_sdist = package.name in integrity.hashes or integrity.why_no_wheel(package.name)
    return WantedExtension(
        table=problem.table,
        target=problem.target,
        extension=extension,
        sdists=tuple(sorted(sdists, key=lambda sdist: sdist.version, reverse=True)),
        label=label,
        may_be_prebuilt=package.index == PYPI
        and not (request.no_prebuilt or request.default_sources_only or needs_sdist),
        is_direct=package.file is None,
    )


def _sdist_of(package: ResolvedPackage, extension: Extension, resolver: PypiResolver) -> Sdist:
    """Return the table's row, or else read one: the release is newer than the table, or is not PyPI's."""
    try:
        version = Version(package.version)
    except InvalidVersion:  # only its build will tell, so it counts as the newest
        version = max((sdist.version for sdist in extension.sdists), default=Version("0"))
    if package.index == PYPI and (known := extension.sdist(version)):
        return known
    if package.file:
        row = extension_sdist.read_row(resolver.indexes.fetch(package.file))
    else:
        row = extension_sdist.read_row(*fetch_source(resolver.downloads, address_of(package, resolver.request)))
    origin = f"the sources of {package.name}"
    return read_sdist_row(Element(str(version), origin, "bad-package"), Element(row, origin, "bad-package"))


def allowed_range(problem: Problem, fit: Fit, name: str, resolver: PypiResolver) -> tuple[SpecifierSet, str]:
    """Return the releases of a package that the user and the other packages allow, and how messages name that."""
    wanted = SpecifierSet()
    for limit in problem.request.limits:
        if limit.name == name and fit.applies(limit):
            wanted &= limit.specifier
    dependents = []
    for other, needs in fit.needs(resolver).items():
        for need in (need for need in needs if need.name == name):
            wanted &= need.specifier
            dependents.append(f"{other} {fit.resolution[other].version}".strip())
    why = f" (for {dependents[0]})" if dependents else ""
    return wanted, f"{name}{wanted}{why}"


def prebuilt_checks(problem: Problem, fit: Fit, resolver: PypiResolver) -> Iterator[tuple[str, Check]]:
    """Yield each package that may have a prebuilt wheel, with the check that a stack has one.

    The wheels under --find-links come before a project's own. Of those, the longest build is first.
    """
    for name in sorted(fit.resolution.keys() - set(problem.table.torch_family)):
        if fit.resolution[name].file and (wheels := linked_wheels(resolver.indexes, name)):
            wanted, _ = allowed_range(problem, fit, name, resolver)
            allowed = {version: files for version, files in wheels.items() if is_within(version, wanted)}
            yield name, _has_wheel(f"the wheel of {name} under --find-links", partial(fitting_wheels, problem, allowed))
    extensions = [wanted for wanted in problem.extensions.values() if wanted.may_be_prebuilt]
    for extension in sorted(extensions, key=lambda one: -one.extension.seconds * one.sdists[0].files):
        yield extension.name, _has_wheel(f"a prebuilt wheel of {extension.name}", extension.with_wheels)


def _has_wheel(label: str, wheels_for: Callable[[Combination], Sized]) -> Check:
    holds = cache(lambda torch, python: len(wheels_for({"torch": torch, "python": python})) > 0)
    parts: frozenset[Part] = frozenset({"torch", "python"})
    return Check(label, parts, lambda stack: holds(stack["torch"], stack["python"]), given=Given("package", label))
