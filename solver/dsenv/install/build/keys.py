"""The keys under which a built wheel is kept. They cover all that can change the wheel."""

from __future__ import annotations

from dataclasses import dataclass

from dsenv.install.build.variables import outside_influences
from dsenv.install.package_source import PackageSource
from dsenv.install.toolkit.build_settings import toolchain_digest
from dsenv.lock.model import BuildRecipe, CondaFile, DirectPackage, Lock, PypiFile
from dsenv.metadata.build_facts import BuildFacts, read_build_facts
from dsenv.runtime.settings import cpu_key
from dsenv.util.files import text_digest

_METHOD = "1"  # raise it when the same inputs would give another wheel


@dataclass(frozen=True)
class Build:
    """One package to build."""

    recipe: BuildRecipe
    package: PypiFile | DirectPackage
    facts: BuildFacts
    archs: tuple[str, ...]
    key: str  # "" if the lock does not cover its sources
    pure_key: str  # for a wheel without compiled code that was built with its tools alone. No compiler affects that.

    @property
    def keys(self) -> list[str]:
        return [key for key in (self.pure_key, self.key) if key]


def plan_build(recipe: BuildRecipe, lock: Lock, source: PackageSource) -> Build:
    """The package's files must have been fetched."""
    packages = {package.name: package for package in lock.python_packages}
    package = packages[recipe.package]
    subdirectory = package.subdirectory if isinstance(package, DirectPackage) else ""
    facts = read_build_facts(source.path(package), subdirectory, package.sha256)
    archs = recipe.archs or lock.stack.arch_list
    # A lock of format 1 does not say which packages a build uses.
    used = [packages[name] for name in recipe.uses] if recipe.uses else list(packages.values())
    contents = [_content(entry) for entry in (package, *(used if recipe.with_environment else ()))]
    if not all(contents):
        return Build(recipe, package, facts, archs, "", "")
    own = [package.name, contents[0], subdirectory, lock.stack.python, *(tool.sha256 for tool in recipe.tools)]
    compiled = [_METHOD, *own, *contents, *archs, toolchain_digest(lock), lock.stack.cuda or "", lock.request.cuda_home]
    compiled += [file.sha256 for file in conda_files_for(recipe, lock)]
    compiled += outside_influences(facts, lock)
    if facts.is_for_this_cpu:
        compiled.append(cpu_key())
    return Build(recipe, package, facts, archs, _digest(compiled), "" if recipe.with_environment else _digest(own))


def conda_files_for(recipe: BuildRecipe, lock: Lock) -> tuple[CondaFile, ...]:
    """Return the conda packages that a build may use beyond the toolchain. Only of an extension is that known."""
    return () if recipe.archs else lock.conda


def _content(package: PypiFile | DirectPackage) -> str:
    return package.commit if isinstance(package, DirectPackage) and package.git else package.sha256


def _digest(words: list[str]) -> str:
    return text_digest(" ".join(words))[:32]
