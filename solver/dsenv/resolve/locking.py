"""Put a lock together around an answer: pin both kinds of package, and lock the builds."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace

from packaging.version import Version

from dsenv.errors import DsenvError
from dsenv.inputs.read import Inputs
from dsenv.lock.model import BuildRecipe, DirectPackage, Links, Lock, PypiFile
from dsenv.model.machine import Driver
from dsenv.model.requirements import parse_requirement, without_marker_and_address
from dsenv.model.wheel_tags import wheel_glibc
from dsenv.resolve.answer import Answer
from dsenv.resolve.builds.plan import Builds
from dsenv.resolve.builds.prebuilt import lock_prebuilt
from dsenv.resolve.builds.tools import build_recipe
from dsenv.resolve.conda import CondaResolver
from dsenv.resolve.inspect.binaries import Binaries
from dsenv.resolve.packages import Packages, Solution
from dsenv.resolve.uv.direct import lock_direct
from dsenv.resolve.uv.resolution import ResolvedPackage
from dsenv.stack.choose import choose
from dsenv.stack.describe import describe, stack_warnings
from dsenv.stack.model import Added, Stack, with_added
from dsenv.util.threads import Workers, cores, in_parallel


class Locker:
    def __init__(self, packages: Packages) -> None:
        self.packages = packages
        self.context = packages.context
        self.previous = packages.previous

    def lock(self, inputs: Inputs, review: Callable[[Answer], None], vet: Callable[[Lock], None]) -> Lock:
        """Resolve every package and return the lock. `review` gets the answer, and `vet` may refuse the packages.

        To save time, conda's channels are read while uv works, and `review` runs beside the rest.
        """
        with Workers(1) as background:
            warming_up = background.submit(self._warm_up, self.packages.conda)
            solution = self.packages.solve()
            answer = solution.answer
            for warning in stack_warnings(answer.problem, answer.stack):
                self.context.progress.warn(warning)
            background.submit(review, answer)
            builds = Builds(answer)
            lock = self._with_recipes(self._assemble(solution, builds, inputs, warming_up), builds, vet)
            background.wait()
        return lock

    def _with_recipes(self, lock: Lock, builds: Builds, vet: Callable[[Lock], None]) -> Lock:
        """A backend is asked what it needs, so a package is vetted before that, and its tools afterwards."""
        vet(lock)
        locked = {package.name for package in lock.python_packages}
        editable = {package.name for package in lock.direct if package.editable}

        def recipe_of(package: ResolvedPackage) -> BuildRecipe:
            prefer = self.previous.tool_versions(package.name) if self.previous else {}
            return build_recipe(builds, package, prefer, editable=package.name in editable)

        with self.context.progress.step("Locking build tools"):
            recipes = in_parallel(
                recipe_of, [package for package in builds.to_build if package.name in locked], cores()
            )
        lock = replace(lock, recipes=tuple(recipes))
        vet(lock)
        return lock

    def _warm_up(self, conda: CondaResolver) -> None:
        """Resolve the likeliest stack, only to fill the cache. If a failure matters, it happens again."""
        with contextlib.suppress(DsenvError):
            problem = self.packages.problem
            conda.resolve(problem, describe(problem, choose(problem)), ())

    def _assemble(self, solution: Solution, builds: Builds, inputs: Inputs, warming_up: Future[None]) -> Lock:
        answer = solution.answer
        binaries = Binaries(answer)
        stack = with_driver(describe(solution.problem, answer.stack), binaries.oldest_driver())
        native, warnings = builds.native_needs()
        for warning in warnings:
            self.context.progress.warn(warning)
        with self.context.progress.step("Resolving conda packages"):
            warming_up.result()
            specs = sorted({spec for specs in native.values() for spec in specs})
            conda = self.packages.conda.resolve(answer.problem, stack, answer.resolution, specs)

        pypi: list[PypiFile] = []
        direct: list[DirectPackage] = []
        glibcs = [conda.min_glibc, answer.stack["torch"].glibc, binaries.oldest_glibc()]
        for package in answer.packages:
            if package.name in conda.python_packages:
                continue
            links = _links(answer, package.name, native)
            if not package.file:
                direct.append(replace(self._direct(package, answer, inputs), links=links))
                continue
            if package.name in builds.prebuilt:
                file, glibc = lock_prebuilt(self.context, answer, builds.prebuilt[package.name], self.previous)
                glibcs.append(glibc)
            else:
                file = answer.resolver.locked_file(package)
            pypi.append(replace(file, links=links))
            glibcs.append(wheel_glibc(file.file))
        return Lock(
            target=replace(answer.problem.target, assumptions=()),
            request=inputs.recorded,
            inputs_digest=inputs.digest,
            imports=tuple(sorted(answer.problem.project.needed.keys() - sys.stdlib_module_names)),
            stack=with_added(stack, _for_conda_packages(answer, conda.python_packages)),
            min_glibc=str(max(glibcs)),
            conda=conda.files,
            pypi=tuple(sorted(pypi)),
            direct=tuple(direct),
            faults=solution.faults,
        )

    def _direct(self, package: ResolvedPackage, answer: Answer, inputs: Inputs) -> DirectPackage:
        locked = lock_direct(self.context.downloads, package, inputs)
        if package.name == "deepspeed":  # a fork's version is that of its version.txt
            return replace(locked, version=str(answer.stack["deepspeed"]))
        return locked


def _links(answer: Answer, name: str, native: Mapping[str, tuple[str, ...]]) -> Links:
    installed = {parse_requirement(added.requirement) for added in answer.problem.added if added.install}
    asked = [wanted for wanted in answer.wanted if wanted.name == name and wanted not in installed]
    return Links(
        asked=tuple(sorted(set(map(without_marker_and_address, asked)))),
        needs=tuple(sorted(set(map(without_marker_and_address, answer.needs[name])))),
        native=native.get(name, ()),
    )


def _for_conda_packages(answer: Answer, from_conda: Mapping[str, str]) -> Iterator[Added]:
    """Yield a requirement for what a package of PyPI needs whose place conda's takes. No line would tell else."""
    needs = answer.needs
    named = {need.name for name in needs.keys() - from_conda.keys() for need in needs[name]}
    named |= {wanted.name for wanted in answer.problem.request.wanted} | from_conda.keys()
    for name in sorted(needs.keys() & from_conda.keys()):
        for need in needs[name]:
            if need.name not in named:
                yield Added(need.name, f"{name} needs it, going by its release on PyPI", "rule", (name,), install=True)


def with_driver(stack: Stack, driver: Driver | None) -> Stack:
    """Return the stack with its `min_driver` raised to `driver`."""
    if driver and stack.min_driver and Version(driver.text) > Version(stack.min_driver):
        return replace(stack, min_driver=driver.text)
    return stack
