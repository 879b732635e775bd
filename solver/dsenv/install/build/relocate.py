"""Free a wheel that was built here from the path of the environment that it was built in.

conda's compiler writes that path into each library, which would then load its neighbours from there, wherever it is.
"""

from __future__ import annotations

import os
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from dsenv.metadata.elf import dynamic_segment, strings_offset
from dsenv.metadata.record import as_in_record, read_record
from dsenv.metadata.wheel import is_library
from dsenv.util.files import file_digest

_DT_RPATH = 15


def relocate(wheel: Path, prefixes: Sequence[Path], python: str) -> None:
    """Rewrite the wheel so that its libraries' search paths start at themselves, and not at one of `prefixes`."""
    with tempfile.TemporaryDirectory(dir=wheel.parent) as name, ZipFile(wheel) as archive:
        folder = Path(name)
        changed = {}
        for member in filter(is_library, archive.namelist()):
            library = Path(archive.extract(member, folder / "files"))
            place = os.path.dirname(f"lib/python{python}/site-packages/{member}")
            if _rewrite_search_path(library, prefixes, place):
                changed[member] = library
        if changed:
            _write_with(archive, changed, folder / wheel.name)
            (folder / wheel.name).replace(wheel)


def _rewrite_search_path(library: Path, prefixes: Sequence[Path], place: str) -> bool:
    """Return whether the library named a prefix. `place` is its folder, from the top of an environment."""
    with library.open("r+b") as stream:
        segment = dynamic_segment(stream)
        if segment is None:
            return False
        edits = []
        for number, tag in enumerate(segment.iter_tags()):
            old = getattr(tag, "rpath", "") or getattr(tag, "runpath", "")
            if (new := _relative(old, prefixes, place)) != old:
                edits.append((strings_offset(segment) + tag["d_val"], os.fsencode(new) + b"\0"))
                # Unlike a RUNPATH, this falls back on the search path of Python itself, which has lib/.
                edits.append((segment["p_offset"] + 16 * number, struct.pack("<q", _DT_RPATH)))
        for offset, content in edits:
            stream.seek(offset)
            stream.write(content)
        return bool(edits)


def _relative(search_path: str, prefixes: Sequence[Path], place: str) -> str:
    """The new text must fit where the old one is. If it does not, the folders that Python has anyway are left out."""
    entries = {}
    for entry in search_path.split(":"):
        prefix = next((prefix for prefix in prefixes if Path(entry).is_relative_to(prefix)), None)
        new = f"$ORIGIN/{os.path.relpath(entry, prefix / place)}" if prefix else entry
        entries[new] = prefix is not None and "site-packages" not in entry
    if list(entries) == list(dict.fromkeys(search_path.split(":"))):
        return search_path
    whole = ":".join(entries)
    if len(os.fsencode(whole)) <= len(os.fsencode(search_path)):
        return whole
    return ":".join(entry for entry, python_has_it in entries.items() if not python_has_it) or "$ORIGIN"


def _write_with(archive: ZipFile, changed: dict[str, Path], output: Path) -> None:
    with ZipFile(output, "w", ZIP_DEFLATED, compresslevel=1) as new:
        for member in archive.infolist():
            if member.filename in changed:
                content = changed[member.filename].read_bytes()
            elif member.filename.endswith(".dist-info/RECORD"):
                content = _record_with(archive.read(member).decode(), changed).encode()
            else:
                content = archive.read(member)
            new.writestr(member, content, compresslevel=1)


def _record_with(record: str, changed: dict[str, Path]) -> str:
    for path, sha256 in read_record(record).items():
        if sha256 and path in changed:
            record = record.replace(
                f"{path},sha256={sha256}", f"{path},sha256={as_in_record(file_digest(changed[path]))}"
            )
    return record
