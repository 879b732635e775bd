"""The comparisons between two rows' columns that a rule can name as its `test`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from packaging.version import Version

from dsenv.model.machine import Driver
from dsenv.model.parts import Subject
from dsenv.table.combination import Combination
from dsenv.table.rows import DriverFloor

TORCH_HAS_CODE = "torch-has-code"
NVCC_TARGETS_GPU = "nvcc-targets-gpu"


class Comparison(NamedTuple):
    subjects: tuple[Subject, ...]
    holds: Callable[[Combination], bool]


def _torch_has_cuda(stack: Combination) -> bool:
    return stack["torch"].cuda is not None


def _torch_has_code(stack: Combination) -> bool:
    torch = stack["torch"]
    return torch.cuda is None or torch.has_code_for(stack["gpu"].capability)


def _torch_has_wheel(stack: Combination) -> bool:
    return stack["python"].version in stack["torch"].pythons


def _driver_runs_torch(stack: Combination) -> bool:
    floor = stack["torch"].floor
    return floor is None or _reaches(stack["driver"], floor)


def _driver_runs_toolkit(stack: Combination) -> bool:
    return _reaches(stack["driver"], stack["cuda"].floor)


def _reaches(driver: Driver, floor: DriverFloor) -> bool:
    return driver.version >= Version(floor.like(driver).text)


def _glibc_runs_torch(stack: Combination) -> bool:
    return stack["glibc"] >= stack["torch"].glibc


def _nvcc_targets_gpu(stack: Combination) -> bool:
    return stack["gpu"].capability in stack["cuda"].targets


def _nvcc_accepts_gxx(stack: Combination) -> bool:
    return stack["gxx"].version.major <= stack["cuda"].gxx.major


def _same_cuda_major(stack: Combination) -> bool:
    torch_cuda = stack["torch"].cuda
    return torch_cuda is None or torch_cuda.major == stack["cuda"].version.major


def _deepspeed_accepts_nvcc(stack: Combination) -> bool:
    torch_cuda = stack["torch"].cuda
    nvcc = stack["cuda"].version
    mixes = stack["deepspeed"].mixes
    if torch_cuda is None or torch_cuda == nvcc or mixes is None:
        return True
    return any(torch_cuda in group and nvcc in group for group in mixes)


COMPARISONS = {
    "torch-has-cuda": Comparison(("torch", "gpu"), _torch_has_cuda),
    TORCH_HAS_CODE: Comparison(("torch", "gpu"), _torch_has_code),
    "torch-has-wheel": Comparison(("torch", "python"), _torch_has_wheel),
    "driver-runs-torch": Comparison(("torch", "driver"), _driver_runs_torch),
    "driver-runs-toolkit": Comparison(("cuda", "driver"), _driver_runs_toolkit),
    "glibc-runs-torch": Comparison(("torch", "glibc"), _glibc_runs_torch),
    NVCC_TARGETS_GPU: Comparison(("cuda", "gpu"), _nvcc_targets_gpu),
    "nvcc-accepts-gxx": Comparison(("cuda", "gxx"), _nvcc_accepts_gxx),
    "same-cuda-major": Comparison(("torch", "cuda"), _same_cuda_major),
    "deepspeed-accepts-nvcc": Comparison(("deepspeed", "torch", "cuda"), _deepspeed_accepts_nvcc),
}
