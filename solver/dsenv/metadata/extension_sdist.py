"""Read an extension's row from its sources. They are searched, never executed."""

from __future__ import annotations

import re
from pathlib import Path

from dsenv.metadata.build_facts import without_comments
from dsenv.metadata.source_files import list_files, read_files
from dsenv.metadata.source_package import read_source_package
from dsenv.model.machine import Capability
from dsenv.table.extensions import CUDA_MAJOR

_WANTED = re.compile(r"setup\.py|build_tools/pytorch\.py")
_FOR_AMD = re.compile(r"(?s)if HIP_BUILD:\s+extra_compile_args.*?\n    else:|\nelif [\w ]*IS_ROCM:.*?\ndef ")


def read_row(path: Path, subdirectory: str = "") -> dict[str, object]:
    """Return the columns of the release's row in the table. One that does not apply is left out."""
    whole = without_comments("\n".join(read_files(path, _WANTED, subdirectory).values()))
    setup = _FOR_AMD.sub("", whole)
    package = read_source_package(path, subdirectory)
    archs = sorted({Capability.parse(code) for code in re.findall(r"code=sm_(\d+)", setup)})
    if "code=sm_{" in setup:  # it takes any
        archs = []
    requires = [need.replace(" ", "") for need in package.requires or ()]
    if re.search(r"_cu\{\w+\}==", setup):  # the sdist records the CUDA of the machine that made it
        requires = [re.sub(r"(?<=[-_]cu)\d+(?===)", CUDA_MAJOR, need) for need in requires]
    columns = {
        "archs": " ".join(map(str, archs)),
        "nvcc": _oldest_nvcc(setup),
        "std": min(re.findall(r"-std=c\+\+(\d+)", setup), default=""),
        "cuda-field": _cuda_field(whole),
        "requires": " ".join(need.replace('"', "'") for need in requires),
        "python": package.requires_python,
    }
    files = _count_files(setup, list_files(path, subdirectory))
    return {"files": files} | {key: value for key, value in columns.items() if value}


def _count_files(setup: str, names: list[str]) -> int:
    """Count the files in setup.py's first list of sources, or else all in csrc/. If one is missing, return 0."""
    listed = re.search(r"(?s)sources=\[(.*?)\]", setup)
    wanted = re.findall(r"[\w/.]+\.(?:cu|cpp)\b", listed[1]) if listed else []
    if wanted:
        return len(wanted) if set(wanted) <= set(names) else 0
    return sum(name.startswith("csrc/") and name.endswith((".cu", ".cpp")) for name in names)


def _oldest_nvcc(setup: str) -> str:
    found = re.search(r"""version < (?:Version\(["'](1\d)\.(\d)["']\)|\((1\d), (\d)\)):\s+raise""", setup)
    return ".".join(filter(None, found.groups())) if found else ""


def _cuda_field(setup: str) -> str:
    found = re.search(r'cuda_version = f"\{torch_cuda_version\.major\}(\{)?', setup)
    if not found:
        return ""
    return "minor" if found[1] else "major"
