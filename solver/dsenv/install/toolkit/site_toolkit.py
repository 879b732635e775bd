"""Find the parts of a site's own CUDA toolkit: in NVIDIA's layout, conda's, Debian's, or that of PyPI's wheels."""

from __future__ import annotations

import re
from pathlib import Path

# Debian's and conda's toolkits share their folders with other software, so CUDA's files are known by their names.
_HEADERS = re.compile(
    r"(cu(da|blas|Complex|dnn|fft|file|pti|rand|solver|sparse)|cooperative_groups|npp|nv(Tools|blas|functional|jpeg|ml"
    r"|rtc|tx3|vm|JitLink|PTX)|sm_\d+_|(device|driver|surface|texture|vector)_\w*(functions|types|parameters)).*"
    r"|cccl|crt|cub|nv|thrust"
    r"|(builtin_types|channel_descriptor|common_functions|fatbinary_section|host_config|host_defines|library_types"
    r"|math_constants|math_functions|mma)\.h"
)
# Not libcuda: that is the driver's, and belongs to the node.
_LIBRARIES = re.compile(r"lib(cu(dart|blas|dnn|fft|file|pti|rand|solver|sparse)|nv(rtc|JitLink|ToolsExt))[\w-]*\.so.*")
_PROGRAMS = ("cuobjdump", "fatbinary", "nvdisasm", "nvlink", "ptxas")


class SiteToolkit:
    def __init__(self, home: Path) -> None:
        self.home = home
        # Debian keeps the compiler in a folder of its own, and all else in /usr.
        self._top = home.parents[1] if home.match("lib/nvidia-cuda-toolkit") else home
        self._roots = [*sorted(self._top.glob("targets/*")), self._top]

    @property
    def is_shared(self) -> bool:
        """Whether its folders also hold another C library or C++ runtime, which a compiler must not be shown."""
        return (self._top / "include/stdio.h").exists() or (self._top / "conda-meta").exists()

    def headers(self) -> list[Path]:
        for root in self._roots:
            if (root / "include/cuda_runtime.h").exists():
                found = sorted(root.glob("include/*"))
                is_mixed = self.is_shared and root == self._top
                return [path for path in found if not is_mixed or _HEADERS.fullmatch(path.name)]
        return []

    def libraries(self) -> list[Path]:
        return [path for path in self._in_library_folders("lib*.so*") if _LIBRARIES.fullmatch(path.name)]

    def static_libraries(self) -> list[Path]:
        return self._in_library_folders("libcu[dl]*.a")

    def driver_stubs(self) -> list[Path]:
        return self._in_library_folders("stubs/libcuda.so")

    def programs(self) -> list[Path]:
        """Return the programs that builds call beside nvcc."""
        return [path for name in _PROGRAMS if (path := self._top / "bin" / name).exists()]

    def _in_library_folders(self, pattern: str) -> list[Path]:
        patterns = [f"{folder}/{pattern}" for folder in ("lib64", "lib", "lib/*-linux-gnu")]
        return [path for root in self._roots for glob in patterns for path in sorted(root.glob(glob)) if path.exists()]
