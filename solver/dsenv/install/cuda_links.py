"""Gather CUDA's headers in one folder, and its link libraries in another.

g++ does not look in conda's targets/ folder, and torch's nvidia-* wheels have no unversioned library for the linker.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from dsenv.install.environment import Environment
from dsenv.lock.model import Lock


def link_cuda(environment: Environment, lock: Lock, cuda_home: str) -> None:
    """Fill `dsenv/include` and `dsenv/lib`. `cuda_home` names a site's own toolkit, if there is one."""
    toolkit = Path(cuda_home) if cuda_home else environment.prefix
    # In the flat layout of nvidia's CUDA 11 labels, the headers lie in the top include folder.
    toolkit_roots = [*sorted(toolkit.glob("targets/*")), toolkit]
    with_headers = [root for root in toolkit_roots if (root / "include/cuda_runtime.h").exists()][:1]
    wheels = sorted(environment.site_packages(lock.stack.python).glob("nvidia/*"))

    # The toolkit's headers come first, as they must match nvcc.
    headers = _find([*with_headers, *wheels], "include/*")
    link_all(environment, "include", [(path.name, path) for path in headers if not path.name.startswith("__")])

    # The wheels' libraries come first, as they are the ones that torch loads.
    libraries = _find(wheels, "lib/lib*.so*")
    libraries += _find(with_headers, "lib/libcu*.so") + _find(with_headers, "lib64/libcu*.so")
    libraries += _find(toolkit_roots, "lib*/stubs/libcuda.so")
    link_all(environment, "lib", [(re.sub(r"\.so(\.\d+)*$", ".so", path.name), path) for path in libraries])


def _find(roots: Iterable[Path], pattern: str) -> list[Path]:
    return [path for root in roots for path in sorted(root.glob(pattern))]


def link_all(environment: Environment, folder_name: str, links: Iterable[tuple[str, Path]]) -> None:
    """Make symbolic links in one of dsenv's own folders. The first of each name wins.

    A link that stays inside the environment is relative, so that the environment can be renamed.
    """
    folder = environment.own / folder_name
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in links:
        if not (folder / name).is_symlink():
            is_inside = target.is_relative_to(environment.prefix)
            (folder / name).symlink_to(os.path.relpath(target, folder) if is_inside else target)
