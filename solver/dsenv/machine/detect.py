"""Detect this machine."""

from __future__ import annotations

import platform
import re
from collections import Counter

from packaging.version import Version

from dsenv.errors import InputError
from dsenv.machine import readers
from dsenv.machine.host import host_glibc, host_platform, is_wsl
from dsenv.model.machine import Capability, Driver, Gpu, Machine
from dsenv.table.model import Table
from dsenv.util.log import log

NAME_A_TARGET = (
    "Name the machine that the environment is for: --gpu h100 --driver 580.95.05. Or run `dsenv detect > gpu.toml` "
    "there and pass --machine gpu.toml. For an environment without GPU ops, say --gpu none."
)


def read_driver(notes: list[str]) -> readers.Reading | None:
    """Ask NVML, then nvidia-smi, then the driver's files. `notes` collects why each had no answer."""
    reading = readers.from_nvml(notes) or readers.from_smi(notes) or readers.from_driver_files(notes)
    for note in notes:
        log.debug("decided: no answer from %s", note)
    return reading


def detect_machine(table: Table, notes: list[str] | None = None) -> Machine:
    """Return this machine. If no GPU is found, it has no GPUs and no driver, and `notes` is told why."""
    name, glibc = host_platform(), host_glibc()
    if not name or not glibc:
        message = (
            f"DeepSpeed environments need Linux with glibc on x86_64 or aarch64, and this is {platform.platform()}."
        )
        raise InputError("unsupported-platform", message, NAME_A_TARGET)
    return machine_from_reading(table, name, glibc, read_driver([] if notes is None else notes), wsl=is_wsl())


def machine_from_reading(
    table: Table, name: str, glibc: Version, reading: readers.Reading | None, *, wsl: bool
) -> Machine:
    """Return the machine on the platform `name` that has the GPUs of `reading`. Equal GPUs are counted together."""
    if reading is None:
        return Machine(name, glibc)
    kinds = Counter((_clean(device.name), _capability(table, device), device.mig) for device in reading.devices)
    gpus = tuple(Gpu(model, capability, count, mig) for (model, capability, mig), count in kinds.items())
    return Machine(name, glibc, Driver(reading.driver, wsl), gpus)


def _clean(name: str) -> str:
    return re.sub(r"[^\w .,:()/+-]", "", name, flags=re.ASCII)[:96].strip() or "GPU"


def _capability(table: Table, device: readers.ReportedGpu) -> Capability:
    if device.capability:
        return device.capability
    if known := table.find_gpu(device.name):
        return known.capability
    raise InputError(
        "unknown-gpu",
        f"The driver gives no compute capability for {device.name!r}, and the table does not know that name.",
        "Name the capability yourself, for example --gpu 8.6.",
    )
