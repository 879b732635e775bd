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
    """Fill `dsenv/include` and `dsenv/lib`, and add to `lib`. `cuda_home` names a site's own toolkit, if any."""
    toolkit = Path(cuda_home) if cuda_home else environment.prefix
    # In the flat layout of nvidia's CUDA 11 labels, the headers lie in the top include folder.
    toolkit_roots = [*sorted(toolkit.glob("targets/*")), toolkit]
    with_headers = [root for root in toolkit_roots if (root / "include/cuda_runtime.h").exists()][:1]
    wheels = sorted(environment.site_packages(lock.stack.python).glob("nvidia/*"))

    # The toolkit's headers come first, as they must match nvcc.
    headers = _find([*with_headers, *wheels], "include/*")
    named = [(path.name, path) for path in headers if not path.name.startswith("__")]
    link_all(environment, environment.own / "include", named)

    # The wheels' libraries come first, as they are the ones that torch loads.
    libraries = _find(wheels, "lib/lib*.so*")
    libraries += _find(with_headers, "lib/libcu*.so") + _find(with_headers, "lib64/libcu*.so")
    libraries += _find(toolkit_roots, "lib*/stubs/libcuda.so")
    unversioned = [(re.sub(r"\.so(\.\d+)*$", ".so", path.name), path) for path in libraries]
    link_all(environment, environment.own / "lib", unversioned)

    # ctypes.util.find_library asks the linker, and returns a bare name. Python must then be able to load that name.
    link_all(environment, environment.prefix / "lib", [(path.name, path) for path in _find(wheels, "lib/lib*.so.*")])


def _find(roots: Iterable[Path], pattern: str) -> list[Path]:
    return [path for root in roots for path in sorted(root.glob(pattern))]


def link_all(environment: Environment, folder: Path, links: Iterable[tuple[str, Path]]) -> None:
    """Make symbolic links in a folder of the environment. What is there stays, so the first of each name wins.

    A link that stays inside the environment is relative, so that the environment can be renamed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in links:
        if not os.path.lexists(folder / name):
            is_inside = target.is_relative_to(environment.prefix)
            (folder / name).symlink_to(os.path.relpath(target, folder) if is_inside else target)
