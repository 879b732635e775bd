"""Judge a compiled wheel against a build of torch, and against the target."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.binary import BinaryNeeds
from dsenv.model.machine import Driver, Target
from dsenv.stack.check import Given, StackCheck
from dsenv.table.model import Table
from dsenv.table.rows import Torch

NO_BINARY = "no-binary"


def torch_misfit(table: Table, needs: BinaryNeeds, torch: Torch) -> str:
    """Return why the wheel cannot be loaded beside `torch`, as the end of a sentence about it. "" if it can."""
    if needs.torch and torch.release not in SpecifierSet(needs.torch):
        return f"is built for torch {needs.torch.removeprefix('==').removesuffix('.*')}, not {torch.release}"
    abi = "new" if table.binaries.has_new_abi(torch) else "old"
    if needs.abi not in ("", abi):
        return f"is built with the {needs.abi} C++ ABI, and torch {torch} with the {abi} one"
    if needs.cuda and needs.links_torch and torch.cuda is None:
        return f"is built for a torch with CUDA, which torch {torch} is not"
    return ""


def cuda_misfit(needs: BinaryNeeds, torch: Torch) -> str:
    if not needs.cuda or torch.cuda is None or torch.cuda.major in needs.cuda:
        return ""
    return f"is built with CUDA {' or '.join(map(str, needs.cuda))}, and torch {torch} with CUDA {torch.cuda}"


def misfit(table: Table, needs: BinaryNeeds, torch: Torch) -> str:
    return torch_misfit(table, needs, torch) or cuda_misfit(needs, torch)


def oldest_driver(table: Table, needs: BinaryNeeds) -> Driver | None:
    return table.floor(Version(str(min(needs.cuda)))).linux if needs.cuda else None


def driver_misfit(table: Table, target: Target, needs: BinaryNeeds) -> str:
    drivers = [machine.driver for machine in target.machines if machine.gpus and machine.driver]
    if needs.cuda:
        for driver in drivers:
            floor = table.floor(Version(str(min(needs.cuda)))).like(driver)
            if driver.version < Version(floor.text):
                return f"is built with CUDA {min(needs.cuda)}, which needs driver {floor} or newer, not {driver}"
    return ""


def glibc_misfit(target: Target, needs: BinaryNeeds) -> str:
    if not needs.glibc or Version(needs.glibc) <= target.glibc:
        return ""
    return f"needs glibc {needs.glibc}, not {target.glibc} (if your machines have that, pass --glibc {needs.glibc})"


def wheel_check(table: Table, file_name: str, needs: BinaryNeeds) -> StackCheck:
    """Return the check for a wheel that the user named by its address, so that nothing but torch can give way."""
    return StackCheck(
        name=f"wheel {file_name}",
        parts=frozenset({"torch"}),
        holds=lambda stack: not misfit(table, needs, stack["torch"]),
        explain=lambda stack: f"{file_name} {misfit(table, needs, stack['torch'])}",
        given=Given("package", file_name),
    )
