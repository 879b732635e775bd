"""This machine, apart from its GPUs."""

from __future__ import annotations

import os
import platform
from pathlib import Path

from packaging.version import Version

from dsenv.machine.profile import PLATFORMS


def system_path(path: str) -> Path:
    """A path under /proc, /sys or /usr. DSENV_SYSTEM_ROOT points detection at a copy of those trees."""
    return Path(os.environ.get("DSENV_SYSTEM_ROOT", "/"), path)


def read_system_file(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def host_platform() -> str | None:
    """None where no environment can be created. Locks can still be solved there."""
    if platform.system() != "Linux":
        return None
    return next((name for name, cpu in PLATFORMS.items() if cpu == platform.machine()), None)


def host_glibc() -> Version | None:
    try:
        text = os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (AttributeError, ValueError, OSError):
        return None
    return Version(".".join(text.split()[1].split(".")[:2])) if text.startswith("glibc ") else None


def is_wsl() -> bool:
    return "microsoft" in read_system_file(system_path("proc/sys/kernel/osrelease")).lower()
