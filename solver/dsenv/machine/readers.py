"""Three ways to ask the NVIDIA driver what it drives. Each returns None if it has nothing to say."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dsenv.errors import SurroundingsError
from dsenv.machine.host import read_system_file, system_path
from dsenv.model.machine import Capability
from dsenv.util import process

_MISMATCH = 18  # NVML's error number, and nvidia-smi's exit status
_BAD_ARGUMENT = 2
_VERSION = r"[0-9]{3,4}(?:\.[0-9]{1,4}){1,2}"
SMI_SECONDS = 60
# An nvidia-smi refuses the whole query if it does not know one field. compute_cap came after 470.
SMI_FIELDS = tuple(
    f"name,driver_version{extra}"
    for extra in (",compute_cap,mig.mode.current", ",compute_cap", ",mig.mode.current", "")
)
MODULE_FILES = ("sys/module/nvidia/version", "proc/driver/nvidia/version")
MODEL_FILES = "proc/driver/nvidia/gpus/*/information"


@dataclass(frozen=True)
class Device:
    name: str
    capability: Capability | None = None
    mig: bool = False


@dataclass(frozen=True)
class Reading:
    driver: str
    devices: tuple[Device, ...]


def _mismatch(module: str, library: str = "") -> SurroundingsError:
    versions = [f"the kernel module is {module}"] if module else []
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
            raise _mismatch(_own_module()) from error
        notes.append(f"NVML: {error}")
    except UnicodeDecodeError:  # some WSL2 drivers return a garbled name
        notes.append("NVML: unreadable GPU name")
    return None


def from_smi(notes: list[str]) -> Reading | None:
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=system_path("usr/lib/wsl/lib"))
    if not program:
        notes.append("nvidia-smi: not found")
        return None

    def ask(fields: str) -> process.Result:
        return process.run([program, f"--query-gpu={fields}", "--format=csv,noheader"], timeout=SMI_SECONDS, merge=True)

    return read_smi(ask, _own_module(), notes)


def read_smi(ask: Callable[[str], process.Result], module: str, notes: list[str]) -> Reading | None:
    for query in SMI_FIELDS:
        fields, result = query.split(","), ask(query)
        if result.status != _BAD_ARGUMENT and "not a valid field" not in result.stdout:
            break
    if result.status == _MISMATCH or "Driver/library version mismatch" in result.stdout:
        library = re.search(r"NVML library version: (\S+)", result.stdout)
        raise _mismatch(module, library[1] if library else "")
    # Warnings, and lines about one lost GPU, stand between good rows.
    lines = ([cell.strip() for cell in line.rsplit(",", len(fields) - 1)] for line in result.stdout.splitlines())
    rows = [dict(zip(fields, cells, strict=True)) for cells in lines if len(cells) == len(fields)]
    rows = [row for row in rows if re.match(rf"{_VERSION}( |$)", row["driver_version"])]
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


def module_version(lines: Iterable[str]) -> str:
    """The kernel module's version, from the lines of MODULE_FILES."""
    return next((found[0] for line in lines if (found := re.search(rf"(?<![\w.]){_VERSION}", line))), "")


def _own_module() -> str:
    return module_version(read_system_file(system_path(path)).partition("\n")[0] for path in MODULE_FILES)


def from_driver_files(notes: list[str]) -> Reading | None:
    return read_models(
        _own_module(), "\n".join(map(read_system_file, sorted(system_path("").glob(MODEL_FILES)))), notes
    )


def read_models(module: str, pages: str, notes: list[str]) -> Reading | None:
    names = [name.strip() for name in re.findall(r"^Model:(.+)", pages, re.MULTILINE)]
    if module and names:
        return Reading(module, tuple(map(Device, names)))
    notes.append(f"driver files: driver {module} lists no GPU" if module else "driver files: no kernel module loaded")
    return None
