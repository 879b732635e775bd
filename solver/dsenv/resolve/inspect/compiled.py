"""What an answer's compiled packages need of the stack, and which builds another release or stack would spare."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from functools import cache, partial

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.fetch.direct import fetch_source
from dsenv.metadata import extension_sdist
from dsenv.model.cutoff import last_day
from dsenv.model.parts import Part
from dsenv.model.request import FIND_LINKS, PYPI
from dsenv.model.wheel_tags import best_wheel
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Fact, OfStack, Strength, WheelOnly
from dsenv.resolve.inspect.binary_needs import needs_of_direct_wheel
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.uv.direct import address_of
from dsenv.resolve.uv.linked_wheels import fitting_wheels, linked_wheels
from dsenv.resolve.uv.resolution import ResolvedPackage
from dsenv.stack.binaries import NO_BINARY, glibc_misfit, wheel_check
from dsenv.stack.check import Given, StackCheck
from dsenv.stack.extensions import WantedExtension
from dsenv.table.combination import Combination
from dsenv.table.conditions import is_within
from dsenv.table.extensions import Extension, Sdist, read_sdist_row
from dsenv.util.schema import Element


def needs_of_compiled(answer: Answer) -> Iterator[OfStack]:
    """Yield a fact for each extension, and for each wheel of torch's that the user named by its address."""
    problem = answer.problem
    for package in answer.resolution.values():
        extension = problem.table.extensions.get(package.name)
        if package.is_direct_wheel:
            yield from _of_named_wheel(answer, package)
        elif extension and not package.has_wheel and package.name not in problem.extensions:
            yield OfStack(strength=Strength.NEEDED, name=package.name, extension=_wanted(answer, extension))


def _of_named_wheel(answer: Answer, package: ResolvedPackage) -> Iterator[OfStack]:
    problem = answer.problem
    file, needs = needs_of_direct_wheel(answer.resolver, problem.table, package)
    if package.name in problem.request.skipped_imports:
        return
    if why := glibc_misfit(problem.target, needs):
        raise NoFitError(NO_BINARY, f"{file} {why}.")
    if needs.links_torch:
        yield OfStack(strength=Strength.NEEDED, name=file, check=wheel_check(problem.table, file, needs))


def _wanted(answer: Answer, extension: Extension) -> WantedExtension:
    package, request = answer.resolution[extension.name], answer.problem.request
    own = _sdist_of(answer, package, extension)
    wanted, label = _allowed_range(answer, package.name)
    sdists = [own]
    if package.index == PYPI:
        # An earlier major version is another product: whoever has flash-attn 2 cannot do with flash-attn 1.
        others = [sdist for sdist in extension.sdists if sdist is not own and sdist.version.major == own.version.major]
        in_time = [sdist for sdist in others if sdist.released <= (last_day(request.exclude_newer) or "9")]
        sdists += [sdist for sdist in in_time if sdist.version in wanted]
    is_to_be_compiled = request.no_prebuilt or request.default_sources_only or _must_be_built(answer, package.name)
    return WantedExtension(
        table=answer.problem.table,
        target=answer.problem.target,
        extension=extension,
        sdists=tuple(sorted(sdists, key=lambda sdist: sdist.version, reverse=True)),
        label=label,
        may_be_prebuilt=package.index == PYPI and not is_to_be_compiled,
        is_direct=package.file is None,
    )


def _must_be_built(answer: Answer, name: str) -> bool:
    """Return whether the user's hashes or settings rule out a wheel in place of the sdist."""
    integrity = answer.resolver.integrity
    return name in integrity.hashes or bool(integrity.why_no_wheel(name))


def _sdist_of(answer: Answer, package: ResolvedPackage, extension: Extension) -> Sdist:
    """Return the table's row, or else read one: the release is newer than the table, or is not PyPI's."""
    resolver = answer.resolver
    newest = max((sdist.version for sdist in extension.sdists), default=Version("0"))
    version = package.entry.version or newest  # where only its build will tell
    if package.index == PYPI and (known := extension.sdist(version)):
        return known
    if package.file:
        row = extension_sdist.read_row(resolver.indexes.fetch(package.file))
    else:
        row = extension_sdist.read_row(*fetch_source(resolver.downloads, address_of(package, resolver.request)))
    origin = f"the sources of {package.name}"
    return read_sdist_row(Element(str(version), origin, "bad-package"), Element(row, origin, "bad-package"))


