"""List a project's own files."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath

from dsenv.errors import InputError

MOST_PYTHON_FILES = 25_000
_MOST_IN_A_FOLDER = 2_000  # a larger one without code holds data
_MOST_BYTES = 1 << 20
_NOT_OWN = ("__pycache__", "node_modules", "site-packages", "build", "dist")
_MARKS_OF_OTHERS = (".git", "pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Tree:
    root: Path
    files: tuple[str, ...]  # from the root, the shallowest first

    @classmethod
    def of(cls, root: Path, *, may_be_large: bool = False, most_entries: int = 100_000) -> Tree:
        """Hidden folders, links to folders, environments and other repositories are not entered."""
        files: list[str] = []
        folders, python_files = [""], 0
        for folder in folders:  # it grows
            _, subfolders, names = next(os.walk(root / folder), ("", [], []))
            count = sum(name.endswith(".py") for name in names)
            is_data = len(names) + len(subfolders) > _MOST_IN_A_FOLDER and not count
            if folder and (is_data or any(mark in subfolders or mark in names for mark in _MARKS_OF_OTHERS)):
                continue
            files += [folder + name for name in sorted(names) if not _leads_astray(root, folder + name)]
            python_files += count
            if python_files > MOST_PYTHON_FILES and not may_be_large:
                message = f"{root} has over {MOST_PYTHON_FILES:,} Python files, which is more than dsenv reads."
                hint = "Name the script with --entry FILE, or the requirements with -r FILE, or pass --no-project."
                raise InputError("project-too-large", message, hint)
            if len(files) + len(folders) > most_entries:  # the rest lies deep, among data
                break
            own = [name for name in sorted(subfolders) if not name.startswith(".") and name not in _NOT_OWN]
            folders += [f"{folder}{name}/" for name in own if not (root / folder / name).is_symlink()]
        return cls(root, tuple(files))

    def text(self, file: str) -> str:
        """Return the start of a file, to search in. One that cannot be read has no text."""
        try:
            with (self.root / file).open("rb") as stream:
                return stream.read(_MOST_BYTES).decode(errors="replace")
        except OSError:
            return ""

    def find(self, written: str, beside: str) -> str | None:
        """Return the file that a command in the file `beside` means, from whatever folder that is run."""
        parts = [part for part in PurePosixPath(written).parts if part not in ("/", "..")]
        namesakes = self._by_name.get(parts[-1], []) if parts else []

        def closeness(file: str) -> tuple[int, int]:
            own = file.split("/")
            return _shared_start(own[::-1], parts[::-1]), _shared_start(own[:-1], beside.split("/")[:-1])

        best = max(namesakes, key=closeness, default=None)
        return best if best and closeness(best)[0] >= min(2, len(parts), best.count("/") + 1) else None

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for file in self.files:
            by_name[file.rpartition("/")[2]].append(file)
        return by_name


def _leads_astray(root: Path, file: str) -> bool:
    """Return whether it is a link to nothing, or out of the project."""
    if not os.path.islink(os.path.join(root, file)):
        return False
    target = Path(os.path.realpath(root / file))
    return not (target.is_file() and target.is_relative_to(root))


def _shared_start(one: list[str], other: list[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))
