"""What a node offers a job of several ranks: its addresses, its limits, its InfiniBand and its libraries."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import re
import resource
import socket
import struct
import subprocess
import sys
from typing import Any

from .gpus import survey

_GET_ADDRESS, _GET_FLAGS, _IS_RUNNING = 0x8915, 0x8913, 0x40  # Linux's numbers
_LIBRARY = re.compile(r"/lib(nccl|cudart|cublas|cudnn|torch|c10)[.-][^/]*$")
_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_IB_DISABLE", "TRITON_CACHE_DIR")


def gather(folder: str = "", port: int = 0, with_torch: bool = False, gpus: int = 0) -> dict[str, Any]:
    """`folder` and `port` are the job's. It looks for up to `gpus` GPUs with room."""
    root = os.environ.get("DSENV_SYSTEM_ROOT", "")
    shm = os.statvfs("/dev/shm") if os.path.isdir("/dev/shm") else None
    interfaces = _interfaces()
    return {
        "hostname": socket.gethostname(),
        "resolves_to": _resolved(socket.gethostname()),
        "first_address": _first_address(),
        "interfaces": interfaces,
        "variables": {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)},
        "shm_size": shm.f_blocks * shm.f_frsize if shm else 0,
        "shm_free": shm.f_bavail * shm.f_frsize if shm else 0,
        "locked_memory": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "infiniband": _infiniband(f"{root}/sys/class/infiniband"),
        "needs_ipv6": _needs_ipv6(interfaces),
        "verbs": _count_verbs_devices(),
        "has_folder": not folder or os.path.isdir(folder),
        "is_port_free": _is_free(port),
        "identity": _identity(),
        "gpus": survey(gpus) if gpus else {},
        **(_of_torch() if with_torch else {}),
    }


def _resolved(name: str) -> str:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(name)
    return ""


def _first_address() -> str:
    """DeepSpeed's launcher takes this one of the first node as the master's."""
    with contextlib.suppress(OSError, IndexError):
        return subprocess.run(["hostname", "-I"], capture_output=True, text=True).stdout.split()[0]
    return ""


def _interfaces() -> dict[str, str]:
    """Return the IPv4 address of each interface that is up."""
    found = {}
    with socket.socket() as handle:
        for _, name in sorted(socket.if_nameindex()):
            request = struct.pack("256s", name.encode())
            with contextlib.suppress(OSError):
                if struct.unpack_from("H", fcntl.ioctl(handle, _GET_FLAGS, request), 16)[0] & _IS_RUNNING:
                    found[name] = socket.inet_ntoa(fcntl.ioctl(handle, _GET_ADDRESS, request)[20:24])
    return found


def _needs_ipv6(with_ipv4: dict[str, str]) -> bool:
    """Return whether some interface has a global IPv6 address, and no IPv4 address."""
    rows = [line.split() for line in _text("/proc/net/if_inet6").splitlines()]
    return any(row[3] == "00" and row[5] not in with_ipv4 for row in rows)


def _infiniband(folder: str) -> list[str]:
    """Many Ethernet cards are listed there too, and so are ports that are down."""
    if not os.path.isdir(folder):
        return []
    found = []
    for name in sorted(os.listdir(folder)):
        port = f"{folder}/{name}/ports/1"
        if "Ethernet" not in _text(f"{port}/link_layer") and "DOWN" not in _text(f"{port}/state"):
            found.append(name)
    return found


def _text(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as stream:
        return stream.read()
    return ""


def _count_verbs_devices() -> int:
    """Return how many InfiniBand devices NCCL would find, or -1 without the library."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return -1
    count = ctypes.c_int()
    verbs.ibv_get_device_list(ctypes.byref(count))
    return count.value


def _is_free(port: int) -> bool:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(("", port))
        except OSError:
            return False
    return True


def _identity() -> str:
    # In an environment that dsenv 0.1 made, the settings are a part of the hook.
    settings: Any = sys.modules.get("_dsenv_settings") or sys.modules.get("_dsenv_hook")
    return str(settings.fixed_settings().get("identity", "")) if settings else ""


def _of_torch() -> dict[str, Any]:
    try:
        import torch
    except Exception as error:
        return {"torch_error": f"{type(error).__name__}: {error}"[:500]}
    with open("/proc/self/maps") as stream:
        paths = {line.split(None, 5)[-1].strip() for line in stream}
    files = sorted(path for path in paths if _LIBRARY.search(path) and os.path.exists(path))
    described = [f"{path} ({os.path.getsize(path)} bytes)" for path in (os.path.realpath(torch.__file__), *files)]
    return {"libraries": [re.sub(r"/\.generations/\d+", "", text) for text in described]}
