"""Put a lock together: fit the stack to the packages, pin both kinds of package, and lock the build tools."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from packaging.version import InvalidVersion, Version

from dsenv.context import Context
from dsenv.errors import DsenvError, NoFitError
from dsenv.lock.model import BuildRecipe, DirectPackage, Links, Lock
from dsenv.model.requirements import marker_applies, without_marker_and_address
from dsenv.project.inputs import Inputs
from dsenv.resolve.build_tools import build_recipe
from dsenv.resolve.conda import CondaResolver
from dsenv.resolve.deepspeed_metadata import declare_deepspeed
from dsenv.resolve.direct import lock_direct
from dsenv.resolve.mismatches import versions_of
from dsenv.resolve.needs import active_needs, declared_requirements
from dsenv.resolve.previous_pins import PreviousPins
from dsenv.resolve.pypi import PypiResolver
from dsenv.resolve.resolution import ResolvedPackage
from dsenv.resolve.stack_fit import Fit, StackFitter
from dsenv.resolve.stack_packages import StackPackages
from dsenv.resolve.steering import Steering
from dsenv.resolve.wheel_tags import wheel_glibc
from dsenv.stack.choose import choose
from dsenv.stack.describe import describe, stack_warnings
from dsenv.stack.model import NO_FIXES, Added, Fixes, with_added
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.util.threads import Workers


class Locker:
    def __init__(
        self, context: Context, problem: Problem, previous: PreviousPins | None = None, fixes: Fixes = NO_FIXES
    ) -> None:
        self.context = context
        self.problem = problem
        self.previous = previous
        self.fixes = fixes
        self.warnings: list[str] = []  # already reported
        stack_packages = ("deepspeed", *problem.table.torch_family)
        self.pypi = PypiResolver(context.downloads, problem.target, problem.request, stack_packages)
        self._from_conda: dict[tuple[object, ...], Mapping[str, str]] = {}

    @cached_property
    def conda(self) -> CondaResolver:
        prefer = self.previous.conda_files() if self.previous else []
        return CondaResolver(self.context.downloads, self.problem.target.platform, prefer)

    def fit(self, *, for_plan: bool = False) -> Fit:
        """Return a stack that the user's packages can live with, and those packages resolved beside it."""
        with self.context.progress.step("Resolving PyPI packages"):
            declare_deepspeed(self.pypi, self.problem, self.context.progress)
            prefer = self.previous.pypi_versions() if self.previous else {}
            packages = StackPackages(self.pypi, prefer, self._python_packages_from_conda, for_plan)
            problem, fit = self._fit_with_fixes(packages)
            return Steering(problem, packages).steer(fit, self._warn)

    def _fit_with_fixes(self, packages: StackPackages) -> tuple[Problem, Fit]:
        """Return the problem with those fixes added that the user's requirements still allow, and its fit."""

        def fit_with(fixes: Sequence[Added]) -> tuple[Problem, Fit]:
            problem = self.problem.with_added(fixes)
            fitter = StackFitter(problem, packages)
            previous = self.previous.stack(problem) if self.previous else None
            return problem, fitter.fit_quickly(previous) if self.fixes.must_fit else fitter.fit(previous)

        if self.fixes.must_fit or not self.fixes.added:
            return fit_with(self.fixes.added)
        with contextlib.suppress(NoFitError):
            return fit_with(self.fixes.added)
        problem, fit = fit_with(())
        for fix in self.fixes.added:
            try:
                problem, fit = fit_with((*problem.added, fix))
            except NoFitError:
                self._warn(
                    f"{fix.requirement}, which `dsenv fix` found, no longer fits your requirements, and is dropped."
                )
        return problem, fit

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        self.context.progress.warn(message)

    def lock(self, inputs: Inputs) -> Lock:
        """Resolve every package and return the lock. conda's channels are read while uv works, to save time."""
        with Workers(1) as background:
            background.submit(self._warm_up, self.conda)
            fit = self.fit()
            for warning in stack_warnings(fit.problem, fit.answer):
                self.context.progress.warn(warning)
            background.wait()
        return self._assemble(fit, inputs)

    def _warm_up(self, conda: CondaResolver) -> None:
        """Resolve the likeliest stack, only to fill the cache. If a failure matters, it happens again."""
        with contextlib.suppress(DsenvError):
            conda.resolve(self.problem, describe(self.problem, choose(self.problem)), ())

    def _assemble(self, fit: Fit, inputs: Inputs) -> Lock:
        stack = describe(fit.problem, fit.answer)
        if self.previous:
            stack = with_added(stack, self.previous.steering_that_holds(versions_of(fit)))
        with self.context.progress.step("Resolving conda packages"):
            conda = self.conda.resolve(fit.problem, stack, fit.resolution)
        packages = [package for name, package in sorted(fit.resolution.items()) if name not in conda.python_packages]
        with self.context.progress.step("Locking build tools"):
            links = self._links(fit)
            pypi = sorted(replace(self.pypi.locked_file(one), links=links[one.name]) for one in packages if one.file)
            direct = [
                replace(self._direct(one, fit, inputs), links=links[one.name]) for one in packages if not one.file
            ]
            with_wheel = {file.name for file in pypi if file.is_wheel} | {one.name for one in direct if one.is_wheel}
            recipes = [self._recipe(package, fit) for package in packages if package.name not in with_wheel]
        wheel_glibcs = [wheel_glibc(file.file) for file in pypi]
        return Lock(
            target=replace(fit.problem.target, assumptions=()),
            request=inputs.recorded,
            inputs_digest=inputs.digest,
            stack=stack,
            min_glibc=str(max(conda.min_glibc, fit.answer["torch"].glibc, *wheel_glibcs)),
            conda=conda.files,
            pypi=tuple(pypi),
            direct=tuple(direct),
            recipes=tuple(recipes),
        )

    def _links(self, fit: Fit) -> dict[str, Links]:
        platform, python = fit.problem.target.platform, fit.answer["python"].version
        asked = [wanted for wanted in self.problem.request.wanted if marker_applies(wanted.marker, platform, python)]
        needs = active_needs(declared_requirements(self.pypi, fit.resolution, python), asked, platform, python)
        links = {}
        for name in fit.resolution:
            on_this = {without_marker_and_address(wanted) for wanted in asked if wanted.name == name}
            links[name] = Links(asked=tuple(sorted(on_this)), needs=needs[name])
        return links

    def _direct(self, package: ResolvedPackage, fit: Fit, inputs: Inputs) -> DirectPackage:
        locked = lock_direct(self.context.downloads, package, inputs)
        if package.name == "deepspeed":  # a fork's version is that of its version.txt
            return replace(locked, version=str(fit.answer["deepspeed"]))
        return locked

    def _recipe(self, package: ResolvedPackage, fit: Fit) -> BuildRecipe:
        prefer = self.previous.tool_versions(package.name) if self.previous else {}
        return build_recipe(self.pypi, package, fit, prefer)

    def _python_packages_from_conda(self, problem: Problem, answer: Combination) -> Mapping[str, str]:
        """Return the Python packages that the user's conda packages bring. PyPI's packages must agree with them."""
        if not problem.request.conda:
            return {}
        stack = describe(problem, answer)
        key = (stack.python, stack.constraints, stack.gxx)
        if key not in self._from_conda:
            without_toolkit = replace(stack, cuda_channel=None)
            found = self.conda.resolve(problem, without_toolkit, ()).python_packages
            if "pytorch" in found:
                raise NoFitError(
                    "conda-torch",
                    "One of your conda packages needs conda's pytorch, which would overwrite the stack's torch.",
                    "Take the packages that need torch from PyPI: move them under `pip:`.",
                )
            self._from_conda[key] = {name: version for name, version in found.items() if _is_pep_440(version)}
        return self._from_conda[key]


def _is_pep_440(version: str) -> bool:
    try:
        Version(version)
    except InvalidVersion:
        return False
    return True
