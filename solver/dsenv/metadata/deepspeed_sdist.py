"""Read a DeepSpeed row from its sources. They are parsed, never executed."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from pathlib import Path

from packaging.requirements import Requirement

from dsenv.errors import SurroundingsError
from dsenv.metadata.source_files import read_files

# The files that matter, by their path in the source tree.
Sources = Mapping[str, str]
_WANTED = re.compile(r"setup\.py|version\.txt|op_builder/builder\.py|requirements/[^/]+\.txt")


def read_sources(path: Path, subdirectory: str = "") -> Sources:
    """Return the files that matter, from an sdist or from a fork's source tree."""
    return read_files(path, _WANTED, subdirectory)


def read_row(sources: Sources) -> dict[str, object]:
    """Return the columns of the release's row in the table."""
    try:
        builder = ast.parse(sources["op_builder/builder.py"])
        requires = _requirements(sources["requirements/requirements.txt"])
        # setup.py adds this only where it finds torch and a GPU. The lock must not depend on that.
        requires += re.findall(r"install_requires\.append\(['\"]([\w.-]+)['\"]\)", sources["setup.py"])
        row: dict[str, object] = {"requires": " ".join(sorted(set(requires)))}
        if (mixes := _mixes(builder)) is not None:
            row["mixes"] = mixes
    except (KeyError, ValueError, SyntaxError) as error:
        raise SurroundingsError(
            "unreadable-artifact", f"This DeepSpeed is not laid out as expected: {error}."
        ) from error
    if standards := _host_standards(builder):
        row["std"] = str(max(standards))
    return row


def read_extras(sources: Sources) -> dict[str, list[str]]:
    """Return the requirements of each extra that setup.py reads from a file, and of the extra `all`."""
    files = re.findall(r"['\"](\w+)['\"]: *fetch_requirements\(['\"]([^'\"]+)['\"]\)", sources["setup.py"])
    extras = {name: _requirements(sources.get(path, "")) for name, path in files}
    return extras | {"all": sorted({requirement for extra in extras.values() for requirement in extra})}


def _requirements(text: str) -> list[str]:
    lines = (line.partition(" #")[0].strip() for line in text.splitlines())
    return [str(Requirement(line)) for line in lines if line and not line.startswith(("#", "git+"))]


def _mixes(builder: ast.Module) -> list[str] | None:
    """Return the groups of CUDA versions that may be mixed, or None if any two of one major version may."""
    for node in builder.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "cuda_minor_mismatch_ok":
            return [" ".join(group) for major, group in ast.literal_eval(node.value).items() if major >= 11]
    compared = (ast.unparse(node) for node in ast.walk(builder) if isinstance(node, ast.Compare))
    if "cuda_major == torch_cuda_major" in compared:
        return None
    raise ValueError("its check of nvcc against torch is of a new kind")


def _host_standards(builder: ast.Module) -> list[int]:
    """Return the C++ standards that the builders force on g++."""
    standards: list[int] = []
    for node in ast.walk(builder):
        if isinstance(node, ast.FunctionDef) and node.name == "cxx_args":
            standards += map(int, re.findall(r"-std=c\+\+(\d+)", ast.unparse(node)))
    return standards
