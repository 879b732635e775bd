"""This machine, apart from its GPUs."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

from packaging.version import Version

from dsenv.model.machine import PLATFORMS

# A machine with a GPU has one of these. /dev/dxg is WSL2's.
DEVICE_FILES = ("dev/nvidiactl", "dev/dxg", "proc/driver/nvidia")


def has_device_files() -> bool:
    """Return whether this machine may have a GPU."""
    return any(system_path(path).exists() for path in DEVICE_FILES)


def system_path(path: str) -> Path:
    """Return a path under /proc, /sys or /usr. DSENV_SYSTEM_ROOT points detection at a copy of those trees."""
    return Path(os.environ.get("DSENV_SYSTEM_ROOT", "/"), path)


def read_system_file(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def host_platform() -> str | None:
    """Return conda's name for this platform, or None where no environment can be created."""
    return platform_of(platform.system(), platform.machine())


def platform_of(system: str, cpu: str) -> str | None:
    return next((name for name, known in PLATFORMS.items() if (system, cpu) == ("Linux", known)), None)


def host_glibc() -> Version | None:
    try:
        return glibc_of(os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (AttributeError, ValueError, OSError):
        return None


def glibc_of(text: str) -> Version | None:
    found = re.match(r"glibc (2\.[0-9]{1,3})\b", text)
    return Version(found[1]) if found else None


def is_wsl() -> bool:
    return "microsoft" in read_system_file(system_path("proc/sys/kernel/osrelease")).lower()
