"""Lock the tools that build a package that has no wheel."""

from __future__ import annotations

import contextlib
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.fetch import query_cache
from dsenv.fetch.direct import fetch_source
from dsenv.lock.model import BuildRecipe
from dsenv.machine.host import host_glibc, host_platform
from dsenv.metadata.source_package import SourcePackage
from dsenv.model.machine import Machine, Target
from dsenv.model.requirements import marker_applies, parse_declared, parse_requirement, without_marker_and_address
from dsenv.resolve.builds.backend import ask_backend
from dsenv.resolve.builds.plan import Builds
from dsenv.resolve.uv.direct import address_of
from dsenv.resolve.uv.query import Query
from dsenv.resolve.uv.resolution import Resolution, ResolvedPackage
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.table.model import Table
from dsenv.util.log import log


def build_recipe(builds: Builds, package: ResolvedPackage, prefer: Mapping[str, str], *, editable: bool) -> BuildRecipe:
    """Return how the package is built.

    One that builds against torch uses what the environment has, and gets only the rest.
    """
    resolver, answer, source = builds.resolver, builds.answer, builds.source(package)

    def applying(texts: Sequence[str]) -> list[Requirement]:
        needs = filter(None, map(parse_declared, texts))
        return [need for need in needs if marker_applies(need.marker, resolver.target.platform, answer.python)]

    needs = applying([str(parse_requirement(text)) for text in source.build_requires])
    with_environment = builds_against_torch(package.name, source, needs)
    installed = answer.resolution if with_environment else {}
    constraints = [f"{name}=={found.version}" for name, found in installed.items() if found.file]
    if source.imports_pkg_resources and not with_environment:
        constraints.append("setuptools<82")  # which removed pkg_resources

    def resolved(wanted: Sequence[Requirement]) -> Resolution:
        texts = [str(need) for need in wanted if need.name not in installed]
        if not texts:
            return {}
        query = Query(answer.python, texts, constraints, prefer=prefer)
        resolution = resolver.resolve(query)
        if all(tool.has_wheel or name in installed for name, tool in resolution.items()):
            return resolution
        with contextlib.suppress(NoFitError):
            resolution = resolver.resolve(replace(query, only_wheels=sorted(resolution.keys() - installed.keys())))
        return resolution

    resolution = resolved(needs)
    present = {need.name: installed[need.name] for need in needs if need.name in installed} | resolution
    told = None
    if not source.imports_torch and package.name != "deepspeed":  # those answer by the machine, or only beside torch
        told = _backends_answer(resolver, package, [need for need in needs if need.name != "torch"], present, editable)
    asked = applying(_known_needs(answer.problem.table, present) if told is None else told)
    more = [need for need in asked if need not in needs]
    if more:
        resolution = resolved([*needs, *more])
    tools = [tool for name, tool in sorted(resolution.items()) if name not in installed]
    for tool in tools:
        if not tool.has_wheel:
            message = f"Building {package.name} needs {tool.name}, which has no wheel itself."
            raise NoFitError("no-build-tool", message, f"Use a release of {package.name} that has a wheel.")
    when = "last, against the environment's torch" if with_environment else "with only its own tools"
    log.debug("decided: %s has no wheel, and is built %s", package.name, when)
    return BuildRecipe(
        package=package.name,
        tools=tuple(sorted(map(resolver.locked_file, tools))),
        with_environment=with_environment,
        requires=_listed(needs) if package.entry.directory else (),
        backend_asks=_listed(more),
        uses=_uses(builds, package, {need.name for need in (*needs, *more)}) if with_environment else (),
        archs=builds.archs(package),
        minutes=builds.minutes(package),
    )


def _listed(needs: Sequence[Requirement]) -> tuple[str, ...]:
    return tuple(sorted(set(map(without_marker_and_address, needs))))


def builds_against_torch(name: str, source: SourcePackage, build_needs: Sequence[Requirement]) -> bool:
    """DeepSpeed's setup.py only tries torch. Without it, the wheel is the same on every machine."""
    return name != "deepspeed" and (source.imports_torch or any(need.name == "torch" for need in build_needs))


def _backends_answer(
    resolver: PypiResolver, package: ResolvedPackage, needs: Sequence[Requirement], tools: Resolution, editable: bool
) -> list[str] | None:
    """Ask the backend, with the releases in `tools` as they are for this machine and dsenv's own Python."""
    here, glibc = host_platform(), host_glibc()
    if not here or not glibc:
        return None
    versions = {name: tool.version for name, tool in tools.items() if tool.file}

    def ask() -> list[str] | None:
        local = PypiResolver(
            resolver.downloads, Target((Machine(here, glibc),)), replace(resolver.request, overrides=())
        )
        local.learn_from(resolver)
        query = Query(Version(platform.python_version()), list(map(str, needs)), prefer=versions, only_wheels=[":all:"])
        try:
            files = [tool.file for tool in local.resolve(query).values() if tool.file] if needs else []
        except NoFitError:
            return None
        wheels = list(map(local.indexes.fetch, files))
        if package.file:
            return ask_backend(resolver.indexes.fetch(package.file), "", wheels, editable=False, in_place=False)
        path, subdirectory = fetch_source(resolver.downloads, address_of(package, resolver.request))
        return ask_backend(path, subdirectory, wheels, editable=editable, in_place=bool(package.entry.directory))

    if not package.file:
        return ask()
    key = ("backend", resolver.indexes.sha256(package.file), sorted(versions.items()), sys.version_info[:2])
    answer: list[str] | None = query_cache.cached(key, query_cache.FOREVER, lambda: [ask()])[0]
    return answer


def _uses(builds: Builds, package: ResolvedPackage, build_needs: set[str]) -> tuple[str, ...]:
    """Return the installed packages that are its tools, that its setup.py imports, or whose headers it may include."""
    imported = set(builds.facts(package).modules)
    required = {need.name for need in builds.answer.needs[package.name]}
    used = {"torch"}
    for other in builds.packages:
        facts = builds.resolver.indexes.read_wheel(other.file) if other.file and other.has_wheel else None
        is_read = facts and (not imported.isdisjoint(facts.modules) or (facts.has_headers and other.name in required))
        if is_read or other.name in build_needs:
            used.add(other.name)
    return tuple(sorted(used - {package.name}))


def _known_needs(table: Table, tools: Resolution) -> list[str]:
    """Return what the table says that the backends among `tools` ask for. It stands in where one cannot be asked."""
    asked: list[str] = []
    for backend in table.packages.backends:
        if backend.name in tools and (not backend.below or Version(tools[backend.name].version) < backend.below):
            asked += backend.tools
    return [name for name in asked if name not in tools]
