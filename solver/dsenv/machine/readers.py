"""Three ways to ask the NVIDIA driver what it drives. Each returns None if it has nothing to say."""

from __future__ import annotations

import contextlib
import re
import shutil
from dataclasses import dataclass

from dsenv import process
from dsenv.errors import SurroundingsError
from dsenv.machine.host import read_system_file, system_path
from dsenv.machine.profile import Capability

_MISMATCH = 18  # NVML's error number, and nvidia-smi's exit status
_BAD_ARGUMENT = 2
_VERSION = r"\d{3,4}(?:\.\d+){1,2}"
SMI_SECONDS = 60


@dataclass(frozen=True)
class Device:
    name: str
    capability: Capability | None = None
    mig: bool = False


@dataclass(frozen=True)
class Reading:
    driver: str
    devices: tuple[Device, ...]


def _mismatch(library: str = "") -> SurroundingsError:
    versions = [f"the kernel module is {kernel}"] if (kernel := _kernel_module_version()) else []
    versions += [f"the library is {library}"] if library else []
    return SurroundingsError(
        "driver-library-mismatch",
        "Driver/library version mismatch: the loaded NVIDIA kernel module and the driver's libraries differ"
        + (f" ({', '.join(versions)})." if versions else "."),
        "The driver was updated while in use, and no GPU program runs until a reboot. To solve meanwhile, "
        "name the target: --gpu NAME --driver VERSION.",
    )


def from_nvml(notes: list[str]) -> Reading | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            devices = []
            for index in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                capability, mig = None, False
                with contextlib.suppress(pynvml.NVMLError):
                    capability = Capability(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
                with contextlib.suppress(pynvml.NVMLError):  # most GPUs have no MIG
                    mig = bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
                devices.append(Device(pynvml.nvmlDeviceGetName(handle), capability, mig))
            if not devices:
                notes.append("NVML: no devices")
            return Reading(pynvml.nvmlSystemGetDriverVersion(), tuple(devices)) if devices else None
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value == _MISMATCH:
            raise _mismatch() from error
        notes.append(f"NVML: {error}")
    except UnicodeDecodeError:  # some WSL2 drivers return a garbled name
        notes.append("NVML: unreadable GPU name")
    return None


def from_smi(notes: list[str]) -> Reading | None:
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=system_path("usr/lib/wsl/lib"))
    if not program:
        notes.append("nvidia-smi: not found")
        return None
    # An nvidia-smi refuses the whole query if it does not know one field. compute_cap came after 470.
    for extra in (("compute_cap", "mig.mode.current"), ("compute_cap",), ("mig.mode.current",), ()):
        fields = ("name", "driver_version", *extra)
        query = f"--query-gpu={','.join(fields)}"
        result = process.run([program, query, "--format=csv,noheader"], timeout=SMI_SECONDS, merge=True)
        if result.status != _BAD_ARGUMENT and "not a valid field" not in result.stdout:
            break
    if result.status == _MISMATCH or "Driver/library version mismatch" in result.stdout:
        library = re.search(r"NVML library version: (\S+)", result.stdout)
        raise _mismatch(library[1] if library else "")
    # Warnings, and lines about one lost GPU, stand between good rows.
    lines = ([cell.strip() for cell in line.rsplit(",", len(fields) - 1)] for line in result.stdout.splitlines())
    rows = [dict(zip(fields, cells, strict=True)) for cells in lines if len(cells) == len(fields)]
    rows = [row for row in rows if re.match(_VERSION, row["driver_version"])]
    if not rows:
        said = "no answer in time" if result.timed_out else next(iter(result.tail().splitlines()), "no output")
        notes.append(f"nvidia-smi: {said.rstrip('.')}")
        return None
    devices = tuple(
        Device(row["name"], _capability(row.get("compute_cap", "")), row.get("mig.mode.current") == "Enabled")
        for row in rows
    )
    return Reading(rows[0]["driver_version"].split()[0], devices)


def _capability(text: str) -> Capability | None:
    try:
        return Capability.parse(text)
    except ValueError:  # "[N/A]"
        return None


def _kernel_module_version() -> str:
    for path in ("sys/module/nvidia/version", "proc/driver/nvidia/version"):
        if found := re.search(rf"(?<![\w.]){_VERSION}", read_system_file(system_path(path)).partition("\n")[0]):
            return found[0]
    return ""


def from_driver_files(notes: list[str]) -> Reading | None:
    driver = _kernel_module_version()
    pages = map(read_system_file, sorted(system_path("proc/driver/nvidia/gpus").glob("*/information")))
    names = [found[1].strip() for page in pages if (found := re.search(r"^Model:(.+)", page, re.MULTILINE))]
    if driver and names:
        return Reading(driver, tuple(map(Device, names)))
    notes.append(f"driver files: driver {driver} lists no GPU" if driver else "driver files: no kernel module loaded")
    return None
