"""Gather CUDA's headers in one folder, and its link libraries in another.

g++ does not look in conda's targets/ folder, and torch's nvidia-* wheels have no unversioned library for the linker.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from dsenv.install.environment import Environment
from dsenv.install.toolkit.site_toolkit import SiteToolkit


def link_cuda(environment: Environment, site_packages: Path, cuda_home: str) -> None:
    """Fill `dsenv/include` and `dsenv/lib`, and add to `lib`. `cuda_home` names a site's own toolkit, if any."""
    wheels = sorted(site_packages.glob("nvidia/*"))
    to_load = _find(wheels, "lib/lib*.so.*")
    if cuda_home:
        site = SiteToolkit(Path(cuda_home))
        headers, to_link = site.headers(), site.libraries() + site.driver_stubs()
        to_load += [path for path in site.libraries() if path.suffix != ".so"]
        if site.is_shared:
            _link_cuda_home(environment, site)
    else:
        # In the flat layout of nvidia's CUDA 11 labels, the headers lie in the top include folder.
        roots = [*sorted(environment.prefix.glob("targets/*")), environment.prefix]
        with_headers = [root for root in roots if (root / "include/cuda_runtime.h").exists()][:1]
        headers = _find(with_headers, "include/*")
        to_link = _find(with_headers, "lib*/libcu*.so") + _find(roots, "lib*/stubs/libcuda.so")

    # The toolkit's headers come first, as they must match nvcc.
    headers += _find(wheels, "include/*")
    link_all(
        environment,
        environment.own / "include",
        _named(header for header in headers if not header.name.startswith("__")),
    )

    # The wheels' libraries come first, as they are the ones that torch loads.
    link_all(environment, environment.own / "lib", _unversioned([*_find(wheels, "lib/lib*.so*"), *to_link]))

    # Python has its own `lib` searched for all that it loads, so an op finds these without LD_LIBRARY_PATH.
    link_all(environment, environment.prefix / "lib", _named(to_load))


def _link_cuda_home(environment: Environment, site: SiteToolkit) -> None:
    """Make `dsenv/cuda`, a CUDA_HOME with the toolkit's files alone. torch gives compilers its include and lib64."""
    home = environment.own / "cuda"
    libraries = [*site.libraries(), *site.static_libraries()]
    link_all(environment, home / "include", _named(site.headers()))
    link_all(environment, home / "lib64", [*_named(libraries), *_unversioned(libraries)])
    link_all(environment, home / "lib64/stubs", _named(site.driver_stubs()))
    link_all(environment, home / "bin", _named(site.programs()))
    write_nvcc_script(home / "bin", site.home)


def write_nvcc_script(folder: Path, cuda_home: Path) -> None:
    """Put a script that starts nvcc into `folder`. Started through a link, nvcc would look for its parts there."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nvcc").write_text(f'#!/bin/sh\nexec {shlex.quote(str(cuda_home / "bin/nvcc"))} "$@"\n', encoding="utf-8")
    (folder / "nvcc").chmod(0o755)


def _named(paths: Iterable[Path]) -> list[tuple[str, Path]]:
    return [(path.name, path) for path in paths]


def _unversioned(libraries: Iterable[Path]) -> list[tuple[str, Path]]:
    return [(re.sub(r"\.so(\.\d+)*$", ".so", path.name), path) for path in libraries]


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
