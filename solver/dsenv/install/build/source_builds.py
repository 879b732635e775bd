"""Get a wheel for each package that has none: from a build cache, or else by building it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from dsenv.context import Context
from dsenv.install.build.cache import BuildCache, team_folder
from dsenv.install.build.keys import Build, plan_build
from dsenv.install.build.relocate import relocate
from dsenv.install.build.run import BuildRunner
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.install.wheels import WheelInstaller
from dsenv.lock.model import BuildRecipe, DirectPackage, Lock
from dsenv.util.file_locks import exclusive_lock
from dsenv.util.files import cache_dir, remove
from dsenv.util.log import log


class SourceBuilder:
    def __init__(
        self, context: Context, lock: Lock, source: PackageSource, environment: Environment, wheels: WheelInstaller
    ) -> None:
        self.progress = context.progress
        self.lock = lock
        self.source = source
        self.prefixes = [environment.prefix]
        self.cache = BuildCache(context.progress, source.built)
        self.wheels = wheels
        self.runner = BuildRunner(context, environment, source, self.wheels)

    def build_and_install(
        self, recipes: Sequence[BuildRecipe], while_building: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> dict[str, Path]:
        """Build each package before any is installed, so that none sees another.

        A pure wheel in dsenv's own cache is not installed but returned, by name, to be linked with the lock's own.
        """
        builds = [plan_build(recipe, self.lock, self.source) for recipe in recipes]
        with tempfile.TemporaryDirectory(prefix="dsenv-wheels-") as folder:
            with while_building() if builds else nullcontext():
                wheels = self._get_wheels(builds, Path(folder))
            pure = {build.recipe.package for build in builds if build.pure_key}
            linked = {name: wheel for name, wheel in wheels.items() if name in pure and _is_in_own_cache(wheel)}
            self.wheels.install([wheel for name, wheel in wheels.items() if name not in linked], "--no-cache")
        return linked

    def _get_wheels(self, builds: Sequence[Build], folder: Path) -> dict[str, Path]:
        wheels = {build.recipe.package: wheel for build in builds if (wheel := self._kept_wheel(build))}
        waiting = [build for build in builds if build.recipe.package not in wheels]
        # The first build tries its first files anyway. A later one must not fail only after that one's hours.
        for build in [build for build in waiting if build.key and build.recipe.with_environment][1:]:
            if wheel := self.build(build, folder, first_files_only=True):
                wheels[build.recipe.package] = wheel
        for build in waiting:
            if build.recipe.package not in wheels and (wheel := self.build(build, folder)):
                wheels[build.recipe.package] = wheel
        return wheels

    def _kept_wheel(self, build: Build) -> Path | None:
        wheel = self.cache.find_wheel(build.keys)
        if wheel is None:
            return None
        name, team = build.recipe.package, team_folder()
        log.debug("decided: use the wheel of %s that was built before: %s", name, wheel)
        if team and wheel.is_relative_to(team):
            with self.progress.step(f"Taking {name} as it was built for {team}"):
                return wheel
        if team and _is_in_own_cache(wheel) and not any(team.glob(f"built/{wheel.parts[-3]}/*/*.whl")):
            return self.cache.keep_wheel(wheel.parts[-3], wheel)
        return wheel

    def build(self, build: Build, folder: Path, *, first_files_only: bool = False) -> Path | None:
        """Return the wheel. There is none of an editable package, or if the build stopped after its first files."""
        name = build.recipe.package
        title = f"Trying the first files of {name}" if first_files_only else f"Building {name}"
        with self._objects_folder(build) as objects, self.progress.step(title):
            if isinstance(build.package, DirectPackage) and build.package.editable:
                self.runner.install_editable(build, objects)
                return None
            if wheel := self.cache.find_wheel(build.keys):  # another dsenv was building it
                return wheel
            wheel = self.runner.build_wheel(build, objects, folder / name, first_files_only=first_files_only)
            if wheel is None:
                return None
            relocate(wheel, self.prefixes, self.lock.stack.python)
            if self._may_keep(build):
                is_pure = build.pure_key and wheel.name.endswith("-none-any.whl")
                wheel = self.cache.keep_wheel(build.pure_key if is_pure else build.key, wheel)
            remove(objects)
            return wheel

    def _may_keep(self, build: Build) -> bool:
        """A bundle's tree need not be the commit that it claims to be."""
        from_git = [package for package in self.lock.direct if package.git]
        concerned = (
            from_git if build.recipe.with_environment else [package for package in from_git if package == build.package]
        )
        return bool(build.key) and (self.source.checks_commits or not concerned)

    @contextmanager
    def _objects_folder(self, build: Build) -> Iterator[Path]:
        """Yield the folder for the build's finished object files. A later try of the same build finds them there."""
        if not self._may_keep(build):
            objects = Path(tempfile.mkdtemp(prefix="dsenv-objects-"))
            try:
                yield objects
            finally:
                shutil.rmtree(objects, ignore_errors=True)
            return
        folder = cache_dir() / "building" / build.key
        folder.mkdir(parents=True, exist_ok=True)
        with exclusive_lock(folder / "lock", build.recipe.package, self.progress):
            (folder / "objects").mkdir(exist_ok=True)
            yield folder / "objects"


def _is_in_own_cache(wheel: Path) -> bool:
    return wheel.is_relative_to(cache_dir() / "built")
