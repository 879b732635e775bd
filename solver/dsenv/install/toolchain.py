"""Give an environment its build settings, and one folder each of CUDA headers and link libraries."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

from dsenv.install.environment import LIBRARY_SUFFIX, Prefix
from dsenv.lock.model import Lock
from dsenv.model.machine import PLATFORMS
from dsenv.util.files import PACKAGE

_ACTIVATE = """\
# Source this file from sh, bash or zsh. `deactivate` takes it back.
if [ -n "${{_DSENV_UNDO:-}}" ]; then eval "$_DSENV_UNDO"; fi
_dsenv_code="$({hook})" || return 1
eval "$_dsenv_code"
unset _dsenv_code
_dsenv_conda_prefix="${{CONDA_PREFIX:-}}"
export CONDA_PREFIX={root}
for _dsenv_script in {root}/etc/conda/activate.d/*.sh; do
    case "$_dsenv_script" in */zz-dsenv.sh) ;; *) . "$_dsenv_script" ;; esac
done
unset _dsenv_script
deactivate() {{
    for _dsenv_script in {root}/etc/conda/deactivate.d/*.sh; do . "$_dsenv_script"; done
    if [ -n "$_dsenv_conda_prefix" ]; then CONDA_PREFIX="$_dsenv_conda_prefix"; else unset CONDA_PREFIX; fi
    unset _dsenv_script _dsenv_conda_prefix
    unset -f deactivate
    hash -r 2>/dev/null || true
}}
hash -r 2>/dev/null || true
"""
_CONDA_ACTIVATE = 'eval "$({hook} --conda)"\n'
_CONDA_DEACTIVATE = 'eval "${_DSENV_UNDO:-}"\nunset _DSENV_UNDO\n'


def toolchain_digest(lock: Lock) -> str:
    """Of the locked files that can affect a compiled op: compilers, Python, and the headers of torch and CUDA."""
    wheels = (
        file for file in lock.python_packages if file.name == "torch" or file.name.startswith(("nvidia-", "cuda-"))
    )
    return hashlib.sha256(" ".join(sorted(file.sha256 for file in (*lock.conda, *wheels))).encode()).hexdigest()


def write_settings(prefix: Prefix, lock: Lock, identity: str, cuda_home: str) -> None:
    site_packages = prefix.site_packages(lock.stack.python)
    for folder in (
        site_packages,
        prefix.own / "extensions",
        *(prefix.root / "etc/conda" / f"{way}activate.d" for way in ("", "de")),
    ):
        folder.mkdir(parents=True, exist_ok=True)
    fixed = {
        "identity": identity,
        "triplet": f"{PLATFORMS[lock.target.platform]}-conda-linux-gnu",
        "arch_list": ";".join(lock.stack.arch_list),
        "cuda_home": cuda_home,
        "toolchain": toolchain_digest(lock),
    }
    (prefix.own / "settings").write_text("".join(f"{key}={value}\n" for key, value in fixed.items()))
    for module in ("hook", "build_lock", "op_reuse"):
        shutil.copyfile(PACKAGE / f"runtime/{module}.py", site_packages / f"_dsenv_{module}.py")
    # .pth files run in the order of their names, and the hook may restart Python.
    (site_packages / "0-dsenv.pth").write_text("import _dsenv_hook; _dsenv_hook.apply()\n")
    hook = shlex.join([str(prefix.python), "-I", "-S", str(site_packages / "_dsenv_hook.py")])
    (prefix.root / "bin/activate").write_text(_ACTIVATE.format(hook=hook, root=shlex.quote(str(prefix.root))))
    (prefix.root / "etc/conda/activate.d/zz-dsenv.sh").write_text(_CONDA_ACTIVATE.format(hook=hook))
    (prefix.root / "etc/conda/deactivate.d/zz-dsenv.sh").write_text(_CONDA_DEACTIVATE)
    (prefix.root / ".gitignore").write_text("*\n")
    runtime = (prefix.root / "lib" / name for name in ("libstdc++.so.6", "libgcc_s.so.1"))
    _link_all(prefix.own / "runtime", ((path.name, path) for path in runtime if path.exists()))


def link_cuda(prefix: Prefix, lock: Lock, cuda_home: str) -> None:
    """The toolkit's headers come first, as they must match nvcc. torch's nvidia-* wheels fill in the rest.

    g++ does not look in conda's targets/ folder, and the wheels have no unversioned library for the linker.
    """
    toolkit = Path(cuda_home) if cuda_home else prefix.root
    roots = [*sorted(toolkit.glob("targets/*")), toolkit]
    wheels = sorted(prefix.site_packages(lock.stack.python).glob("nvidia/*"))
    # In the flat layout of nvidia's CUDA 11 labels, the headers lie in the top include folder.
    with_headers = [root for root in roots if (root / "include/cuda_runtime.h").exists()][:1]
    headers = (path for root in (*with_headers, *wheels) for path in sorted(root.glob("include/*")))
    _link_all(prefix.own / "include", ((path.name, path) for path in headers if not path.name.startswith("__")))
    # The wheels' libraries come first, as they are the ones that torch loads.
    libraries = [path for root in wheels for path in sorted(root.glob("lib/lib*.so*"))]
    libraries += [
        path for root in with_headers for lib in ("lib", "lib64") for path in sorted(root.glob(f"{lib}/libcu*.so"))
    ]
    libraries += [path for root in roots for path in root.glob("lib*/stubs/libcuda.so")]
    _link_all(prefix.own / "lib", ((LIBRARY_SUFFIX.sub(".so", path.name), path) for path in libraries))


def _link_all(folder: Path, links: Iterable[tuple[str, Path]]) -> None:
    """The first of each name wins. Links inside the environment are relative, so that it can be renamed."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in links:
        if not (folder / name).is_symlink():
            inside = target.is_relative_to(folder.parent.parent)
            (folder / name).symlink_to(os.path.relpath(target, folder) if inside else target)


def repoint(staged: Prefix, final: Prefix) -> None:
    """Scripts name their environment's path. Give them the one that it is about to have."""
    old, new = os.fsencode(staged.root), os.fsencode(final.root)
    for path in (*staged.root.glob("bin/*"), *staged.root.glob("etc/conda/*/zz-dsenv.sh")):
        if path.is_symlink() or not path.is_file() or path.stat().st_size > 1 << 20:
            continue
        content = path.read_bytes()
        if old in content and b"\0" not in content:
            mode = path.stat().st_mode
            path.unlink()  # it may be a hard link into the cache
            path.write_bytes(content.replace(old, new))
            path.chmod(mode)
