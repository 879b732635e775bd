"""What a wheel's compiled code is tied to, and how much of that its file name tells."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from packaging.utils import canonicalize_name

Abi = Literal["new", "old", ""]
_CUDA_IN_NAME = re.compile(r"-cu(?:da)?(1\d)[\dx]?(?=-|$)")  # nvidia-nccl-cu12, cupy-cuda12x
_CUDA_IN_VERSION = re.compile(r"cu(?:da)?[._]?(1\d)")  # cu12, cu128, cu.12.8
_TORCH_IN_VERSION = re.compile(r"(?:torch|pt)[._]?(?:([12])[._](\d+)|([12])(\d{1,3})(?![\d.]\d))")  # torch2.8, pt21


@dataclass(frozen=True)
class BinaryNeeds:
    """What is left empty is not known, or does not matter."""

    cuda: tuple[int, ...] = ()  # it works with any of these major versions
    brings_runtime: bool = False  # it has its own copy of CUDA's runtime library
    links_torch: bool = False
    torch: str = ""  # a range of torch's releases
    abi: Abi = ""  # "new" is C++11's
    glibc: str = ""


def needs_in_name(file_name: str) -> BinaryNeeds:
    """Return what a wheel's package name and local version say."""
    name, version = file_name.lower().split("-")[:2]
    local = version.partition("+")[2]
    cuda = _CUDA_IN_VERSION.search(local) or _CUDA_IN_NAME.search(canonicalize_name(name))
    abi = re.search(r"cxx11[._]?abi[._]?(true|false)", local)
    abis: dict[str, Abi] = {"true": "new", "false": "old"}
    torch = _torch_in(local)
    return BinaryNeeds(
        cuda=(int(cuda[1]),) if cuda else (),
        links_torch=bool(torch),
        torch=torch,
        abi=abis[abi[1]] if abi else "",
    )


def _torch_in(local: str) -> str:
    found = _TORCH_IN_VERSION.search(local)
    if not found:
        return ""
    if found[1]:
        return f"=={found[1]}.{found[2]}.*"
    major, digits = found[3], found[4]
    # Without dots, 113 is 1.13 and 210 is 2.10, but 270 is 2.7.0.
    return f"=={major}.{digits[:2] if digits.startswith('1') else digits[0]}.*"


def without_cuda_suffix(package: str) -> str:
    """Return `nvidia-nccl` for `nvidia-nccl-cu12`. A name that has no such suffix stays as it is."""
    return _CUDA_IN_NAME.sub("", package)
