"""Install wheels with uv, from local files only, and check every file that they install."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from zipfile import ZipFile

from dsenv.errors import SurroundingsError, surroundings_error
from dsenv.fetch import uv
from dsenv.fetch.downloads import UNPACKED
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.install.records import altered_files, remembered_digest, wheel_files
from dsenv.lock.locate import downloaded_files
from dsenv.lock.model import CondaFile, Lock
from dsenv.model.machine import PLATFORMS
from dsenv.util.log import log


def unpack(wheel: Path, lock: Lock) -> None:
    """Have uv unpack a wheel into its cache, so that installing it later is only linking. This needs no environment.

    A failure is ignored: it happens again when the wheel is installed, and is reported there.
    """
    platform = f"{PLATFORMS[lock.target.platform]}-manylinux_2_40"
    with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
        uv.install_into(Path(folder), [wheel], lock.stack.python, platform)


class NotInPlace(Exception):
    """An update would not give what a whole installation gives."""


class WheelInstaller:
    def __init__(
        self, environment: Environment, lock: Lock, source: PackageSource, *, may_overwrite: bool = True
    ) -> None:
        """Turn `may_overwrite` off where files are shared with another generation. uv may write through the link."""
        self.may_overwrite = may_overwrite
        self.environment = environment
        self.lock = lock
        self.source = source
        self.site_packages = environment.site_packages(lock.stack.python)

    def install(self, wheels: Collection[Path], *options: str | Path) -> None:
        if not wheels:
            return
        if not self.may_overwrite and not {"--target", "--reinstall"} & set(options):
            for wheel in wheels:
                self._refuse_to_overwrite(wheel)
        result = uv.run_uv("pip", "install", "-p", self.environment.python, *uv.LOCAL_ONLY, *options, *wheels)
        if not result.ok:
            raise surroundings_error("install-failed", f"uv could not install the wheels:\n{result.tail()}")

    def _refuse_to_overwrite(self, wheel: Path) -> None:
        prefix = self.environment.prefix
        places = {"scripts": prefix / "bin", "data": prefix}
        with ZipFile(wheel) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/")]
        for name in names:
            of_data = re.fullmatch(r"[^/]+\.data/(\w+)/(.+)", name)
            path = places.get(of_data[1], self.site_packages) / of_data[2] if of_data else self.site_packages / name
            if os.path.lexists(path):
                raise NotInPlace(f"{wheel.name} would overwrite {path}")

    def uninstall(self, names: Collection[str]) -> None:
        if not names:
            return
        result = uv.run_uv("pip", "uninstall", "-p", self.environment.python, *names)
        if not result.ok:
            raise surroundings_error("install-failed", f"uv could not remove the packages:\n{result.tail()}")

    def install_locked(self, built: Mapping[str, Path], only: Collection[str] | None = None) -> None:
        """Install the lock's wheels, or `only` some, and the `built` ones, as hard links into uv's cache.

        An edit in another environment reaches the cache through such a link. So each file is compared with its RECORD.
        """
        packages = [package for package in self.lock.python_packages if only is None or package.name in only]
        wheels = {package.name: self.source.path(package) for package in packages if package.is_wheel} | dict(built)
        self._install_through_cache(wheels)
        altered = altered_files(self.site_packages, wheel_files(self.site_packages, only), remembered_digest)
        if names := sorted(wheels.keys() & altered.values()):
            self._reinstall_without_cache({name: wheels[name] for name in names})
        self._note_unpacked(only)

    def _install_through_cache(self, wheels: Mapping[str, Path]) -> None:
        try:
            self.install(wheels.values())
        except SurroundingsError as error:
            self._check_downloads(wheels)
            if error.code == "disk-full":
                raise
            log.debug("decided: uv's unpacked copies may be damaged, so they are dropped and it tries again")
            uv.forget_packages(wheels)
            self.install(wheels.values(), "--reinstall")

    def _reinstall_without_cache(self, wheels: Mapping[str, Path]) -> None:
        """Install from the wheels themselves.

        A file that still differs from its RECORD was shipped so, and is noted.
        """
        log.debug("decided: files of %s differ from their RECORD, so they are installed anew", ", ".join(wheels))
        self._check_downloads(wheels)
        self.install(wheels.values(), "--reinstall", "--no-cache")
        files = list(wheel_files(self.site_packages))
        their_paths = {file.path for file in files if file.package in wheels}
        misrecorded = altered_files(self.site_packages, (file for file in files if file.path in their_paths))
        with self.environment.misrecorded.open("a", encoding="utf-8") as notes:
            notes.writelines(f"{path}\n" for path in sorted(misrecorded))

    def _check_downloads(self, names: Collection[str]) -> None:
        """Hash these packages' downloads, of which only the ctime was looked at so far."""
        for file in self.lock.pypi:
            if file.name in names and not self.source.downloads.has(file.file, file.sha256):
                message = f"The cache's copy of {file.file} was damaged. It was removed, and not installed."
                raise SurroundingsError("hash-mismatch", message, "Run this again.")

    def _note_unpacked(self, only: Collection[str] | None) -> None:
        """Tell the next check of disk space that these need no more."""
        for file in downloaded_files(self.lock):
            if not isinstance(file, CondaFile) and (only is None or file.name in only):
                with contextlib.suppress(OSError):
                    self.source.path(file).with_name(UNPACKED).touch()
