"""Follow a lock's links both ways: all that is needed is there, and all that is there is needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from dsenv.inputs.conda_specs import pypi_name
from dsenv.inputs.requirement import UNNAMED
from dsenv.lock.graph import Key, Kind, links_from, name_in, packages_of, provider
from dsenv.lock.model import Lock, LockedFile, locked_versions, python_of
from dsenv.model.parts import ALWAYS_INSTALLED, PACKAGE_PARTS
from dsenv.model.request import Request
from dsenv.model.requirements import marker_applies, parse_requirement
from dsenv.stack import toolchain
from dsenv.stack.model import SITE_TOOLKIT
from dsenv.table.model import Table
from dsenv.util.graph import reachable


def unmet_needs(lock: Lock, table: Table) -> Iterator[str]:
    """Yield each requirement of the stack, or of a package, that the lock does not meet."""
    packages, versions = packages_of(lock), locked_versions(lock)
    wanted = [("the stack", *need) for need in _needs_of_stack(lock, table, packages)]
    for package in packages.values():
        wanted += [(package.name, *link) for link in links_from(package, packages)]
    for dependent, kind, need, found in wanted:
        if found is None:
            yield f"{dependent} needs {need}, which is not locked"
            continue
        version = versions[found[1]] if found[0] == "pypi" else packages[found].version
        if not _allows(kind, need, version):
            yield f"{dependent} needs {need}, and {version} is locked"


def unasked_packages(lock: Lock, table: Table, request: Request | None) -> Iterator[str]:
    """Yield a sentence for each package that nothing leads to. Without the `request`, the lock's `asked` must do."""
    packages = packages_of(lock)
    asked = {key for key, package in packages.items() if package.links.asked}
    if request:
        claimed, asked = asked, _asked_for(lock, request)
        yield from (
            f"{name} is marked as asked for, and the inputs do not name it" for _, name in sorted(claimed - asked)
        )
        yield from _wrong_extras(lock, request)
    roots = [*asked, *(found for _, _, found in _needs_of_stack(lock, table, packages) if found)]
    roots += [("conda", name) for name in _optional_toolchain(lock, table)]

    def needs(key: Key) -> list[Key]:
        return [found for _, _, found in links_from(packages[key], packages) if found] if key in packages else []

    reached = reachable(roots, needs)
    for key in sorted(packages.keys() - reached):
        yield f"{key[1]} {packages[key].version} is locked, and nothing asks for it"


def _wrong_extras(lock: Lock, request: Request) -> Iterator[str]:
    """An extra that the inputs do not ask for would bring packages in."""
    applying = [
        wanted for wanted in request.wanted if marker_applies(wanted.marker, lock.target.platform, python_of(lock))
    ]
    added = [parse_requirement(added.requirement) for added in lock.stack.added if added.install]
    for package in lock.python_packages:
        locked = _extras(map(parse_requirement, package.links.asked), package.name)
        wanted = _extras(applying, package.name)
        allowed = (
            wanted | _extras(added, package.name) | (_extras(applying, UNNAMED) if package in lock.direct else set())
        )
        if not wanted <= locked <= allowed:
            yield f"the extras in the `asked` of {package.name} are not those that the inputs name"


def _extras(requirements: Iterable[Requirement], name: str) -> set[str]:
    return {canonicalize_name(extra) for wanted in requirements if wanted.name == name for extra in wanted.extras}


def unfounded_natives(lock: Lock, table: Table) -> Iterator[str]:
    """Yield a sentence for each conda package that a PyPI package is said to need, unknown to the table."""
    for package in lock.python_packages:
        rows = [
            row
            for row in table.binaries.natives
            if row.package == package.name or not (row.package or package.is_wheel)
        ]
        known = {name_in(spec) for row in rows for spec in row.conda}
        for spec in package.links.native:
            if name_in(spec) not in known:
                yield f"{package.name} is said to need {spec} from conda, and the table does not say so"


def _needs_of_stack(lock: Lock, table: Table, packages: Mapping[Key, LockedFile]) -> list[tuple[Kind, str, Key | None]]:
    stack = lock.stack
    of_pypi = [*PACKAGE_PARTS, *ALWAYS_INSTALLED, *(added.requirement for added in stack.added if added.install)]
    ops = [table.ops[name] for name in stack.ops if name in table.ops]
    of_conda = [name_in(spec) for spec in toolchain.base_specs(lock.target, stack)]
    of_conda += [spec for op in ops for spec in op.conda]
    if stack.cuda_channel == "conda-forge":
        libraries = toolchain.libraries_beyond(table, [package.name for package in lock.python_packages])
        of_conda += toolchain.conda_forge_toolkit(stack, ops, libraries)
    wanted: list[tuple[Kind, str]] = [("pypi", need) for need in of_pypi]
    wanted += [("conda", need) for need in of_conda]
    needs = [(kind, need, provider(packages, kind, name_in(need))) for kind, need in wanted]
    # An older table asked for less.
    return needs if lock.has_links else [need for need in needs if need[2]]


def _optional_toolchain(lock: Lock, table: Table) -> list[str]:
    """Return the names that one of nvidia's labels may have been asked for."""
    if lock.stack.cuda_channel in (None, "conda-forge", SITE_TOOLKIT):
        return []
    ops = [table.ops[name] for name in lock.stack.ops if name in table.ops]
    return toolchain.label_candidates(ops, [library.conda for library in table.libraries])


def _asked_for(lock: Lock, request: Request) -> set[Key]:
    packages = packages_of(lock)
    applying = [
        wanted for wanted in request.wanted if marker_applies(wanted.marker, lock.target.platform, python_of(lock))
    ]
    found = {provider(packages, "pypi", wanted.name) for wanted in applying}
    for name in (name_in(spec.rpartition("::")[2]) for spec in request.conda):
        # One that would bring conda's pytorch is taken from PyPI.
        found.add(
            provider(packages, "conda", name) or provider(packages, "pypi", parse_requirement(pypi_name(name)).name)
        )
    if any(wanted.name == UNNAMED for wanted in applying):  # their addresses are compared elsewhere
        found |= {("pypi", package.name) for package in lock.direct}
    return {key for key in found if key}


def _allows(kind: Kind, need: str, version: str) -> bool:
    if kind == "conda":
        return conda_allows(need.partition(" ")[2], version)
    with contextlib.suppress(InvalidVersion):  # only its build will tell, or it is conda's
        return parse_requirement(need).specifier.contains(Version(version), prereleases=True)
    return True


def conda_allows(versions: str, version: str) -> bool:
    """Return whether a version is in one of conda's ranges. "" allows any."""
    from rattler import Version as CondaVersion
    from rattler import VersionSpec, exceptions

    try:
        return not versions or VersionSpec(versions.partition(" ")[0]).matches(CondaVersion(version))
    except (exceptions.InvalidVersionError, exceptions.InvalidVersionSpecError):
        return False
