"""Fill in the blanks of a rule's reason, such as {torch} and {torch_archs}."""

from __future__ import annotations

from collections.abc import Callable, Collection

from dsenv.model.machine import Driver
from dsenv.model.parts import Subject
from dsenv.table.combination import Combination
from dsenv.table.rows import DriverFloor
from dsenv.util.text import comma_list


def _oldest_driver(floor: DriverFloor | None, stack: Combination) -> Driver | None:
    if floor is None:
        return None
    return floor.like(stack["driver"]) if "driver" in stack else floor.linux


# Each subject's own name is a blank. These are its further ones.
_DETAILS: dict[str, dict[str, Callable[[Combination], object]]] = {
    "torch": {
        "torch_cuda": lambda stack: stack["torch"].cuda,
        "torch_archs": lambda stack: comma_list(stack["torch"].archs),
        "torch_pythons": lambda stack: comma_list(stack["torch"].pythons),
        "torch_glibc": lambda stack: stack["torch"].glibc,
        "torch_driver": lambda stack: _oldest_driver(stack["torch"].floor, stack),
    },
    "cuda": {
        "cuda_targets": lambda stack: comma_list(stack["cuda"].targets),
        "cuda_gxx": lambda stack: stack["cuda"].gxx,
        "cuda_driver": lambda stack: _oldest_driver(stack["cuda"].floor, stack),
    },
    "deepspeed": {"deepspeed_std": lambda stack: stack["deepspeed"].std},
}


def blanks_for(subjects: Collection[Subject]) -> set[str]:
    """Return the blanks that the reason of a rule about `subjects` may have."""
    details = {blank for subject in subjects for blank in _DETAILS.get(subject, ())}
    return {*subjects, *details}


def fill_reason(reason: str, combination: Combination) -> str:
    values = dict(combination)
    for subject in combination:
        for blank, read in _DETAILS.get(subject, {}).items():
            values[blank] = read(combination)
    return reason.format_map(values)
