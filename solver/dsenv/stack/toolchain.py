"""The conda packages that a stack asks for. All others are the user's, or are needed by one of these."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from packaging.version import Version

from dsenv.model.machine import Target
from dsenv.stack.model import Stack
from dsenv.table.model import Table
from dsenv.table.rows import Op

# Labels differ in how they split and name their packages, so each of these is taken where the label has it.
LABEL_TOOLKIT = ("cuda-cudart", "cuda-cudart-dev", "cuda-cccl", "cuda-thrust")
# Where a label has the newer package, the older one is only a wrapper, or no longer holds the header.
SUCCESSORS = {"cuda-nvcc": "cuda-nvcc-impl", "cuda-nvprof": "cuda-profiler-api"}
_OTHER_NAMES = {"cuda-nvcc": "cuda-nvcc-impl", "cuda-cccl": "cuda-thrust", "cuda-profiler-api": "cuda-nvprof"}


def python_spec(python: Version) -> str:
    """Return the spec for ordinary CPython: not PyPy, and not the free-threaded build."""
    return f"python {python}.* *_{python_build(python)}"


def python_build(python: Version) -> str:
    return "cpython" if python < Version("3.13") else f"cp{python.major}{python.minor}"


def sysroot_for(target: Target) -> Version:
    """Ops are linked against the sysroot's glibc, which also hides the host's headers from nvcc."""
    return Version("2.28" if target.glibc >= Version("2.28") else "2.17")


def base_specs(target: Target, stack: Stack) -> list[str]:
    """Return the specs for Python and g++."""
    return [python_spec(Version(stack.python)), *compiler_specs(target, stack)]


def compiler_specs(target: Target, stack: Stack) -> list[str]:
    specs = [f"gxx {stack.gxx}.*", f"sysroot_{target.platform} {sysroot_for(target)}.*"]
    if Version(stack.python) < Version("3.9"):
        specs.insert(0, "libxcrypt")  # Python.h includes crypt.h, which the sysroot lacks
    return specs


def libraries_beyond(table: Table, pypi_names: Collection[str]) -> list[str]:
    """Return conda's names for the CUDA libraries that none of these wheels brings."""
    in_wheels = {re.sub(r"-cu\d+$", "", name) for name in pypi_names}
    return [library.conda for library in table.libraries if library.wheel not in in_wheels]


def conda_forge_toolkit(stack: Stack, ops: Sequence[Op], libraries: Sequence[str]) -> list[str]:
    # Not `cuda-nvcc`: its activation scripts export an arch list that torch rejects.
    compiler = [f"cuda-version {stack.cuda}.*", f"cuda-nvcc-impl {stack.cuda}.*", "cuda-cudart-dev"]
    return [*compiler, *(f"{library}-dev" for library in libraries), *(name for op in ops for name in op.toolkit)]


def label_candidates(ops: Sequence[Op], libraries: Sequence[str]) -> list[str]:
    """Return every name under which one of nvidia's labels may have a part of the toolkit."""
    names = [*LABEL_TOOLKIT, *SUCCESSORS, *SUCCESSORS.values()]
    names += [name for library in libraries for name in (library, f"{library}-dev")]
    return list(dict.fromkeys([*names, *(name for op in ops for name in op.toolkit)]))


def missing_in_label(present: Collection[str], ops: Sequence[Op], libraries: Sequence[str]) -> list[str]:
    """Return the parts of the toolkit that a label with these packages lacks.

    The oldest labels have each library whole. In the others, its headers are in a -dev package.
    """
    is_split = any(name.endswith("-dev") and name != "cuda-driver-dev" for name in present)
    suffix = "-dev" if is_split else ""
    needed = ["cuda-nvcc", "cuda-cccl", *(name + suffix for name in ("cuda-cudart", *libraries))]
    if is_split:
        needed += [name for op in ops for name in op.toolkit]
    return [name for name in dict.fromkeys(needed) if name not in present and _OTHER_NAMES.get(name) not in present]
