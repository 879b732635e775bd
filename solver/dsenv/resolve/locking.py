"""Put a lock together: fit the stack to the packages, pin both kinds of package, and lock the builds."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property

from packaging.version import InvalidVersion, Version

from dsenv.context import Context
from dsenv.errors import DsenvError, NoFitError
from dsenv.fetch.urls import local_path
from dsenv.lock.model import DirectPackage, Links, Lock, PypiFile
from dsenv.metadata.source_package import source_package_of
from dsenv.model.machine import Driver, Target
from dsenv.model.requirements import without_marker_and_address
from dsenv.model.wheel_tags import wheel_glibc
from dsenv.project.inputs import Inputs
from dsenv.project.root import PYPROJECT
from dsenv.resolve.builds.plan import Builds
from dsenv.resolve.builds.prebuilt import lock_prebuilt
from dsenv.resolve.builds.tools import build_recipe
from dsenv.resolve.conda import CondaResolver
from dsenv.resolve.fitting import Fitter
from dsenv.resolve.inspect.binaries import Binaries
from dsenv.resolve.mismatches import versions_of
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.stack_fit import Fit, StackFitter
from dsenv.resolve.stack_packages import StackPackages
from dsenv.resolve.uv.compile import KnownMetadata
from dsenv.resolve.uv.deepspeed_metadata import declare_deepspeed
from dsenv.resolve.uv.direct import lock_direct
from dsenv.resolve.uv.resolution import Resolution, ResolvedPackage
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.choose import choose
from dsenv.stack.describe import describe, stack_warnings
from dsenv.stack.model import NO_FIXES, Added, Fixes, Stack, with_added
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.util.progress import SILENT
from dsenv.util.text import clean_text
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

    def for_target(self, target: Target) -> Locker:
        """Return a silent locker for the same request on other machines."""
        problem = Problem.of(self.problem.table, target, self.problem.request)
        other = Locker(self.context.with_progress(SILENT), problem, self.previous, self.fixes)
        other.pypi.learn_from(self.pypi)
        return other

    def fit(self, *, for_plan: bool = False) -> Fit:
        """Return a stack that the user's packages can live with, and those packages resolved beside it."""
        with self.context.progress.step("Resolving PyPI packages"):
            declare_deepspeed(self.pypi, self.problem, self.context.progress)
            self._declare_drafts()
            return Fitter(self._packages(for_plan=for_plan), self.previous, self.fixes).fit(self.problem, self.warn)

    def _declare_drafts(self) -> None:
        """uv would read a local folder's pyproject.toml from the disk, where an edit has not been saved yet."""
        for wanted in self.problem.request.wanted:
            folder = local_path(wanted.url or "")
            if folder and (draft := self.context.drafts.get(folder.resolve() / PYPROJECT)):
                source = source_package_of({PYPROJECT: clean_text(draft)}, folder.name)
                if source.requires is not None:
                    metadata = KnownMetadata(
                        wanted.name, source.version or "0", source.requires, source.requires_python
                    )
                    self.pypi.declare_draft(metadata)

    def resolve_freely(self, near: Fit) -> Resolution:
        """Return what uv picks before any rule between packages is applied."""
        return StackFitter(self.problem, self._packages(for_plan=True)).resolve_freely(near.answer)

    def _packages(self, *, for_plan: bool) -> StackPackages:
        prefer = self.previous.pypi_versions() if self.previous else {}
        return StackPackages(self.pypi, prefer, self._python_packages_from_conda, for_plan)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        self.context.progress.warn(message)

    def builds(self, fit: Fit) -> Builds:
        return Builds(self.pypi, fit, self._python_packages_from_conda(fit.problem, fit.answer))

    def binaries(self, fit: Fit) -> Binaries:
        return Binaries(self.pypi, fit, self._python_packages_from_conda(fit.problem, fit.answer))

    def native_needs(self, builds: Builds) -> dict[str, tuple[str, ...]]:
        """Return the conda specs that each package needs."""
        specs: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for name, native in builds.natives():
            specs[name] += native.conda
            if native.warning:
                self.warn(f"{name} has no wheel that fits, and {native.warning}.")
        return dict(specs)

    def lock(self, inputs: Inputs, review: Callable[[Fit], None], vet: Callable[[Lock], None]) -> Lock:
        """Resolve every package and return the lock. `review` gets the fit, and `vet` may refuse the packages.

        To save time, conda's channels are read while uv works, and `review` runs beside the rest.
        """
        with Workers(1) as background:
            warming_up = background.submit(self._warm_up, self.conda)
            fit = self.fit()
            for warning in stack_warnings(fit.problem, fit.answer):
                self.context.progress.warn(warning)
            background.submit(review, fit)
            lock = self._with_recipes(self._assemble(fit, inputs, warming_up), fit, vet)
            background.wait()
        return lock

    def _with_recipes(self, lock: Lock, fit: Fit, vet: Callable[[Lock], None]) -> Lock:
        """A backend is asked what it needs, so a package is vetted before that, and its tools afterwards."""
        vet(lock)
        builds = self.builds(fit)
        locked = {package.name for package in lock.python_packages}
        editable = {package.name for package in lock.direct if package.editable}
        recipes = []
        with self.context.progress.step("Locking build tools"):
            for package in builds.to_build:
                prefer = self.previous.tool_versions(package.name) if self.previous else {}
                if package.name in locked:
                    recipes.append(build_recipe(builds, package, prefer, editable=package.name in editable))
        lock = replace(lock, recipes=tuple(recipes))
        vet(lock)
        return lock

    def _warm_up(self, conda: CondaResolver) -> None:
        """Resolve the likeliest stack, only to fill the cache. If a failure matters, it happens again."""
        with contextlib.suppress(DsenvError):
            conda.resolve(self.problem, describe(self.problem, choose(self.problem)), ())

    def _assemble(self, fit: Fit, inputs: Inputs, warming_up: Future[None]) -> Lock:
        builds, binaries = self.builds(fit), self.binaries(fit)
        stack = with_driver(describe(fit.problem, fit.answer), binaries.oldest_driver())
        if self.previous:
            stack = with_added(stack, self.previous.steering_that_holds(versions_of(fit)))
        native = self.native_needs(builds)
        with self.context.progress.step("Resolving conda packages"):
            warming_up.result()
            specs = sorted({spec for specs in native.values() for spec in specs})
            conda = self.conda.resolve(fit.problem, stack, fit.resolution, specs)
        packages = [package for package in builds.packages if package.name not in conda.python_packages]
        prebuilt = {
            name: lock_prebuilt(self.context, fit, wheel, self.previous) for name, wheel in builds.prebuilt.items()
        }
        links = self._links(fit, native)
        pypi: list[PypiFile] = []
        direct = []
        for package in packages:
            if not package.file:
                direct.append(replace(self._direct(package, fit, inputs), links=links[package.name]))
            else:
                file = prebuilt[package.name][0] if package.name in prebuilt else self.pypi.locked_file(package)
                pypi.append(replace(file, links=links[package.name]))
        glibcs = [conda.min_glibc, fit.answer["torch"].glibc, binaries.oldest_glibc()]
        glibcs += [wheel_glibc(file.file) for file in pypi] + [glibc for _, glibc in prebuilt.values()]
        return Lock(
            target=replace(fit.problem.target, assumptions=()),
            request=inputs.recorded,
            inputs_digest=inputs.digest,
            stack=with_added(stack, self._for_conda_packages(fit, conda.python_packages)),
            min_glibc=str(max(glibcs)),
            conda=conda.files,
            pypi=tuple(sorted(pypi)),
            direct=tuple(direct),
            faults=fit.faults,
        )

    def _links(self, fit: Fit, native: Mapping[str, tuple[str, ...]]) -> dict[str, Links]:
        asked = list(filter(fit.applies, self.problem.request.wanted))
        links = {}
        for name, needs in fit.needs(self.pypi).items():
            links[name] = Links(
                asked=tuple(sorted({without_marker_and_address(wanted) for wanted in asked if wanted.name == name})),
                needs=tuple(sorted(set(map(without_marker_and_address, needs)))),
                native=native.get(name, ()),
            )
        return links

    def _for_conda_packages(self, fit: Fit, from_conda: Mapping[str, str]) -> Iterator[Added]:
        """Yield a requirement for what a package of PyPI needs whose place conda's takes. No line would tell else."""
        needs = fit.needs(self.pypi)
        named = {need.name for name in needs.keys() - from_conda.keys() for need in needs[name]}
        named |= {wanted.name for wanted in fit.problem.request.wanted} | from_conda.keys()
        for name in sorted(needs.keys() & from_conda.keys()):
            for need in (need for need in needs[name] if need.name not in named):
                yield Added(need.name, f"{name} needs it, going by its release on PyPI", "rule", (name,), install=True)

    def _direct(self, package: ResolvedPackage, fit: Fit, inputs: Inputs) -> DirectPackage:
        locked = lock_direct(self.context.downloads, package, inputs)
        if package.name == "deepspeed":  # a fork's version is that of its version.txt
            return replace(locked, version=str(fit.answer["deepspeed"]))
        return locked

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


def with_driver(stack: Stack, driver: Driver | None) -> Stack:
    """Return the stack with its `min_driver` raised to `driver`."""
    if driver and stack.min_driver and Version(driver.text) > Version(stack.min_driver):
        return replace(stack, min_driver=driver.text)
    return stack


def _is_pep_440(version: str) -> bool:
    try:
        Version(version)
    except InvalidVersion:
        return False
    return True
