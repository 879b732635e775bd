"""Put a lock's packages into a folder. Downloading, unpacking and building go on side by side."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from dsenv.context import Context
from dsenv.fetch.conda_install import link_archives
from dsenv.install import bytecode, disk_space
from dsenv.install.build.source_builds import SourceBuilder
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource, downloading, missing_files
from dsenv.install.text_files import files_under, unshare_text
from dsenv.install.toolkit import build_settings, cuda_links, triton_ptxas
from dsenv.install.wheels import WheelInstaller, unpack
from dsenv.lock.format.write import dump_lock
from dsenv.lock.locate import Download, download_name, downloaded_files
from dsenv.lock.model import Lock, LockedFile
from dsenv.util.text import counted
from dsenv.util.threads import Workers, cores

_WORTH_UNPACKING_EARLY = 10 << 20
_HEAD_START = 2  # how many of the largest files are fetched first


class Installer:
    def __init__(self, context: Context, lock: Lock, source: PackageSource, environment: Environment) -> None:
        self.lock = lock
        self.source = source
        self.progress = context.progress
        self.environment = environment
        self.wheels = WheelInstaller(environment, lock, source)
        self.builder = SourceBuilder(context, lock, source, environment, self.wheels)
        # An early package is built before any wheel is there, so it sees its locked tools and nothing else.
        self.early_recipes = [recipe for recipe in lock.recipes if not recipe.with_environment]
        self.late_recipes = [recipe for recipe in lock.recipes if recipe.with_environment]

    def install(self, settings: dict[str, str]) -> None:
        lock = self.lock
        for package in lock.direct:
            self.source.path(package)  # what is wrong with one shows before the large downloads
        tools = {tool for recipe in lock.recipes for tool in recipe.tools}
        hashed_once_installed = {file for file in lock.pypi if file.is_wheel and file not in tools}
        missing = missing_files(self.source, downloaded_files(lock), self.progress, hashed_once_installed)
        disk_space.check_room_to_install(downloaded_files(lock), self.source, missing, self.environment)

        self.environment.start_installing()
        self._install_packages(missing, settings)
        cuda_links.link_cuda(self.environment, self.environment.site_packages(lock.stack.python), settings["cuda_home"])
        triton_ptxas.link_ptxas(self.environment, lock, settings["cuda_home"])
        self.builder.build_and_install(self.late_recipes)
        unshare_text(files_under(self.environment.prefix))
        bytecode.take_from_cache(self.environment, lock)
        self.environment.lock.write_text(dump_lock(lock), encoding="utf-8")
        self.environment.set_state("installed")

    def _install_packages(self, missing: Sequence[Download], settings: dict[str, str]) -> None:
        """Install all but the late packages, each as soon as its files have arrived."""
        lock = self.lock
        packages = {package.name: package for package in lock.python_packages}
        for_early_builds = [file for recipe in self.early_recipes for file in (packages[recipe.package], *recipe.tools)]
        ordered = _download_order(missing, {*lock.conda, *for_early_builds})
        # The largest file arrives last and takes longest to unpack, so it has a worker to itself.
        with Workers(max(1, cores() - 1)) as unpackers, Workers(1) as for_largest:

            def unpack_if_large(path: Path) -> None:
                if path.suffix == ".whl" and path.stat().st_size > _WORTH_UNPACKING_EARLY:
                    workers = for_largest if path.name == download_name(ordered[0].file) else unpackers
                    workers.submit(unpack, path, lock)

            with downloading(self.source, ordered, self.progress, unpack_if_large) as wait_for:
                wait_for(lock.conda)
                self._install_conda_packages()
                build_settings.write(self.environment, lock, settings)
                wait_for(for_early_builds)
                cached_builds = self.builder.build_and_install(self.early_recipes)
            count = sum(package.is_wheel for package in lock.python_packages)
            with self.progress.step(f"Installing {counted(count, 'wheel')}"):
                unpackers.wait()
                for_largest.wait()
                self.wheels.install_locked(cached_builds)

    def _install_conda_packages(self) -> None:
        site = self.source.downloads.site
        with self.progress.step("Installing conda packages", len(self.lock.conda)) as advance:
            archives = [(self.source.path(file), site.channel(file.channel)) for file in self.lock.conda]
            link_archives(archives, self.environment.prefix, self.environment.prefix, advance)


def _download_order(downloads: Sequence[Download], needed_first: set[LockedFile]) -> list[Download]:
    """The largest files get a head start, as each is unpacked on one core. Those that are needed first come next."""
    by_size = sorted(downloads, key=lambda download: -download.size)
    largest, others = by_size[:_HEAD_START], by_size[_HEAD_START:]
    return largest + sorted(others, key=lambda download: download.file not in needed_first)
