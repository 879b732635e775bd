"""Lock the tools that build a package that has no wheel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.lock.model import BuildRecipe
from dsenv.metadata.source_package import SourcePackage
from dsenv.model.requirements import marker_applies, parse_requirement
from dsenv.resolve.builds import Builds
from dsenv.resolve.resolution import Resolution, ResolvedPackage
from dsenv.resolve.uv_compile import Query
from dsenv.table.model import Table
from dsenv.util.log import log


def build_recipe(builds: Builds, package: ResolvedPackage, prefer: Mapping[str, str]) -> BuildRecipe:
    """Return how the package is built.

    One that builds against torch uses what the environment has, and gets only the rest.
    """
    resolver, fit, source = builds.resolver, builds.fit, builds.source(package)
    python = fit.python
    parsed = [parse_requirement(text) for text in source.build_requires]
    needs = [need for need in parsed if marker_applies(need.marker, resolver.target.platform, python)]
    with_environment = builds_against_torch(package.name, source, needs)

    installed = fit.resolution if with_environment else {}
    constraints = [f"{name}=={found.version}" for name, found in installed.items() if found.file]
    if source.imports_pkg_resources and not with_environment:
        constraints.append("setuptools<82")  # which removed pkg_resources
    wanted = [str(need) for need in needs if need.name not in installed]
    resolution = resolver.resolve(Query(python, wanted, constraints, prefer=prefer)) if wanted else {}
    present = {need.name: installed[need.name] for need in needs if need.name in installed} | resolution
    if more := [name for name in _asked_for_by_backends(fit.problem.table, present) if name not in installed]:
        resolution = resolver.resolve(Query(python, [*wanted, *more], constraints, prefer=prefer))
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
        uses=_uses(builds, package, {need.name for need in needs}) if with_environment else (),
        archs=builds.archs(package),
        minutes=builds.minutes(package),
    )


def builds_against_torch(name: str, source: SourcePackage, build_needs: Sequence[Requirement]) -> bool:
    """DeepSpeed's setup.py only tries torch. Without it, the wheel is the same on every machine."""
    return name != "deepspeed" and (source.imports_torch or any(need.name == "torch" for need in build_needs))


def _uses(builds: Builds, package: ResolvedPackage, build_needs: set[str]) -> tuple[str, ...]:
    """Return the installed packages that are its tools, that its setup.py imports, or whose headers it may include."""
    imported = set(builds.facts(package).modules)
    required = {need.name for need in builds.fit.needs(builds.resolver)[package.name]}
    used = {"torch"}
    for other in builds.packages:
        facts = builds.resolver.indexes.read_wheel(other.file) if other.file and other.has_wheel else None
        is_read = facts and (not imported.isdisjoint(facts.modules) or (facts.has_headers and other.name in required))
        if is_read or other.name in build_needs:
            used.add(other.name)
    return tuple(sorted(used - {package.name}))


def _asked_for_by_backends(table: Table, tools: Resolution) -> list[str]:
    """Return what the backends among `tools` would ask for once they run, and is not there yet."""
    asked: list[str] = []
    for backend in table.packages.backends:
        if backend.name in tools and (not backend.below or Version(tools[backend.name].version) < backend.below):
            asked += backend.tools
    return [name for name in asked if name not in tools]
