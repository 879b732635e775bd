"""The build settings of an environment to which `dsenv attach` has given a toolchain.

A copy lives in the toolchain as `_dsenv_attached`, and a .pth file in the environment imports it. It sets what builds
need, and leaves alone how the environment finds its packages and libraries.
"""

from __future__ import annotations

import os
import sys
import zlib

hook = __import__("_dsenv_hook")
settings = __import__("_dsenv_settings")
_NOT_FOR_BUILDS = ("DSENV_PREFIX", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONNOUSERSITE")


def variables() -> dict[str, str]:
    values = {name: value for name, value in settings.variables().items() if name not in _NOT_FOR_BUILDS}
    if "PATH" in values:  # the toolchain's other programs must not hide the environment's
        others = [entry for entry in values["PATH"].split(":") if not entry.startswith(f"{settings.PREFIX}/")]
        values["PATH"] = ":".join([f"{settings.OWN}/bin", *others, f"{settings.PREFIX}/bin"])
    return values


def _has_same_torch(fixed: dict[str, str]) -> bool:
    try:
        with open(fixed["torch_file"], "rb") as stream:
            return str(zlib.crc32(stream.read())) == fixed["torch_checksum"]
    except (KeyError, OSError):
        return False


class _WarnOnBuild:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "torch.utils.cpp_extension":
            sys.stderr.write("dsenv: torch has changed, so its toolchain is not used. Run `dsenv attach` again.\n")


def apply() -> None:
    """Apply the settings to this process, unless the toolchain was made for another torch."""
    if os.environ.get("DSENV_DETACHED"):
        return
    if _has_same_torch(settings.fixed_settings()):
        settings.set_variables(variables())
        hook.prepare_for_builds()
    else:
        sys.meta_path.insert(0, _WarnOnBuild())
