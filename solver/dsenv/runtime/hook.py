"""Apply an environment's build settings to each Python process that starts in it.

A copy lives in the environment as `_dsenv_hook`, and a .pth file calls `apply`. It imports little: every start pays.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

    from dsenv.runtime import settings
else:
    import _dsenv_settings as settings

HOME, OWN, PREFIX, SITE_PACKAGES = settings.HOME, settings.OWN, settings.PREFIX, settings.SITE_PACKAGES
_RESTARTED = "_DSENV_RESTARTED"


def apply() -> None:
    """Apply the settings to this process. The environment's Python calls this as it starts."""
    is_kernel = sys.argv[:1] == ["-m"] and "\0ipykernel" in settings.read_start("/proc/self/cmdline")
    if is_kernel and _was_replaced():  # Jupyter stores a generation's path, and means the environment
        _restart(f"{HOME}/bin/python")
    values = settings.variables()
    restarted = os.environ.pop(_RESTARTED, "")
    searched = settings.folders_in("LD_LIBRARY_PATH")
    settings.set_variables(values)
    # Started through HOME, this Python would import from whichever generation is the current one by then.
    folder, name = os.path.split(sys.executable)
    own_python = f"{PREFIX}/bin/{name}" if os.path.realpath(folder) == f"{PREFIX}/bin" else sys.executable
    if not restarted and (own_python != sys.executable or settings.folders_in("LD_LIBRARY_PATH") != searched):
        os.environ[_RESTARTED] = "1"
        _restart(own_python)
    settings.note_job(os.getpid())
    if is_kernel:  # it lives through `dsenv add`, and then finds the packages that are new
        sys.path.append(SITE_PACKAGES.replace(PREFIX, HOME))
    if "PYTHONNOUSERSITE" in values:
        _drop_user_site()
    if values:
        prepare_for_builds()


def _was_replaced() -> bool:
    return os.path.exists(f"{OWN}/left") and os.path.realpath(f"{HOME}/bin") != f"{PREFIX}/bin"


def prepare_for_builds() -> None:
    _load_own_libstdcxx()
    sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    """Adjusts torch's cpp_extension once it is imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.utils.cpp_extension":
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module

            def execute_then_adjust(module: Any) -> None:
                execute(module)
                _adjust(module)

            spec.loader.exec_module = execute_then_adjust
        return spec


def _adjust(cpp_extension: Any) -> None:
    # Some DeepSpeeds build their CPU op only if torch knows no toolkit. No variable can say that: it finds the host's.
    if not settings.fixed_settings()["arch_list"] and "CUDA_HOME" in settings.variables():
        cpp_extension.CUDA_HOME = None
    if hasattr(cpp_extension, "FileBaton"):  # before torch 2.14
        cpp_extension.FileBaton = __import__("_dsenv_build_lock").BuildLock
    if not hasattr(cpp_extension, "_run_ninja_build"):
        return
    if os.environ.get("DSENV_BUILD_PLAN"):  # `dsenv create` is building a package
        cpp_extension._run_ninja_build = __import__("_dsenv_source_build").with_plan(cpp_extension._run_ninja_build)
    elif os.environ.get("DSENV_REUSE_OPS") != "0":
        cpp_extension._run_ninja_build = __import__("_dsenv_op_reuse").with_reuse(cpp_extension._run_ninja_build)


def _restart(python: str) -> None:
    """Start again as `python`. The loader reads LD_LIBRARY_PATH only once. No user code has run yet."""
    program = os.path.realpath("/proc/self/exe")
    if not program.startswith(f"{HOME}/") or not os.path.basename(program).startswith("python"):
        os.environ.pop(_RESTARTED, "")
        return  # Python is embedded in another program
    with open("/proc/self/cmdline", "rb") as stream:
        arguments = stream.read().split(b"\0")[1:-1]
    os.execve(python, [os.fsencode(python), *arguments], os.environ)


def _drop_user_site() -> None:
    """Take the user's own site-packages off sys.path, with whatever its .pth files have added."""
    import site

    site.ENABLE_USER_SITE = False
    if site.USER_SITE in sys.path and SITE_PACKAGES in sys.path:
        del sys.path[sys.path.index(site.USER_SITE) : sys.path.index(SITE_PACKAGES)]


def _load_own_libstdcxx() -> None:
    """Load our libstdc++ first. The first one serves the whole process, and the host's may be older than our g++."""
    try:  # noqa: SIM105 (contextlib is slow to import)
        __import__("_ctypes").dlopen(f"{OWN}/runtime/libstdc++.so.6", os.RTLD_LOCAL)
    except (ImportError, OSError):
        pass
