"""Read what a shared library needs, and which GPUs it has code for."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from typing import BinaryIO

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from dsenv.model.machine import Capability

_FATBIN_MAGIC = 0xBA55ED50
_FATBIN_HEADER = struct.Struct("<IHHQ")  # the magic, a version, its own size, and that of its entries
_FATBIN_ENTRY = struct.Struct("<HHIQ12xI")  # the kind, a version, its own size, that of its code, and the sm_ number
# pyelftools takes the offsets in a damaged file as they are.
_DAMAGE = (ELFError, ValueError, OverflowError, AssertionError)
_PTX, _MACHINE_CODE = 1, 2


@dataclass(frozen=True)
class GpuCode:
    machine_code: frozenset[Capability] = frozenset()
    ptx: frozenset[Capability] = frozenset()  # a driver that is new enough compiles this for any later GPU


def dynamic_segment(stream: BinaryIO) -> DynamicSegment | None:
    """Return what a library tells the loader, or None for a file that is no library."""
    try:
        return next(
            (segment for segment in ELFFile(stream).iter_segments() if isinstance(segment, DynamicSegment)), None
        )
    except _DAMAGE:
        return None


def needed_libraries(stream: BinaryIO) -> list[str]:
    """Return the names of the libraries that the loader must find."""
    segment = dynamic_segment(stream)
    try:
        return [vars(tag)["needed"] for tag in segment.iter_tags("DT_NEEDED")] if segment else []
    except _DAMAGE:
        return []


def strings_offset(segment: DynamicSegment) -> int:
    return segment.get_table_offset("DT_STRTAB")[1] or 0


def dynamic_strings(start: bytes, *, is_whole: bool) -> bytes:
    """Return the names that a library shares with the loader: of libraries, symbols and their versions.

    Only its end tells where they are. So of a file's `start` alone, the first segment is returned, which holds them
    unless a tool has moved them.
    """
    try:
        if not is_whole:
            first = next(ELFFile(BytesIO(start)).iter_segments("PT_LOAD"))
            return start[: first["p_offset"] + first["p_filesz"]]
        if segment := dynamic_segment(BytesIO(start)):
            offset = strings_offset(segment)
            return start[offset : offset + next(segment.iter_tags("DT_STRSZ"))["d_val"]]
    except (*_DAMAGE, StopIteration):
        pass
    return b""


def gpu_code(stream: BinaryIO) -> GpuCode:
    """Return the capabilities that nvcc has put code for into the library."""
    try:
        section = ELFFile(stream).get_section_by_name(".nv_fatbin")
    except _DAMAGE:
        section = None
    entries: set[tuple[int, int]] = set()
    if section:
        size = min(section["sh_size"], stream.seek(0, os.SEEK_END) - section["sh_offset"])
        entries = set(_fatbin_entries(stream, section["sh_offset"], size))
    return GpuCode(
        machine_code=frozenset(Capability(*divmod(arch, 10)) for kind, arch in entries if kind == _MACHINE_CODE),
        ptx=frozenset(Capability(*divmod(arch, 10)) for kind, arch in entries if kind == _PTX),
    )


def _fatbin_entries(stream: BinaryIO, start: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield each entry's kind and sm_ number. The section has one container for each source file."""
    position = start
    while position + _FATBIN_HEADER.size <= start + size:
        magic, _, header_size, entries_size = _read_at(stream, position, _FATBIN_HEADER)
        if magic != _FATBIN_MAGIC or not header_size:
            position += 8  # padding
            continue
        position += header_size
        end = min(position + entries_size, start + size)
        while position + _FATBIN_ENTRY.size <= end:
            kind, _, entry_size, code_size, arch = _read_at(stream, position, _FATBIN_ENTRY)
            yield kind, arch
            position += max(entry_size + code_size, _FATBIN_ENTRY.size)
        position = end + -(end - start) % 8


def _read_at(stream: BinaryIO, position: int, layout: struct.Struct) -> tuple[int, ...]:
    stream.seek(position)
    return layout.unpack(stream.read(layout.size).ljust(layout.size, b"\0"))
