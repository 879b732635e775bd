"""Take an environment that no job uses from one lock to another, by changing only the packages that differ.

The result must be what a whole installation gives. Where that is in doubt, NotInPlace is raised.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from dsenv.context import Context
from dsenv.install import bytecode, disk_space
from dsenv.install.build.keys import conda_files_for
from dsenv.install.build.source_builds import SourceBuilder
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource, downloading, missing_files
from dsenv.install.records import conda_files, installed_wheels, wheel_files
from dsenv.install.text_files import unshare_text
from dsenv.install.toolkit import build_settings, triton_ptxas
from dsenv.install.wheels import NotInPlace, WheelInstaller
from dsenv.lock.format.write import dump_lock
from dsenv.lock.locate import downloaded_files
from dsenv.lock.model import BuildRecipe, CondaFile, DirectPackage, Lock
from dsenv.util.files import remove


def changed_packages(environment: Environment, old: Lock, new: Lock) -> set[str]:
    """Return the Python packages that come, go, or must be installed anew. The environment has the lock `old`."""
    changed = {package.name for package in set(old.python_packages) ^ set(new.python_packages)}
    changed |= {package.name for package in new.direct if is_copied_folder(package)}
    before = {recipe.package: recipe for recipe in old.recipes}
    everything = {package.name for package in (*old.python_packages, *new.python_packages)}
    of_files = set(changed)
    for recipe in new.recipes:
        used = set(recipe.uses or everything) if recipe.with_environment else set()
        has_other_conda = set(conda_files_for(recipe, old)) != set(conda_files_for(recipe, new))
        is_affected = used & of_files or (has_other_conda and not _is_pure(environment, old, recipe.package))
        if is_affected or _how_it_builds(recipe) != _how_it_builds(before.get(recipe.package)):
            changed.add(recipe.package)
    return changed


def is_copied_folder(package: DirectPackage) -> bool:
    """Return whether a package is installed from a local folder, whose content the lock does not cover."""
    return bool(package.path) and not package.editable and not package.sha256


def _how_it_builds(recipe: BuildRecipe | None) -> object:
    return recipe and (set(recipe.tools), recipe.with_environment, recipe.archs)


def _is_pure(environment: Environment, lock: Lock, name: str) -> bool:
    installed = installed_wheels(environment.site_packages(lock.stack.python)).get(name)
    return installed is not None and b"-none-any" in (installed.dist_info / "WHEEL").read_bytes()


def has_same_toolchain(environment: Environment, settings: dict[str, str]) -> bool:
    """Return whether the environment can be updated to one with these settings."""
    stored = build_settings.read_settings(environment)
    is_where_it_was_made = stored.get("prefix") == str(environment.prefix)
    keys = ("triplet", "arch_list", "cuda_home", "toolchain", "text_files")
    is_of_this_project = (
        "" in (stored.get("project"), settings["project"]) or stored.get("project") == settings["project"]
    )
    return is_where_it_was_made and is_of_this_project and all(stored.get(key) == settings[key] for key in keys)


class Updater:
    def __init__(self, context: Context, old: Lock, new: Lock, source: PackageSource, environment: Environment) -> None:
        self.progress = context.progress
        self.old = old
        self.new = new
        self.source = source
        self.environment = environment
        self.site_packages = environment.site_packages(new.stack.python)
        self.wheels = WheelInstaller(environment, new, source, may_overwrite=False)
        self.builder = SourceBuilder(context, new, source, environment, self.wheels)

    def update(self, changed: Collection[str], settings: dict[str, str]) -> None:
        """`changed` is what `changed_packages` returns."""
        old, new = self.old, self.new
        recipes = [recipe for recipe in new.recipes if recipe.package in changed]
        early = [recipe for recipe in recipes if not recipe.with_environment]
        if any(package.editable and recipe.package == package.name for package in new.direct for recipe in early):
            raise NotInPlace("an editable package must be installed before the wheels")
        coming = [file for file in new.conda if file not in old.conda]
        going = [file for file in old.conda if file not in new.conda]
        self._fetch(changed, recipes, coming)
        leaving = [package.name for package in old.python_packages if package.name in changed]
        self._refuse_shared_files({*leaving, *(f"{file.record_name} (conda)" for file in going)})
        self.wheels.uninstall(leaving)
        if coming or going:
            self._update_conda(coming)
        build_settings.write(self.environment, new, settings)
        if coming or going or "deepspeed" in changed:
            for built in self.environment.extensions.iterdir():
                remove(built)
        cached_builds = self.builder.build_and_install(early, self._without_wheels)
        self.wheels.install_locked(cached_builds, only=changed)
        if "triton" in changed:
            remove(self.environment.own / "triton")
            triton_ptxas.link_ptxas(self.environment, new, settings["cuda_home"])
        self.builder.build_and_install([recipe for recipe in recipes if recipe.with_environment])
        self._unshare_text(changed, coming)
        bytecode.take_from_cache(self.environment, new, changed)
        self.environment.lock.write_text(dump_lock(new), encoding="utf-8")
        self.environment.set_state("installed")

    def _unshare_text(self, changed: Collection[str], of_conda: Sequence[CondaFile]) -> None:
        prefix = self.environment.prefix
        paths = [f"{self.site_packages}/{file.path}" for file in wheel_files(self.site_packages, changed)]
        paths += [f"{prefix}/{file.path}" for package in of_conda for file in conda_files(prefix, package.record_name)]
        unshare_text(paths)

    def _fetch(self, changed: Collection[str], recipes: Sequence[BuildRecipe], of_conda: Sequence[CondaFile]) -> None:
        packages = [package for package in self.new.python_packages if package.name in changed]
        wanted = {*of_conda, *packages, *(tool for recipe in recipes for tool in recipe.tools)}
        files = [file for file in downloaded_files(self.new) if file in wanted]
        missing = missing_files(self.source, files, self.progress) if files else []
        disk_space.check_room_to_install(files, self.source, missing, self.environment)
        with downloading(self.source, missing, self.progress):
            pass

    def _refuse_shared_files(self, leaving: set[str]) -> None:
        """Removing a package would also take a file that it shares with another."""
        if not leaving:
            return
        prefix = self.environment.prefix
        paths = [(file.package, f"{self.site_packages}/{file.path}") for file in wheel_files(self.site_packages)]
        for package in self.old.conda:
            paths += [(file.package, f"{prefix}/{file.path}") for file in conda_files(prefix, package.record_name)]
        paths = [(package, os.path.normpath(path) if "/../" in path else path) for package, path in paths]
        removed = {path for package, path in paths if package in leaving}
        for name, path in paths:
            if path in removed and name not in leaving:
                raise NotInPlace(f"{name} shares {path} with a package that goes")

    def _update_conda(self, coming: Sequence[CondaFile]) -> None:
        from dsenv.fetch.conda_install import link_archives, paths_in

        prefix, site = self.environment.prefix, self.source.downloads.site
        of_wheels = {os.path.normpath(f"{self.site_packages}/{file.path}") for file in wheel_files(self.site_packages)}
        for file in coming:
            for path in paths_in(self.source.path(file)):
                place = self.site_packages.parent if path.startswith("site-packages/") else prefix
                if f"{place}/{path}" in of_wheels:
                    raise NotInPlace(f"{file.name} would overwrite {path}")
        archives = [(self.source.path(file), site.channel(file.channel)) for file in coming]
        staying = [file.record_name for file in self.new.conda if file not in coming]
        with self.progress.step("Updating conda packages"):
            link_archives(archives, prefix, prefix, staying=staying)

    @contextmanager
    def _without_wheels(self) -> Iterator[None]:
        """Hide the installed wheels from a build, which must see its locked tools and nothing else."""
        aside = self.site_packages.with_name("site-packages-aside")
        self.site_packages.rename(aside)
        try:
            self.site_packages.mkdir()
            for path in (*aside.glob("_dsenv_*.py"), *aside.glob("0-dsenv.pth")):
                shutil.copyfile(path, self.site_packages / path.name)
            yield
        finally:
            remove(self.site_packages)
            aside.rename(self.site_packages)
