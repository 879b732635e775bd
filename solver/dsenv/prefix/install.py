"""Put a lock's packages into a folder. Downloading, unpacking and building go on side by side."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dsenv.lock.model import Lock
from dsenv.lock.write import dump_lock
from dsenv.parallel import Workers, cores
from dsenv.prefix import preflight, toolchain
from dsenv.prefix.fetch import LockedFile, Remote, Supply, downloading, missing_files, remote_files
from dsenv.prefix.layout import INSTALLED, Prefix
from dsenv.prefix.wheels import Wheels, unpack
from dsenv.progress import Progress
from dsenv.sources import conda

_WORTH_UNPACKING_EARLY = 10 << 20
_HEAD_START = 2


@dataclass(frozen=True)
class Installation:
    lock: Lock
    supply: Supply
    progress: Progress
    identity: str
    cuda_home: str

    def run(self, place: Prefix, final: Prefix) -> None:
        """Install at `place`, to be used at `final`. A failure leaves no half of an environment."""
        for entry in self.lock.direct:
            self.supply.path(entry)  # what is wrong with one shows before the large downloads
        # Every file that a wheel installs is hashed, and mostly the wheel itself is not even opened.
        wheels = {file for file in self.lock.pypi if file.is_wheel}
        wheels -= {tool for recipe in self.lock.recipes for tool in recipe.tools}
        missing = missing_files(self.supply, remote_files(self.lock), self.progress, checked_later=wheels)
        preflight.check_room(self.lock, self.supply, missing, place)
        existed = place.root.exists()
        try:
            place.claim()
            self._fill(place, final, missing)
        except Exception:
            with contextlib.suppress(OSError):
                place.remove(keep_folder=existed)
            raise

    def _fill(self, place: Prefix, final: Prefix, missing: Sequence[Remote]) -> None:
        lock, step, site = self.lock, self.progress.step, self.supply.store.http.site
        wheels = Wheels(place, lock, self.supply)
        # Built before any wheel is there, a package sees its locked tools and nothing else.
        early = [recipe for recipe in lock.recipes if not recipe.with_environment]
        for_early = [file for recipe in early for file in (wheels.packages[recipe.package], *recipe.tools)]
        with Workers(cores()) as unpackers:

            def arrived(path: Path) -> None:
                if path.suffix == ".whl" and path.stat().st_size > _WORTH_UNPACKING_EARLY:
                    unpackers.submit(unpack, path, lock)

            ordered = _in_order(missing, {*lock.conda, *for_early})
            with downloading(self.supply, ordered, self.progress, arrived) as wait_for:
                wait_for(lock.conda)
                with step("Installing conda packages", len(lock.conda)) as advance:
                    archives = [(self.supply.path(file), site.channel(file.channel)) for file in lock.conda]
                    conda.link(archives, place.root, final.root, advance)
                toolchain.write_settings(place, lock, self.identity, self.cuda_home)
                wait_for(for_early)
                wheels.build_all(early, self.progress)
            with step(f"Installing {sum(package.is_wheel for package in lock.python_packages)} wheels"):
                unpackers.wait()
                wheels.install_locked()
        toolchain.link_cuda(place, lock, self.cuda_home)
        wheels.build_all([recipe for recipe in lock.recipes if recipe.with_environment], self.progress)
        place.lock.write_text(dump_lock(lock), encoding="utf-8")
        place.mark(INSTALLED)


def _in_order(remotes: Sequence[Remote], needed_first: set[LockedFile]) -> list[Remote]:
    """The largest files get a head start, as each is unpacked on one core."""
    by_size = sorted(remotes, key=lambda remote: -remote.size)
    return by_size[:_HEAD_START] + sorted(by_size[_HEAD_START:], key=lambda remote: remote.file not in needed_first)
