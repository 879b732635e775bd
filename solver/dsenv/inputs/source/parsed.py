"""Parse each of a project's files once. The results are kept by content, so only a changed file costs time."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from dsenv.fetch import query_cache
from dsenv.inputs.source.module import Import, Mention, Module, read_module
from dsenv.util.files import text_digest


class Parsed:
    def __init__(self, root: Path) -> None:
        self._key = ("the project's code", str(root))
        self._kept: dict[str, Any] = query_cache.load(self._key, query_cache.FOREVER) or {}
        self._read: dict[str, Any] = {}  # by hash: a Module, or why there is none
        self._by_path: dict[Path, Module] = {}
        self.unreadable: dict[Path, str] = {}  # with the reason

    def module(self, path: Path) -> Module:
        """A file that cannot be read counts as empty."""
        if path not in self._by_path:
            found = self._find(path)
            if isinstance(found, str):
                self.unreadable[path] = found
                found = [], [], []
            imports, mentions, path_words = found
            self._by_path[path] = Module(
                [Import(*row) for row in imports], [Mention(*row) for row in mentions], path_words
            )
        return self._by_path[path]

    def _find(self, path: Path) -> Any:
        try:
            source = path.read_bytes()
        except OSError as error:
            return error.strerror or "it cannot be read"
        digest = hashlib.sha256(source).hexdigest()
        try:
            self._read[digest] = self._kept.get(digest) or read_module(source)
        except SyntaxError as error:
            self._read[digest] = f"line {error.lineno or 1} is not valid Python"
        except (ValueError, RecursionError, MemoryError):
            self._read[digest] = "it is not valid Python"
        return self._read[digest]

    def digest(self) -> str:
        """Return a hash of all the files that were read."""
        return text_digest("".join(sorted(self._read)))

    def keep(self) -> None:
        if not self._read.keys() <= self._kept.keys():
            is_swollen = len(self._kept) > 4 * len(self._read)
            query_cache.save(self._key, self._read if is_swollen else self._kept | self._read)
