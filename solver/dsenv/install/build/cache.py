"""Keep what was compiled: in dsenv's own cache, and in the folder that DSENV_BUILD_CACHE names for a team.

Both have one layout, as has the part of a bundle that `pack --built` adds:

    built/KEY/SHA256/NAME.whl
    ops/TOOLCHAIN/KEY/SHA256-NAME.o
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dsenv.errors import InputError
from dsenv.util.files import cache_dir, drafting, file_digest
from dsenv.util.progress import Progress


@dataclass(frozen=True)
class BuildCache:
    progress: Progress
    of_bundle: Path | None = None  # read first. As a bundle may come from anyone, nothing is kept from it.

    @property
    def folders(self) -> list[Path]:
        """Where to look, in order."""
        return [folder for folder in (self.of_bundle, cache_dir(), team_folder()) if folder]

    def find_wheel(self, keys: Sequence[str]) -> Path | None:
        """Return a wheel that was kept under one of the keys, and that still has the hash that it had then."""
        for folder in self.folders:
            wheels = [wheel for key in keys for wheel in sorted(folder.glob(f"built/{key}/*/*.whl"))]
            for wheel in wheels:
                if _has_hash(wheel, wheel.parent.name):
                    _note_use(wheel.parent)
                    return wheel
        return None

    def keep_wheel(self, key: str, wheel: Path) -> Path:
        """Keep the wheel here and for the team, and return the copy in dsenv's own cache."""
        name = f"built/{key}/{file_digest(wheel)}/{wheel.name}"
        copy_into(cache_dir(), name, wheel)
        self._share({name: wheel})
        return cache_dir() / name

    def ops(self, toolchain: str) -> dict[str, Path]:
        """Return the kept object files of DeepSpeed's ops, by their path below the toolchain's folder."""
        found: dict[str, Path] = {}
        for folder in reversed(self.folders):
            _note_use(folder / "ops" / toolchain)
            found |= object_files(folder / "ops" / toolchain)
        return found

    def keep_ops(self, toolchain: str, objects: dict[str, Path]) -> None:
        if self.of_bundle:
            return
        files = {f"ops/{toolchain}/{name}": path for name, path in objects.items()}
        with contextlib.suppress(OSError):
            _copy_missing(cache_dir(), files)
        self._share(files)

    def _share(self, files: dict[str, Path]) -> None:
        if folder := team_folder():
            try:
                _copy_missing(folder, files)
            except OSError as error:
                self.progress.warn(f"What was compiled here is not shared in {folder}: {error.strerror}.")


def team_folder() -> Path | None:
    name = os.environ.get("DSENV_BUILD_CACHE")
    if not name:
        return None
    folder = Path(os.path.expanduser(name)).absolute()
    if not folder.is_dir():
        hint = "Make the folder, with the permissions that your team needs, or unset the variable."
        raise InputError("bad-settings", f"DSENV_BUILD_CACHE names {folder}, which is not a folder.", hint)
    return folder


def object_files(folder: Path) -> dict[str, Path]:
    readable: Iterable[Path] = (path for path in folder.glob("*/*.o") if os.access(path, os.R_OK))
    return {str(path.relative_to(folder)): path for path in readable}


def _copy_missing(root: Path, files: dict[str, Path]) -> None:
    """A file's name holds its hash, so one of the right size is left alone. Whoever uses it checks the hash."""
    for name, source in files.items():
        there = root / name
        if name.endswith(".whl") or not there.exists() or there.stat().st_size != source.stat().st_size:
            copy_into(root, name, source)


def copy_into(root: Path, name: str, source: Path) -> None:
    """Copy a file in one step. What is made takes the permissions of `root`, whatever this user's umask is."""
    root.mkdir(parents=True, exist_ok=True)
    mode = stat.S_IMODE(root.stat().st_mode)
    target = root / name
    for folder in reversed(Path(name).parents[:-1]):
        with contextlib.suppress(FileExistsError):
            (root / folder).mkdir()
            (root / folder).chmod(mode)
    with drafting(target) as draft:
        shutil.copyfile(source, draft)
        draft.chmod(mode & 0o644)
        draft.replace(target)


def _has_hash(path: Path, sha256: str) -> bool:
    return os.access(path, os.R_OK) and file_digest(path) == sha256


def _note_use(folder: Path) -> None:
    with contextlib.suppress(OSError):  # it may be missing, or another user's
        os.utime(folder)  # pruning goes by last use