def _allowed_range(answer: Answer, name: str) -> tuple[SpecifierSet, str]:
    """Return the releases of a package that the user and the other packages allow, and how messages name that."""
    wanted = SpecifierSet()
    for limit in answer.problem.request.limits:
        if limit.name == name and answer.applies(limit):
            wanted &= limit.specifier
    dependents = []
    for other, need in answer.needs_on(name):
        wanted &= need.specifier
        dependents.append(f"{other} {answer.resolution[other].version}".strip())
    why = f" (for {dependents[0]})" if dependents else ""
    return wanted, f"{name}{wanted}{why}"


def wheels_in_place_of_builds(answer: Answer, previous: PreviousPins | None) -> Iterator[Fact]:
    """Yield a fact for each package that would be compiled, although it publishes wheels."""
    indexes = answer.resolver.indexes
    reviewed = {file.file for file in previous.lock.pypi if previous.keeps(file.name)} if previous else set()
    for package in answer.packages:
        name = package.name
        if not package.file or package.has_wheel or name in indexes.stack_packages or _must_be_built(answer, name):
            continue
        files = indexes.files(package.index, name)
        wheels = [file.name for file in files if file.is_wheel and file.version == package.entry.version]
        if any(file.is_wheel and file.version and not file.version.local for file in indexes.files(FIND_LINKS, name)):
            yield WheelOnly(strength=Strength.WHEEL, package=name)
        elif package.file.name in reviewed or not any("linux" in wheel for wheel in wheels):
            continue
        elif answer.party(name, answer.versions[name].__eq__).is_given:
            yield _python_with_wheel(answer, name, wheels)
        else:
            yield WheelOnly(strength=Strength.WHEEL, package=name)


def _python_with_wheel(answer: Answer, name: str, wheels: list[str]) -> OfStack:
    """A pinned release can get a wheel only from another Python."""
    target = answer.problem.target
    has_wheel = cache(lambda python: bool(best_wheel(wheels, target.platform, target.glibc, python.version)))
    check = StackCheck(f"a wheel of {name}", frozenset({"python"}), lambda stack: has_wheel(stack["python"]))
    return OfStack(strength=Strength.WHEEL, name=check.name, check=check)


def prebuilt_checks(answer: Answer) -> Iterator[tuple[str, StackCheck, bool]]:
    """Yield each package that may have a prebuilt wheel, the check that a stack has one, and if it is linked.

    The wheels under --find-links come before a project's own. Of those, the longest build is first.
    """
    problem, indexes = answer.problem, answer.resolver.indexes
    for name in sorted(answer.resolution.keys() - set(problem.table.torch_family)):
        if answer.resolution[name].file and (wheels := linked_wheels(indexes, name)):
            wanted, _ = _allowed_range(answer, name)
            allowed = {version: files for version, files in wheels.items() if is_within(version, wanted)}
            label = f"the wheel of {name} under --find-links"
            yield name, _has_wheel(label, partial(fitting_wheels, problem, allowed)), True
    extensions = [wanted for wanted in problem.extensions.values() if wanted.may_be_prebuilt]
    for wanted_extension in sorted(extensions, key=lambda wanted: -wanted.extension.seconds * wanted.sdists[0].files):
        name = wanted_extension.name
        yield name, _has_wheel(f"a prebuilt wheel of {name}", wanted_extension.with_wheels), False


def _has_wheel(label: str, wheels_for: Callable[[Combination], Sized]) -> StackCheck:
    holds = cache(lambda torch, python: len(wheels_for({"torch": torch, "python": python})) > 0)
    parts: frozenset[Part] = frozenset({"torch", "python"})
    return StackCheck(label, parts, lambda stack: holds(stack["torch"], stack["python"]), given=Given("package", label))
