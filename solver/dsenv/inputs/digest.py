"""The digest of what the inputs mean, by which `check` tells that a lock is stale.

It is stored in locks. Any change to the text that is hashed here makes every existing lock stale.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from dsenv.fetch.urls import local_path, without_secrets
from dsenv.inputs.declarations import Declarations, Declared
from dsenv.util.files import text_digest


def inputs_digest(declared: Declarations, base: Path, *, of_format_1: bool = False) -> str:
    """Hash the declarations. Comments, order, spelling, credentials and the project's place do not count.

    In lock format 1, the value of a variable at the start of an address counted.
    """

    def portable(entries: list[Declared]) -> list[str]:
        return [
            without_secrets(entry.written) if entry.starts_with and not of_format_1 else _portable(entry, base)
            for entry in entries
        ]

    pinned_indexes = [f"{package}={alias}" for package, alias in declared.pinned_indexes.items()]
    sources = [" ".join(declared.channels), " ".join(declared.indexes), *pinned_indexes, *declared.torch_variants]
    limits = declared.integrity
    sections = [
        ("requirements", portable(declared.requirements)),
        ("constraints", portable(declared.constraints)),
        ("overrides", portable(declared.overrides)),
        ("conda", portable(declared.conda)),
        ("sources", sources),
        ("integrity", [limits.no_index and "no-index", limits.exclude_newer, *limits.exclude_newer_package]),
        *declared.version_ranges.items(),
    ]
    lines = {f"{title}: {entry}" for title, entries in sections for entry in entries if entry}
    return text_digest("\n".join(sorted(lines)))


def _portable(entry: Declared, base: Path) -> str:
    def relative(file_url: re.Match[str]) -> str:
        return os.path.relpath(local_path(file_url[0]) or "", base)

    text = without_secrets(re.sub(r"file://[^\s#]+", relative, entry.text)) + entry.extras + entry.marker
    return f"{text} editable" if entry.editable else text
