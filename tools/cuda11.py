"""A real CUDA 11.8, from Debian's non-free component: as a site would have it, and repacked as nvidia's label.

conda-forge and PyPI have no nvcc 11. Nothing of the toolkit is committed: it is fetched when it is needed.
"""

from __future__ import annotations

import fnmatch
import hashlib
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

from tools import debian

ORIGIN = "Debian's nvidia-cuda-toolkit 11.8"
VERSION = "11.8"
FOLDER = "cuda-11.8"
LABEL = "nvidia/label/cuda-11.8.0"
_PACKAGES = ("nvidia-cuda-toolkit", "nvidia-cuda-dev", "libcudart11.0", "libnvvm4", "libcurand10")
_HEADER_PACKAGES = ("libthrust-dev", "libcub-dev", "libcu++-dev")
_PROGRAMS = ("ptxas", "fatbinary", "cudafe++", "nvlink", "cuobjdump", "bin2c")
_PROFILE = """\
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(TOP)/nvvm/bin:$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64"
"""
# The label's packages: each one's version, what it needs, and its files. A file goes to the first that matches it.
# No op loads cuBLAS, cuSOLVER or cuSPARSE from the toolkit, so their gigabyte of libraries is left out.
_SPLIT: dict[str, tuple[str, tuple[str, ...], tuple[str, ...]]] = {
    "cuda-nvcc": ("11.8.89", (), ("bin/*", "nvvm/*", "include/crt/*", "include/fatbinary_section.h")),
    "cuda-cccl": ("11.8.89", (), ("include/thrust/*", "include/cub/*", "include/cuda/*", "include/nv/*")),
    "cuda-profiler-api": ("11.8.86", (), ("include/cuda_profiler_api.h", "include/cudaProfiler.h")),
    "cuda-cudart": ("11.8.89", (), ("lib/libcudart.so.*",)),
    "libcurand": ("10.3.0.86", (), ("lib/libcurand.so.*",)),
    "libcurand-dev": ("10.3.0.86", ("libcurand",), ("include/curand*", "lib/libcurand.so")),
    "libcublas": ("11.11.3.6", (), ()),
    "libcublas-dev": ("11.11.3.6", ("libcublas",), ("include/cublas*",)),
    "libcusolver": ("11.4.1.48", (), ()),
    "libcusolver-dev": ("11.4.1.48", ("libcusolver",), ("include/cusolver*",)),
    "libcusparse": ("11.7.5.86", (), ()),
    "libcusparse-dev": ("11.7.5.86", ("libcusparse",), ("include/cusparse*",)),
    "left out": ("", (), ("include/cufft*", "include/cufile*", "include/npp*", "include/nv*", "include/cupti*")),
    "cuda-cudart-dev": ("11.8.89", ("cuda-cccl", "cuda-cudart"), ("include/*", "lib/libcudart.so")),
}


def debian_root(work: Path) -> Path:
    """Return a folder that has Debian's files as they would lie under /, without the static libraries."""
    root = work / "debian"
    if not root.exists():
        draft = work / "debian-draft"
        shutil.rmtree(draft, ignore_errors=True)
        for package in debian.download((*_PACKAGES, *_HEADER_PACKAGES), draft / "downloads"):
            is_dev = package.name.startswith("nvidia-cuda-dev")  # its headers come before 3 GB of libraries
            debian.unpack(package, draft, _is_static_library if is_dev else lambda name: False)
        shutil.rmtree(draft / "downloads")
        libraries = draft / "usr/lib/x86_64-linux-gnu"
        for name, real in (("libcudart.so", "libcudart.so.11.0"), ("libcurand.so", "libcurand.so.10")):
            (libraries / name).symlink_to(real)  # nvidia-cuda-dev has these further on
        draft.rename(root)
    return root


def _is_static_library(name: str) -> bool:
    return name.endswith(".a")


def toolkit(work: Path) -> Path:
    """Return the toolkit in NVIDIA's own layout, for --cuda-home."""
    home = work / FOLDER
    if not home.exists():
        usr, draft = debian_root(work) / "usr", work / "cuda-draft"
        own = usr / "lib/nvidia-cuda-toolkit"
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(usr / "include", draft / "include", symlinks=True, copy_function=os.link)
        for source, target in ((own / "bin/crt", "bin/crt"), (own / "libdevice", "nvvm/libdevice")):
            shutil.copytree(source, draft / target, copy_function=os.link)
        files = {f"bin/{name}": usr / "bin" / name for name in _PROGRAMS}
        files |= {"bin/nvcc": own / "bin/nvcc", "nvvm/bin/cicc": own / "bin/cicc"}
        files |= {f"lib64/{path.name}": path for path in usr.glob("lib/x86_64-linux-gnu/libcu[dr]*.so*")}
        for name, path in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            os.link(path, draft / name, follow_symlinks=False)
        (draft / "bin/nvcc.profile").write_text(_PROFILE)
        draft.rename(home)
    return home


def write_label(home: Path, channel: Path) -> None:
    """Repack the toolkit at `home` as a conda channel, with the label's package names and its flat layout."""
    files = {
        str(path.relative_to(home)).replace("lib64/", "lib/"): path
        for path in sorted(home.rglob("*"))
        if path.is_symlink() or path.is_file()
    }
    records = {}
    for name, (version, needs, patterns) in _SPLIT.items():
        own = {path: files.pop(path) for path in list(files) if any(fnmatch.fnmatch(path, one) for one in patterns)}
        if version:
            index = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": list(needs)}
            archive = channel / f"linux-64/{name}-{version}-0.tar.bz2"
            _write_package(archive, index | {"subdir": "linux-64"}, own)
            records[archive.name] = index | {"subdir": "linux-64"} | _hash_and_size(archive, "size")
    for subdir, packages in (("linux-64", records), ("noarch", {})):
        (channel / subdir).mkdir(exist_ok=True)
        (channel / subdir / "repodata.json").write_text(json.dumps({"info": {"subdir": subdir}, "packages": packages}))


def _write_package(path: Path, index: dict[str, object], files: dict[str, Path]) -> None:
    entries = [
        {"_path": name, "path_type": "softlink" if file.is_symlink() else "hardlink"}
        | _hash_and_size(file, "size_in_bytes")
        for name, file in files.items()
    ]
    info = {"info/index.json": index, "info/paths.json": {"paths": entries, "paths_version": 1}}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:bz2", compresslevel=1) as archive:
        for name, data in info.items():
            member = tarfile.TarInfo(name)
            content = json.dumps(data).encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name, file in files.items():
            archive.add(file, name)


def _hash_and_size(path: Path, size_key: str) -> dict[str, object]:
    return {"sha256": hashlib.sha256(path.read_bytes()).hexdigest(), size_key: path.stat().st_size}
