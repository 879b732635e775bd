"""Install a lock's Python packages with uv, from local files only."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dsenv.errors import NoFitError, SurroundingsError, mentions_full_disk, surroundings_error
from dsenv.fetch.uv import LOCAL_ONLY, install_into, run_uv
from dsenv.install.drift import altered_files, recorded_files
from dsenv.install.environment import LIBRARY_SUFFIX, Prefix
from dsenv.install.package_source import Supply
from dsenv.lock.model import BuildRecipe, DirectPackage, Lock, PypiFile
from dsenv.model.machine import PLATFORMS
from dsenv.util import process
from dsenv.util.files import cache_dir, file_digest, replacing
from dsenv.util.first_error import first_error
from dsenv.util.progress import Progress


def unpack(wheel: Path, lock: Lock) -> None:
    """Fill uv's cache, which needs no environment yet, so that installing the wheel is only linking.

    What fails here fails again when it is installed, and is reported there.
    """
    platform = f"{PLATFORMS[lock.target.platform]}-manylinux_2_40"
    with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
        install_into(Path(folder), [wheel], lock.stack.python, platform)


class Wheels:
    def __init__(self, prefix: Prefix, lock: Lock, supply: Supply) -> None:
        self.prefix, self.lock, self.supply = prefix, lock, supply
        self.packages = {package.name: package for package in lock.python_packages}
        self._kept: dict[str, Path] = {}  # wheels that were built, and lie in the cache
        self._linked: dict[str, Path] = {}  # wheels that were installed through uv's cache
        self._misrecorded: set[str] = set()
        self._site_packages = prefix.site_packages(lock.stack.python)

    def install_locked(self) -> None:
        wheels = {name: self.supply.path(package) for name, package in self.packages.items() if package.is_wheel}
        self._linked = wheels = wheels | self._kept
        try:
            self.install(list(wheels.values()))
        except SurroundingsError:
            self._rehash(wheels)
            raise

    def altered(self, *, libraries: bool) -> set[str]:
        """The packages whose shared libraries, or whose other files, differ from their RECORD.

        uv links files from its cache, so an edit made in another environment would show up here.
        """
        recorded = recorded_files(self._site_packages)
        files = (file for file in recorded if bool(LIBRARY_SUFFIX.search(file.path)) == libraries)
        return set(altered_files(self._site_packages, files).values()) & self._linked.keys()

    def mend(self, names: Collection[str]) -> None:
        """Install these packages from the wheels themselves. What differs then was shipped so."""
        if not names:
            return
        self._rehash(names)
        self.install([self._linked[name] for name in sorted(names)], "--reinstall", "--no-cache")
        files = list(recorded_files(self._site_packages))
        theirs = {file.path for file in files if file.package in names}
        self._misrecorded.update(altered_files(self._site_packages, (file for file in files if file.path in theirs)))
        self.prefix.misrecorded.write_text("\n".join(sorted(self._misrecorded)), encoding="utf-8")

    def _rehash(self, names: Iterable[str]) -> None:
        for file in (self.packages[name] for name in names):
            if isinstance(file, PypiFile) and not self.supply.store.has(file.file, file.sha256):
                message = f"The cache's copy of {file.file} was damaged. It was removed, and not installed."
                raise SurroundingsError("hash-mismatch", message, "Run this again.")

    def install(self, wheels: Sequence[Path], *options: str | Path) -> None:
        if wheels:
            result = run_uv("pip", "install", "-p", self.prefix.python, *LOCAL_ONLY, *options, *wheels)
            if not result.ok:
                raise surroundings_error("install-failed", f"uv could not install the wheels:\n{result.tail()}")

    def build_all(self, recipes: Sequence[BuildRecipe], progress: Progress) -> None:
        """Build each before any is installed, so that none sees another. Kept ones wait for `install_locked`."""
        with tempfile.TemporaryDirectory(prefix="dsenv-wheels-") as folder:
            built = []
            for recipe in recipes:
                package = self.packages[recipe.package]
                with progress.step(f"Building {recipe.package}"):
                    if isinstance(package, DirectPackage) and package.editable:
                        self._install_editable(recipe, package)
                    elif (wheel := self._wheel(recipe, Path(folder, recipe.package))).is_relative_to(folder):
                        built.append(wheel)
                    else:
                        self._kept[recipe.package] = wheel
            self.install(built, "--no-cache")

    def _install_editable(self, recipe: BuildRecipe, package: DirectPackage) -> None:
        with self._tools(recipe) as (_, env):
            options = ("-p", self.prefix.python, *LOCAL_ONLY, "--no-build-isolation", "--no-cache")
            source = self.supply.path(package) / package.subdirectory
            self._check(
                recipe, run_uv("pip", "install", *options, "-e", source, env=env, launcher=self.prefix.launcher())
            )

    def _wheel(self, recipe: BuildRecipe, out: Path) -> Path:
        kept = self._kept_at(recipe)
        for wheel in kept.glob("*/*.whl") if kept else ():
            if file_digest(wheel) == wheel.parent.name:
                os.utime(wheel.parent)  # pruning goes by last use
                return wheel
        with self._tools(recipe) as (folder, env):
            options = ("-p", self.prefix.python, "--no-build-isolation", "--offline", "--no-cache", "-o", out)
            source = self._source(self.packages[recipe.package], folder)
            self._check(
                recipe,
                run_uv("build", "--wheel", *options, source, cwd=folder, env=env, launcher=self.prefix.launcher()),
            )
        wheel = next(out.glob("*.whl"))
        if kept and wheel.name.endswith("-none-any.whl"):
            copy = kept / file_digest(wheel) / wheel.name
            copy.parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as draft:
                shutil.copyfile(wheel, draft)
            return copy
        return wheel

    def _kept_at(self, recipe: BuildRecipe) -> Path | None:
        """Where a pure wheel of a fixed source is kept for the next environment."""
        package = self.packages[recipe.package]
        identity = package.sha256
        if isinstance(package, DirectPackage) and package.git and self.supply.commits_are_checked:
            identity = package.commit
        if recipe.with_environment or not identity:
            return None
        inside = package.subdirectory if isinstance(package, DirectPackage) else ""
        key = " ".join(
            (package.name, identity, inside, self.lock.stack.python, *(tool.sha256 for tool in recipe.tools))
        )
        return cache_dir() / "built" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def _source(self, package: PypiFile | DirectPackage, folder: Path) -> Path:
        source = self.supply.path(package)
        if isinstance(package, PypiFile):
            return source
        if package.git:  # builds write into their tree
            source = Path(shutil.copytree(source, folder / "source", symlinks=True))
        elif source.is_file() and package.subdirectory:
            shutil.unpack_archive(source, folder / "source", **({} if source.suffix == ".zip" else {"filter": "data"}))  # type: ignore[arg-type]
            source = next((folder / "source").iterdir())
        return source / package.subdirectory

    @contextmanager
    def _tools(self, recipe: BuildRecipe) -> Iterator[tuple[Path, dict[str, str]]]:
        """A folder with the recipe's tools, and the variables that make the environment's Python use them."""
        with tempfile.TemporaryDirectory(prefix="dsenv-build-") as name:
            tools = Path(name, "tools")
            self.install([self.supply.path(tool) for tool in recipe.tools], "--no-cache", "--target", tools)
            yield Path(name), {"PYTHONPATH": str(tools), "PATH": f"{tools}/bin:{os.environ.get('PATH', os.defpath)}"}

    def _check(self, recipe: BuildRecipe, result: process.Result) -> None:
        if result.ok:
            return
        output = result.stdout + result.stderr
        if mentions_full_disk(output):
            raise surroundings_error("build-failed", f"{recipe.package} could not be built:\n{result.tail(10)}")
        log = cache_dir() / "logs" / f"build-{recipe.package}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(result.tail(len(output)), encoding="utf-8")
        message = f"{recipe.package} could not be built:\n{first_error(output) or result.tail(10)}"
        raise NoFitError("build-failed", message, f"The full log is {log}.")
