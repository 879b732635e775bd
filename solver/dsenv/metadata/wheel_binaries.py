"""Read from a wheel's libraries which CUDA, C++ ABI and glibc they need. Only a few megabytes are fetched."""

from __future__ import annotations

import re
from zipfile import ZipFile, ZipInfo

from packaging.version import Version

from dsenv.metadata.elf import dynamic_strings
from dsenv.metadata.wheel import is_library
from dsenv.model.binary import Abi, BinaryNeeds

_MOST_LIBRARIES = 6
_MOST_BYTES = 3 << 20  # of one library, as they are in the wheel

_CUDA_IN_PATH = re.compile(r"(?:^|[/_])cu(?:da)?_?(1\d)\d?(?=[/_.]|$)")  # libbitsandbytes_cuda128.so, nvidia/cu13/
_CUDA_LIBRARY = re.compile(rb"\0lib(?:cudart|nvrtc|cublas(?:Lt)?)([.-][0-9a-f]{8})?\.so\.(1\d)")
_TORCH_LIBRARY = re.compile(rb"\0lib(?:torch|c10)\w*\.so\0")
_TORCH_SYMBOL = re.compile(rb"\0_ZNK?(?:2at|3c10|5torch)\w+")
_TELLING = re.compile(rb"\0((?:lib|GLIBC_|_ZNK?(?:2at|3c10|5torch))[\w.-]+)")
_GLIBC = re.compile(rb"\0GLIBC_(2\.\d+)")


def read_binary_needs(wheel: ZipFile) -> BinaryNeeds:
    """Read the smallest libraries, until one names a CUDA. Where the paths name theirs, no library is read."""
    libraries = [member for member in wheel.infolist() if is_library(member.filename)]
    in_paths = {int(found[1]) for member in libraries if (found := _CUDA_IN_PATH.search(member.filename))}
    if in_paths:
        return BinaryNeeds(cuda=tuple(sorted(in_paths)))
    strings = b""
    for member in _worth_reading(libraries):
        strings += _strings_of(wheel, member)
        if _CUDA_LIBRARY.search(strings) and _abi(strings):
            break
    cuda_libraries = _CUDA_LIBRARY.findall(strings)
    return BinaryNeeds(
        cuda=tuple(sorted({int(major) for _, major in cuda_libraries})),
        brings_runtime=bool(cuda_libraries) and all(renamed for renamed, _ in cuda_libraries),
        links_torch=bool(_TORCH_LIBRARY.search(strings)),
        abi=_abi(strings),
        glibc=str(max((Version(found.decode()) for found in _GLIBC.findall(strings)), default="")),
    )


def _worth_reading(libraries: list[ZipInfo]) -> list[ZipInfo]:
    """Return the package's own libraries, and one of those whose paths differ only in a number."""
    own = [member for member in libraries if not re.search(r"\.libs/", member.filename)]
    distinct = {re.sub(r"\d+", "", member.filename): member for member in own}
    by_size = sorted(distinct.values(), key=lambda member: (member.compress_size, member.filename))
    largest = by_size[-1:]  # that is where the kernels are
    return list(dict.fromkeys([*by_size[: _MOST_LIBRARIES - 1], *largest]))


def _strings_of(wheel: ZipFile, member: ZipInfo) -> bytes:
    """Return the library's names of other libraries, of torch's symbols and of glibc's versions."""
    is_whole = member.compress_size <= _MOST_BYTES
    size = member.file_size if is_whole else member.file_size * _MOST_BYTES // member.compress_size
    with wheel.open(member) as stream:
        strings = dynamic_strings(stream.read(size), is_whole=is_whole)
    return b"\0".join((b"", *_TELLING.findall(strings), b""))


def _abi(strings: bytes) -> Abi:
    """The two ABIs spell std::string differently, and the library takes functions from torch that have one."""
    symbols = b"".join(_TORCH_SYMBOL.findall(strings))
    if b"__cxx11" in symbols:
        return "new"
    return "old" if re.search(rb"(RK|E)Ss", symbols) else ""
