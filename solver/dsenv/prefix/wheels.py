"""Install a lock's Python packages with uv, from local files only."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dsenv import process
from dsenv.diagnose.first_error import first_error
from dsenv.errors import InputError, NoFitError, SurroundingsError
from dsenv.files import cache_dir
from dsenv.lock.model import Direct, Lock, PypiFile, Recipe
from dsenv.prefix.drift import altered_files
from dsenv.prefix.fetch import stored_name
from dsenv.prefix.layout import Prefix
from dsenv.progress import Progress
from dsenv.sources.git import checkout
from dsenv.sources.store import Store, file_digest
from dsenv.sources.uv import run_uv

_LOCAL = ("--no-deps", "--no-index", "--offline")


class Wheels:
    def __init__(self, prefix: Prefix, lock: Lock, store: Store, base: Path) -> None:
        self.prefix, self.lock, self.store, self.base = prefix, lock, store, base
        self.packages = {package.name: package for package in lock.python_packages}

    def path(self, package: PypiFile | Direct) -> Path:
        if isinstance(package, PypiFile) or package.url:
            return self.store.path(stored_name(package), package.sha256)
        if package.git:
            return checkout(package.git, package.commit, offline=self.store.http.site.offline)[0]
        path = (self.base / package.path).resolve()
        if not path.exists():
            raise InputError("file-not-found", f"The lock takes {package.name} from {path}, which does not exist.")
        if path.is_file() and file_digest(path) != package.sha256:
            raise NoFitError("hash-mismatch", f"{path} has changed since it was locked.", "Solve again.")
        return path

    def install_locked(self) -> None:
        wheels = {name: self.path(package) for name, package in self.packages.items() if package.is_wheel}
        self.install(list(wheels.values()))
        # uv links files from its cache, so an edit made in another environment would show up here.
        site_packages = self.prefix.site_packages(self.lock.stack.python)
        if altered := set(altered_files(site_packages).values()) & wheels.keys():
            self.install([wheels[name] for name in sorted(altered)], "--reinstall", "--no-cache")
            self.prefix.misrecorded.write_text("\n".join(altered_files(site_packages)), encoding="utf-8")

    def install(self, wheels: Sequence[Path], *options: str | Path) -> None:
        if wheels:
            result = run_uv("pip", "install", "-p", self.prefix.python, *_LOCAL, *options, *wheels)
            if not result.ok:
                raise SurroundingsError("install-failed", f"uv could not install the wheels:\n{result.tail()}")

    def build_all(self, recipes: Sequence[Recipe], progress: Progress) -> None:
        """Build each, then install them together, so that none sees another while it is built."""
        with tempfile.TemporaryDirectory(prefix="dsenv-wheels-") as folder:
            built = []
            for recipe in recipes:
                package = self.packages[recipe.package]
                with progress.step(f"Building {recipe.package}"):
                    if isinstance(package, Direct) and package.editable:
                        self._install_editable(recipe, package)
                    else:
                        built.append(self._wheel(recipe, Path(folder, recipe.package)))
            self.install(built, "--no-cache")

    def _install_editable(self, recipe: Recipe, package: Direct) -> None:
        with self._tools(recipe) as (_, env):
            options = ("-p", self.prefix.python, *_LOCAL, "--no-build-isolation", "--no-cache")
            source = self.path(package) / package.subdirectory
            self._check(
                recipe, run_uv("pip", "install", *options, "-e", source, env=env, launcher=self.prefix.launcher())
            )

    def _wheel(self, recipe: Recipe, out: Path) -> Path:
        kept = self._kept_at(recipe)
        for wheel in kept.glob("*/*.whl") if kept else ():
            if file_digest(wheel) == wheel.parent.name:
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
            shutil.copyfile(wheel, copy)
        return wheel

    def _kept_at(self, recipe: Recipe) -> Path | None:
        """Where a pure wheel of a fixed source is kept for the next environment."""
        package = self.packages[recipe.package]
        identity = package.sha256 or (
            package.commit + package.subdirectory if isinstance(package, Direct) and package.git else ""
        )
        if recipe.with_environment or not identity:
            return None
        key = " ".join((identity, self.lock.stack.python, *(tool.sha256 for tool in recipe.tools)))
        return cache_dir() / "built" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def _source(self, package: PypiFile | Direct, folder: Path) -> Path:
        source = self.path(package)
        if isinstance(package, PypiFile):
            return source
        if package.git:  # builds write into their tree
            source = Path(shutil.copytree(source, folder / "source", symlinks=True))
        elif source.is_file() and package.subdirectory:
            shutil.unpack_archive(source, folder / "source", **({} if source.suffix == ".zip" else {"filter": "data"}))  # type: ignore[arg-type]
            source = next((folder / "source").iterdir())
        return source / package.subdirectory

    @contextmanager
    def _tools(self, recipe: Recipe) -> Iterator[tuple[Path, dict[str, str]]]:
        """A folder with the recipe's tools, and the variables that make the environment's Python use them."""
        with tempfile.TemporaryDirectory(prefix="dsenv-build-") as name:
            tools = Path(name, "tools")
            self.install([self.path(tool) for tool in recipe.tools], "--no-cache", "--target", tools)
            yield Path(name), {"PYTHONPATH": str(tools), "PATH": f"{tools}/bin:{os.environ.get('PATH', os.defpath)}"}

    def _check(self, recipe: Recipe, result: process.Result) -> None:
        if result.ok:
            return
        output = result.stdout + result.stderr
        log = cache_dir() / "logs" / f"build-{recipe.package}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(result.tail(len(output)), encoding="utf-8")
        kind = SurroundingsError if "No space left on device" in output else NoFitError
        message = f"{recipe.package} could not be built:\n{first_error(output) or result.tail(10)}"
        raise kind("build-failed", message, f"The full log is {log}.")
