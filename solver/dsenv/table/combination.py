"""A combination: rows for some of the stack's parts, and perhaps a machine's facts, for the rules to judge."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypedDict, cast

from packaging.version import Version

from dsenv.model.machine import Driver, Gpu
from dsenv.model.parts import PARTS, Part, Subject
from dsenv.table.rows import DeepSpeed, Row, Series, Toolkit, Torch

Value = Row | Gpu | Driver | Version  # what a subject can be


class Combination(TypedDict, total=False):
    """The solver's answer has every part, apart from `cuda` for a target without a GPU."""

    torch: Torch
    deepspeed: DeepSpeed
    cuda: Toolkit
    gxx: Series
    python: Series
    gpu: Gpu
    driver: Driver
    glibc: Version


def combine(pairs: Iterable[tuple[Subject, Value]]) -> Combination:
    """Make a combination in code that treats all subjects alike."""
    return cast(Combination, dict(pairs))


def rows_of(combination: Combination) -> dict[Part, Row]:
    """Return the combination's parts in their usual order, without the machine's facts."""
    return {part: combination[part] for part in PARTS if part in combination}
