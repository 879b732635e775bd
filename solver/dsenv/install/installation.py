"""Put a lock's packages into a folder. Downloading, unpacking and building go on side by side."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from dsenv.fetch.conda_install import link_archives
from dsenv.install import preflight, toolchain
from dsenv.install.environment import INSTALLED, Prefix
from dsenv.install.package_source import (
    LockedFile,
    Remote,
    Supply,
    downloading,
    missing_files,
    remote_files,
    stored_name,
)
from dsenv.install.wheels import Wheels, unpack
from dsenv.lock.model import Lock
from dsenv.lock.write import dump_lock
from dsenv.util.progress import Progress
from dsenv.util.threads import Workers, cores

T = TypeVar("T")
_WORTH_UNPACKING_EARLY = 10 << 20
_HEAD_START = 2


class Installation:
    """Install at `place`, to be used at `final`. A failure leaves no half of an environment."""

    def __init__(self, lock: Lock, supply: Supply, progress: Progress, place: Prefix, final: Prefix) -> None:
        self.lock, self.supply, self.progress, self.place, self.final = lock, supply, progress, place, final
        self.wheels = Wheels(place, lock, supply)
        self._existed = place.root.exists()
        # Built before any wheel is there, an early package sees its locked tools and nothing else.
        self._early = [recipe for recipe in lock.recipes if not recipe.with_environment]
        self._late = [recipe for recipe in lock.recipes if recipe.with_environment]

    def run(self, identity: str, cuda_home: str) -> None:
        """`finish` must follow."""
        lock, wheels = self.lock, self.wheels
        for entry in lock.direct:
            self.supply.path(entry)  # what is wrong with one shows before the large downloads
        # Every file that a wheel installs is hashed, and mostly the wheel itself is not even opened.
        later = {file for file in lock.pypi if file.is_wheel}
        later -= {tool for recipe in lock.recipes for tool in recipe.tools}
        missing = missing_files(self.supply, remote_files(lock), self.progress, checked_later=later)
        preflight.check_room(lock, self.supply, missing, self.place)
        with self._whole_or_gone():
            self.place.claim()
            self._fill(missing, identity, cuda_home)
            toolchain.link_cuda(self.place, lock, cuda_home)
            if self._late:  # what is built from a damaged library could not be mended afterwards
                wheels.mend(wheels.altered(libraries=True))
                wheels.build_all(self._late, self.progress)
            self.place.lock.write_text(dump_lock(lock), encoding="utf-8")

    def finish(self, use: Callable[[], T]) -> T:
        """Hash the wheels' libraries, nearly all of their bytes, while `use` runs. It is repeated if one was mended."""

        def check() -> set[str]:
            altered = set() if self._late else self.wheels.altered(libraries=True)
            if not altered:
                self.place.mark(INSTALLED)
            return altered

        with Workers(1) as workers:
            checked = workers.submit(check)
            try:
                result = use()
            except Exception:
                workers.wait()  # so that the environment is kept
                raise
            workers.wait()
        if not checked.result():
            return result
        with self._whole_or_gone(), self.progress.step(f"Mending {', '.join(sorted(checked.result()))}"):
            self.wheels.mend(checked.result())
            self.place.mark(INSTALLED)
        return use()

    @contextlib.contextmanager
    def _whole_or_gone(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            with contextlib.suppress(OSError):
                self.place.remove(keep_folder=self._existed)
            raise

    def _fill(self, missing: Sequence[Remote], identity: str, cuda_home: str) -> None:
        lock, wheels, step, site = self.lock, self.wheels, self.progress.step, self.supply.store.http.site
        for_early = [file for recipe in self._early for file in (wheels.packages[recipe.package], *recipe.tools)]
        ordered = _in_order(missing, {*lock.conda, *for_early})
        # The largest file arrives last and takes longest to unpack, so it never queues.
        with Workers(max(1, cores() - 1)) as unpackers, Workers(1) as for_largest:

            def arrived(path: Path) -> None:
                if path.suffix == ".whl" and path.stat().st_size > _WORTH_UNPACKING_EARLY:
                    (for_largest if path.name == stored_name(ordered[0].file) else unpackers).submit(unpack, path, lock)

            with downloading(self.supply, ordered, self.progress, arrived) as wait_for:
                wait_for(lock.conda)
                with step("Installing conda packages", len(lock.conda)) as advance:
                    archives = [(self.supply.path(file), site.channel(file.channel)) for file in lock.conda]
                    link_archives(archives, self.place.root, self.final.root, advance)
                toolchain.write_settings(self.place, lock, identity, cuda_home)
                wait_for(for_early)
                wheels.build_all(self._early, self.progress)
            with step(f"Installing {sum(package.is_wheel for package in lock.python_packages)} wheels"):
                unpackers.wait()
                for_largest.wait()
                wheels.install_locked()
                wheels.mend(wheels.altered(libraries=False))


def _in_order(remotes: Sequence[Remote], needed_first: set[LockedFile]) -> list[Remote]:
    """The largest files get a head start, as each is unpacked on one core."""
    by_size = sorted(remotes, key=lambda remote: -remote.size)
    return by_size[:_HEAD_START] + sorted(by_size[_HEAD_START:], key=lambda remote: remote.file not in needed_first)
