"""Notice NVIDIA's cuda-compat: a newer libcuda in front of an older driver, which containers often have."""

from __future__ import annotations

import re
import sys
from dataclasses import replace

from packaging.version import Version

from dsenv.model.machine import Driver, Machine
from dsenv.table.model import Table
from dsenv.util import process

# In a process of its own, as a broken driver can hang. cuInit fails on a GPU that cuda-compat does not serve.
_ASK = """
import ctypes
cuda, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if cuda.cuInit(0) == 0 and cuda.cuDriverGetVersion(ctypes.byref(version)) == 0:
    print(version.value // 1000, open("/proc/self/maps").read())
"""


def as_cuda_sees_it(machine: Machine, table: Table) -> Machine:
    """Return this machine with the version of the libcuda that programs load here, if that is newer than its driver."""
    if not machine.driver or machine.driver.wsl:
        return machine
    major, _, loaded_files = process.run([sys.executable, "-I", "-c", _ASK], timeout=60).stdout.partition(" ")
    if not major.isdigit():
        return machine
    in_file_name = map(Driver, re.findall(r"/libcuda\.so\.(\d{3,4}(?:\.\d{1,4}){1,2})$", loaded_files, re.MULTILINE))
    drivers = (machine.driver, table.floor(Version(major)).linux, *in_file_name)
    return replace(machine, driver=max(drivers, key=lambda driver: Version(driver.text)))
