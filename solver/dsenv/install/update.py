"""Take an environment that no job uses from one lock to another, by changing only the wheels that differ."""

from __future__ import annotations

from dsenv.install import build_settings
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource, downloading, missing_files
from dsenv.install.wheels import WheelInstaller
from dsenv.lock.model import DirectPackage, Lock, PypiFile
from dsenv.lock.write import dump_lock
from dsenv.util.progress import Progress


def differ_only_in_wheels(old: Lock, new: Lock) -> bool:
    """Return whether nothing has to be built, and nothing that was built depends on what differs."""
    has_same_toolchain = build_settings.toolchain_digest(old) == build_settings.toolchain_digest(new)
    return has_same_toolchain and all(package.is_wheel for package in _only_in(new, old))


def update_wheels(
    environment: Environment, old: Lock, new: Lock, source: PackageSource, settings: dict[str, str], progress: Progress
) -> None:
    coming = _only_in(new, old)
    with downloading(source, missing_files(source, coming, progress), progress):
        pass
    installer = WheelInstaller(environment, new, source)
    installer.uninstall([package.name for package in _only_in(old, new)])
    installer.install([source.path(package) for package in coming])
    build_settings.save_settings(environment, settings)
    environment.lock.write_text(dump_lock(new), encoding="utf-8")


def _only_in(lock: Lock, other: Lock) -> list[PypiFile | DirectPackage]:
    return [package for package in lock.python_packages if package not in other.python_packages]
