"""Build the packages that have no wheel, with their locked tools and the environment's toolchain."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dsenv.errors import NoFitError, mentions_full_disk, redact, surroundings_error
from dsenv.fetch.uv import LOCAL_ONLY, run_uv
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.install.wheels import WheelInstaller
from dsenv.lock.model import BuildRecipe, DirectPackage, Lock, PypiFile
from dsenv.util.files import cache_dir, file_digest, replacing, text_digest
from dsenv.util.first_error import first_error
from dsenv.util.log import log
from dsenv.util.progress import Progress


class BuildError(NoFitError):
    """A package could not be built from its sources."""

    package = ""


class SourceBuilder:
    def __init__(self, environment: Environment, lock: Lock, source: PackageSource, wheels: WheelInstaller) -> None:
        self.environment = environment
        self.lock = lock
        self.source = source
        self.wheels = wheels
        self.packages = {package.name: package for package in lock.python_packages}

    def build_and_install(self, recipes: Sequence[BuildRecipe], progress: Progress) -> dict[str, Path]:
        """Build each package before any is installed, so that none sees another.

        A wheel that is kept in the cache is not installed but returned, by name, to be linked with the lock's own.
        """
        cached = {}
        uncached = []
        with tempfile.TemporaryDirectory(prefix="dsenv-wheels-") as folder:
            for recipe in recipes:
                package = self.packages[recipe.package]
                with progress.step(f"Building {recipe.package}"):
                    if isinstance(package, DirectPackage) and package.editable:
                        self._install_editable(recipe, package)
                        continue
                    wheel = self._cached_wheel(recipe) or self._build(recipe, Path(folder, recipe.package))
                    if wheel.is_relative_to(folder):
                        uncached.append(wheel)
                    else:
                        cached[recipe.package] = wheel
            self.wheels.install(uncached, "--no-cache")
        return cached

    def _install_editable(self, recipe: BuildRecipe, package: DirectPackage) -> None:
        folder = self.source.path(package) / package.subdirectory
        with self._scratch_with_tools(recipe) as scratch:
            self._run_uv(recipe, scratch, "pip", "install", *LOCAL_ONLY, "-e", folder)

    def _build(self, recipe: BuildRecipe, output: Path) -> Path:
        """Build a wheel in `output`, and return it.

        Of a pure wheel from a fixed source, the cache's copy is returned.
        """
        with self._scratch_with_tools(recipe) as scratch:
            sources = self._sources(self.packages[recipe.package], scratch)
            self._run_uv(recipe, scratch, "build", "--wheel", "--offline", "-o", output, sources)
        wheel = next(output.glob("*.whl"))
        folder = self._cache_folder(recipe)
        if folder is None or not wheel.name.endswith("-none-any.whl"):
            return wheel
        copy = folder / file_digest(wheel) / wheel.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        with replacing(copy) as draft:
            shutil.copyfile(wheel, draft)
        return copy

    def _cached_wheel(self, recipe: BuildRecipe) -> Path | None:
        folder = self._cache_folder(recipe)
        if folder is None:
            return None
        for wheel in folder.glob("*/*.whl"):
            if file_digest(wheel) == wheel.parent.name:
                log.debug("decided: use the wheel of %s that was built before", recipe.package)
                os.utime(wheel.parent)  # pruning goes by last use
                return wheel
        return None

    def _cache_folder(self, recipe: BuildRecipe) -> Path | None:
        """Return where the package's wheel is kept, or None if the lock does not cover all that goes into it."""
        package = self.packages[recipe.package]
        content = package.sha256
        subdirectory = ""
        if isinstance(package, DirectPackage):
            subdirectory = package.subdirectory
            if package.git and self.source.checks_commits:
                content = package.commit
        if recipe.with_environment or not content:
            return None
        key = [package.name, content, subdirectory, self.lock.stack.python, *(tool.sha256 for tool in recipe.tools)]
        return cache_dir() / "built" / text_digest(" ".join(key))[:32]

    def _sources(self, package: PypiFile | DirectPackage, scratch: Path) -> Path:
        """Return the sdist or the folder to build from."""
        path = self.source.path(package)
        if isinstance(package, PypiFile):
            return path
        copy = scratch / "source"
        if package.git:  # builds write into their tree
            shutil.copytree(path, copy, symlinks=True)
            return copy / package.subdirectory
        if path.is_file() and package.subdirectory:
            _unpack(path, copy)
            return next(copy.iterdir()) / package.subdirectory
        return path / package.subdirectory

    @contextmanager
    def _scratch_with_tools(self, recipe: BuildRecipe) -> Iterator[Path]:
        """Yield a temporary folder that has the recipe's tools in `tools`."""
        with tempfile.TemporaryDirectory(prefix="dsenv-build-") as scratch:
            wheels = [self.source.path(tool) for tool in recipe.tools]
            self.wheels.install(wheels, "--no-cache", "--target", Path(scratch, "tools"))
            yield Path(scratch)

    def _run_uv(self, recipe: BuildRecipe, scratch: Path, *arguments: str | Path) -> None:
        """Run a build in the activated environment, with the recipe's tools. Raise if it fails."""
        tools = scratch / "tools"
        env = {"PYTHONPATH": str(tools), "PATH": f"{tools}/bin:{os.environ.get('PATH', os.defpath)}"}
        options = ("-p", self.environment.python, "--no-build-isolation", "--no-cache")
        result = run_uv(*arguments, *options, cwd=scratch, env=env, launcher=self.environment.launcher())
        if result.ok:
            return
        if mentions_full_disk(result.output):
            raise surroundings_error("build-failed", f"{recipe.package} could not be built:\n{result.tail(10)}")
        log_file = cache_dir() / "logs" / f"build-{recipe.package}.log"
        log_file.parent.mkdir(parents=True, exist_ok=True)
        log_file.write_text(redact(result.output), encoding="utf-8")
        message = f"{recipe.package} could not be built:\n{first_error(result.output) or result.tail(10)}"
        error = BuildError("build-failed", message, f"The full log is {log_file}. `dsenv fix` tries other releases.")
        error.package = recipe.package
        raise error


def _unpack(archive: Path, folder: Path) -> None:
    if archive.suffix == ".zip":
        shutil.unpack_archive(archive, folder)
    else:
        shutil.unpack_archive(archive, folder, filter="data")
