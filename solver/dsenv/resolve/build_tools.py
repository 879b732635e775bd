"""Lock the tools that build a package that has no wheel."""

from __future__ import annotations

from collections.abc import Mapping

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.fetch.direct import fetch_source
from dsenv.lock.model import BuildRecipe
from dsenv.metadata.source_package import SourcePackage, read_source_package
from dsenv.model.requirements import marker_applies, parse_requirement
from dsenv.resolve.direct import address_of
from dsenv.resolve.pypi import PypiResolver
from dsenv.resolve.resolution import Resolution, ResolvedPackage
from dsenv.resolve.stack_fit import Fit
from dsenv.resolve.uv_compile import Query
from dsenv.table.model import Table
from dsenv.util.log import log


def build_recipe(resolver: PypiResolver, package: ResolvedPackage, fit: Fit, prefer: Mapping[str, str]) -> BuildRecipe:
    """Return the package's tools.

    One that builds against torch uses what the environment has, and gets only the rest.
    """
    source = _read_source(resolver, package, fit)
    python = fit.answer["python"].version
    parsed = [parse_requirement(text) for text in source.build_requires]
    needs = [need for need in parsed if marker_applies(need.marker, resolver.target.platform, python)]
    needs_torch = source.imports_torch or any(need.name == "torch" for need in needs)
    # DeepSpeed's setup.py only tries torch. Without it, the wheel is the same on every machine.
    with_environment = needs_torch and package.name != "deepspeed"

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
    return BuildRecipe(package.name, tuple(sorted(map(resolver.locked_file, tools))), with_environment)


def _asked_for_by_backends(table: Table, tools: Resolution) -> list[str]:
    """Return what the backends among `tools` would ask for once they run, and is not there yet."""
    asked: list[str] = []
    for backend in table.packages.backends:
        if backend.name in tools and (not backend.below or Version(tools[backend.name].version) < backend.below):
            asked += backend.tools
    return [name for name in asked if name not in tools]


def _read_source(resolver: PypiResolver, package: ResolvedPackage, fit: Fit) -> SourcePackage:
    if package.file:
        return resolver.indexes.read_sdist(package.file)
    return read_source_package(*fetch_source(resolver.downloads, address_of(package, fit.problem.request)))
