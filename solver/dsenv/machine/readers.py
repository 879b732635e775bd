"""Three ways to ask the NVIDIA driver what it drives.

Each returns None if it has nothing to say, and then adds the reason to `notes`.
"""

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
SMI_QUERIES = (
    "name,driver_version,compute_cap,mig.mode.current",
    "name,driver_version,compute_cap",
    "name,driver_version,mig.mode.current",
    "name,driver_version",
)
MODULE_FILES = ("sys/module/nvidia/version", "proc/driver/nvidia/version")
MODEL_FILES = "proc/driver/nvidia/gpus/*/information"


@dataclass(frozen=True)
class ReportedGpu:
    name: str
    capability: Capability | None = None
    mig: bool = False


@dataclass(frozen=True)
class Reading:
    driver: str
    devices: tuple[ReportedGpu, ...]


def from_nvml(notes: list[str]) -> Reading | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            devices = tuple(_nvml_device(index) for index in range(pynvml.nvmlDeviceGetCount()))
            if devices:
                return Reading(pynvml.nvmlSystemGetDriverVersion(), devices)
            notes.append("NVML: no devices")
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value == _MISMATCH:
            raise _mismatch_error(_loaded_module()) from error
        notes.append(f"NVML: {error}")
    except UnicodeDecodeError:  # some WSL2 drivers return a garbled name
        notes.append("NVML: unreadable GPU name")
    return None


def _nvml_device(index: int) -> ReportedGpu:
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    capability = None
    mig = False
    with contextlib.suppress(pynvml.NVMLError):
        capability = Capability(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    with contextlib.suppress(pynvml.NVMLError):  # most GPUs have no MIG
        mig = bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    return ReportedGpu(pynvml.nvmlDeviceGetName(handle), capability, mig)


def from_smi(notes: list[str]) -> Reading | None:
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=system_path("usr/lib/wsl/lib"))
    if not program:
        notes.append("nvidia-smi: not found")
        return None

    def ask(query: str) -> process.ProcessResult:
        return process.run([program, f"--query-gpu={query}", "--format=csv,noheader"], timeout=SMI_SECONDS, merge=True)

    return read_smi(ask, _loaded_module(), notes)


def read_smi(ask: Callable[[str], process.ProcessResult], module: str, notes: list[str]) -> Reading | None:
    """Read nvidia-smi's answer to the longest query that it accepts. `ask` runs it, here or on a node."""
    for query in SMI_QUERIES:
        result = ask(query)
        if result.status != _BAD_ARGUMENT and "not a valid field" not in result.stdout:
            break
    if result.status == _MISMATCH or "Driver/library version mismatch" in result.stdout:
        library = re.search(r"NVML library version: (\S+)", result.stdout)
        raise _mismatch_error(module, library[1] if library else "")
    rows = _smi_rows(query.split(","), result.stdout)
    if not rows:
        first_line = result.tail().partition("\n")[0] or "no output"
        notes.append("nvidia-smi: no answer in time" if result.timed_out else f"nvidia-smi: {first_line.rstrip('.')}")
        return None
    return Reading(rows[0]["driver_version"].split()[0], tuple(map(_smi_device, rows)))


def _smi_rows(fields: list[str], output: str) -> list[dict[str, str]]:
    """Return each GPU's cells by field. Warnings, and lines about a lost GPU, may stand between the rows."""
    rows = []
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.rsplit(",", len(fields) - 1)]
        if len(cells) == len(fields):
            rows.append(dict(zip(fields, cells, strict=True)))
    return [row for row in rows if re.match(rf"{_VERSION}( |$)", row["driver_version"])]


def _smi_device(row: dict[str, str]) -> ReportedGpu:
    capability = None
    with contextlib.suppress(ValueError):  # "[N/A]"
        capability = Capability.parse(row.get("compute_cap", ""))
    return ReportedGpu(row["name"], capability, mig=row.get("mig.mode.current") == "Enabled")


def from_driver_files(notes: list[str]) -> Reading | None:
    pages = [read_system_file(path) for path in sorted(system_path("").glob(MODEL_FILES))]
    return read_models(_loaded_module(), "\n".join(pages), notes)


def read_models(module: str, pages: str, notes: list[str]) -> Reading | None:
    """Read the GPUs' names from the text of MODEL_FILES. `module` is the kernel module's version."""
    names = [name.strip() for name in re.findall(r"^Model:(.+)", pages, re.MULTILINE)]
    if module and names:
        return Reading(module, tuple(map(ReportedGpu, names)))
    notes.append(f"driver files: driver {module} lists no GPU" if module else "driver files: no kernel module loaded")
    return None


def module_version(lines: Iterable[str]) -> str:
    """Return the kernel module's version from the lines of MODULE_FILES, or "" if they have none."""
    for line in lines:
        if found := re.search(rf"(?<![\w.]){_VERSION}", line):
            return found[0]
    return ""


def _loaded_module() -> str:
    return module_version(read_system_file(system_path(path)).partition("\n")[0] for path in MODULE_FILES)


def _mismatch_error(module: str, library: str = "") -> SurroundingsError:
    versions = []
    if module:
        versions.append(f"the kernel module is {module}")
    if library:
        versions.append(f"the library is {library}")
    details = f" ({', '.join(versions)})" if versions else ""
    return SurroundingsError(
        "driver-library-mismatch",
        f"Driver/library version mismatch: the loaded NVIDIA kernel module and the driver's libraries differ{details}.",
        "The driver was updated while in use, and no GPU program runs until a reboot. To solve meanwhile, "
        "name the target: --gpu NAME --driver VERSION.",
    )
