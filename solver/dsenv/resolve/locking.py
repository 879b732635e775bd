"""Put a lock together: fit the stack, pin both kinds of package, and lock the build tools."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from dsenv.errors import DsenvError, NoFitError
from dsenv.fetch.direct import fetch_source
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.git import GitUrl
from dsenv.fetch.site import Site
from dsenv.fetch.urls import local_path, without_credentials
from dsenv.lock.model import BuildRecipe, DirectPackage, Lock, PypiFile
from dsenv.metadata import deepspeed_sdist
from dsenv.metadata.source_package import Project, read_project
from dsenv.model.request import PYPI
from dsenv.model.requirements import marker_applies, parse_requirement
from dsenv.project.inputs import Inputs
from dsenv.resolve.conda import CondaPinner
from dsenv.resolve.previous_pins import Earlier
from dsenv.resolve.pypi import Resolved, Resolver
from dsenv.resolve.stack_fit import Fit, Steering
from dsenv.resolve.uv_compile import Query
from dsenv.resolve.wheel_tags import wheel_glibc
from dsenv.stack.choose import choose
from dsenv.stack.describe import describe, stack_warnings
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.util.files import file_digest
from dsenv.util.progress import Progress
from dsenv.util.threads import Workers


class Locker:
    def __init__(self, problem: Problem, site: Site, progress: Progress, earlier: Earlier | None = None) -> None:
        self.problem, self.progress, self.earlier = problem, progress, earlier
        self.store = DownloadCache(site)
        self.resolver = Resolver(
            self.store, problem.target, problem.request, ("deepspeed", *problem.table.torch_family)
        )
        self._provided: dict[tuple[object, ...], Mapping[str, str]] = {}

    @cached_property
    def conda(self) -> CondaPinner:
        kept = [file for file in self.earlier.lock.conda if self.earlier.keeps(file.name)] if self.earlier else []
        return CondaPinner(self.store, self.problem.target.platform, kept)

    def fit(self, *, torch_from_index: bool = True) -> Fit:
        with self.progress.step("Resolving PyPI packages"):
            self._declare_deepspeed()
            versions = self._versions(self.earlier.lock.pypi if self.earlier else ())
            kept = self.earlier.stack(self.problem) if self.earlier else None
            return Steering(self.resolver, versions, kept, torch_from_index, self._from_conda).fit(self.problem)

    def solve(self, inputs: Inputs) -> Lock:
        """The channels are read, for the likeliest stack, while uv is at work."""
        with Workers(1) as beside:
            reading = beside.submit(self._read_channels, self.conda)
            fit = self.fit()
            for warning in stack_warnings(fit.problem, fit.answer):
                self.progress.warn(warning)
            beside.wait([reading])
        return self._lock(fit, inputs)

    def _read_channels(self, conda: CondaPinner) -> None:
        with contextlib.suppress(DsenvError):  # if it matters, it fails again
            conda.pin(self.problem, describe(self.problem, choose(self.problem)), ())

    def _lock(self, fit: Fit, inputs: Inputs) -> Lock:
        stack = describe(fit.problem, fit.answer)
        with self.progress.step("Resolving conda packages"):
            conda = self.conda.pin(fit.problem, stack, fit.resolution)
        packages = [package for name, package in sorted(fit.resolution.items()) if name not in conda.python_packages]
        with self.progress.step("Locking build tools"):
            pypi = tuple(sorted(self._file(package) for package in packages if package.file))
            direct = {package.name: self._direct(package, inputs) for package in packages if not package.file}
            recipes = tuple(
                self._recipe(package, fit)
                for package in packages
                if not (package.file.name.endswith(".whl") if package.file else direct[package.name].is_wheel)
            )
        glibcs = [conda.min_glibc, fit.answer["torch"].glibc, *(wheel_glibc(file.file) for file in pypi)]
        return Lock(
            target=replace(fit.problem.target, assumptions=()),
            request=inputs.recorded,
            inputs_digest=inputs.digest,
            stack=stack,
            min_glibc=str(max(glibcs)),
            conda=conda.files,
            pypi=pypi,
            direct=tuple(direct.values()),
            recipes=recipes,
        )

    def _versions(self, files: Collection[PypiFile]) -> dict[str, str]:
        return {file.name: file.version for file in files if self.earlier and self.earlier.keeps(file.name)}

    def _declare_deepspeed(self) -> None:
        """Its requirements come from the table, because its setup.py answers differently on each machine."""
        rows = self.problem.table.deepspeeds
        for row in rows:
            self.resolver.declare("deepspeed", str(row), row.requires)
        asked = [wanted for wanted in self.problem.request.wanted if wanted.name == "deepspeed" and wanted.extras]
        if asked and (answer := self.problem.best_answer()):
            row = answer["deepspeed"]
            if asked[0].url:
                sources = deepspeed_sdist.read_sources(*fetch_source(self.store, asked[0].url))
            else:
                sdist = deepspeed_sdist.releases(self.resolver.files(PYPI, "deepspeed"))[row.version]
                sources = deepspeed_sdist.read_sources(
                    self.store.fetch(sdist.url, sdist.name, self.resolver.sha256(sdist))
                )
            extras = {canonicalize_name(name): needs for name, needs in deepspeed_sdist.read_extras(sources).items()}
            added = []
            for extra in sorted({canonicalize_name(extra) for wanted in asked for extra in wanted.extras}):
                if extra not in extras:
                    self.progress.warn(f"DeepSpeed {row} has no extra named {extra!r} that installs anything.")
                added += extras.get(extra, [])
            for other in rows:
                self.resolver.declare("deepspeed", str(other), (*other.requires, *added))

    def _from_conda(self, problem: Problem, answer: Combination) -> Mapping[str, str]:
        """Python packages that the user's conda packages bring. PyPI's must agree with them and not overwrite them."""
        if not problem.request.conda:
            return {}
        stack = describe(problem, answer)
        key = (stack.python, stack.constraints, stack.gxx)
        if key not in self._provided:
            without_toolkit = replace(stack, cuda_channel=None)
            found = self.conda.pin(problem, without_toolkit, ()).python_packages
            if "pytorch" in found:
                raise NoFitError(
                    "conda-torch",
                    "One of your conda packages needs conda's pytorch, which would overwrite the stack's torch.",
                    "Take the packages that need torch from PyPI: move them under `pip:`.",
                )
            self._provided[key] = {name: version for name, version in found.items() if _is_version(version)}
        return self._provided[key]

    def _file(self, package: Resolved) -> PypiFile:
        assert package.file
        return PypiFile(package.index, package.file.name, self.resolver.sha256(package.file))

    def _address(self, package: Resolved) -> str:
        """Where uv found a package that is on no index, with the user's credentials and at the resolved commit."""
        asked = next((need.url for need in self.problem.request.wanted if need.name == package.name and need.url), "")
        if vcs := package.entry.get("vcs"):
            return str(
                GitUrl(GitUrl.parse(asked).url if asked else vcs["url"], vcs["commit-id"], vcs.get("subdirectory", ""))
            )
        place = package.entry.get("archive") or package.entry["directory"]
        return asked or place.get("url") or Path(place["path"]).as_uri()

    def _direct(self, package: Resolved, inputs: Inputs) -> DirectPackage:
        address = self._address(package)
        named = DirectPackage(name=package.name, version=package.version)
        if package.name == "deepspeed":
            named = replace(named, version=str(self.problem.table.deepspeeds[0]))
        if address.startswith("git+"):
            git = GitUrl.parse(address)
            asked = (
                GitUrl.parse(need.url).ref for need in inputs.request.wanted if need.name == package.name and need.url
            )
            ref = next(asked, "")
            return replace(
                named, git=without_credentials(git.url), ref=ref, commit=git.ref, subdirectory=git.subdirectory
            )
        path, subdirectory = fetch_source(self.store, address)
        named = replace(named, subdirectory=subdirectory, sha256=file_digest(path) if path.is_file() else "")
        if not local_path(address):
            return replace(named, url=without_credentials(address).partition("#")[0].partition("?")[0])
        editable = any(parse_requirement(text).name == package.name for text in self.problem.request.editables)
        return replace(named, path=os.path.relpath(path, inputs.base), editable=editable)

    def _recipe(self, package: Resolved, fit: Fit) -> BuildRecipe:
        project: Project = (
            self.resolver.project(package.file)
            if package.file
            else read_project(*fetch_source(self.store, self._address(package)))
        )
        python = fit.answer["python"].version
        needs = [parse_requirement(text) for text in project.build_requires]
        needs = [need for need in needs if marker_applies(need.marker, fit.problem.target.platform, python)]
        # DeepSpeed's setup.py only tries torch. Without it, the wheel is the same on every machine.
        with_torch = package.name != "deepspeed" and (
            project.imports_torch or any(need.name == "torch" for need in needs)
        )
        tools = [str(need) for need in needs if not (with_torch and need.name in fit.resolution)]
        earlier = (
            [recipe for recipe in self.earlier.lock.recipes if recipe.package == package.name] if self.earlier else []
        )
        prefer = self._versions(earlier[0].tools if earlier else ())
        # Many an old setup.py imports pkg_resources, which setuptools 82 removed.
        query = Query(python, tools, ["setuptools<82"] if project.imports_pkg_resources else [], prefer=prefer)
        if with_torch:  # what the environment has already is used as it is
            query = replace(
                query, constraints=[f"{name}=={found.version}" for name, found in fit.resolution.items() if found.file]
            )
        resolution = self.resolver.resolve(query) if tools else {}
        chosen = [tool for name, tool in sorted(resolution.items()) if not (with_torch and name in fit.resolution)]
        for tool in chosen:
            if not tool.file or not tool.file.name.endswith(".whl"):
                message = f"Building {package.name} needs {tool.name}, which has no wheel itself."
                raise NoFitError("no-build-tool", message, f"Use a release of {package.name} that has a wheel.")
        return BuildRecipe(package.name, tuple(sorted(map(self._file, chosen))), with_torch)


def _is_version(text: str) -> bool:
    with contextlib.suppress(InvalidVersion):
        return bool(Version(text))
    return False
