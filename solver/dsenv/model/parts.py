"""The names of a stack's five parts, and of the facts that a machine brings."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

Part = Literal["torch", "deepspeed", "cuda", "gxx", "python"]
MachineFact = Literal["gpu", "driver", "glibc"]
Subject = Part | MachineFact  # whatever a rule can be about

PARTS: tuple[Part, ...] = ("torch", "deepspeed", "cuda", "gxx", "python")  # in the order in which the solver picks
MACHINE_FACTS: tuple[MachineFact, ...] = ("gpu", "driver", "glibc")
PART_TITLES: dict[Part, str] = {
    "torch": "torch",
    "deepspeed": "DeepSpeed",
    "cuda": "CUDA toolkit",
    "gxx": "g++",
    "python": "Python",
}
# The parts that are Python packages, which requirements can name.
PACKAGE_PARTS: tuple[Part, ...] = ("torch", "deepspeed")
# What every environment gets besides, and why.
ALWAYS_INSTALLED = {
    "setuptools": "torch and DeepSpeed import it",
    "pip": "it keeps `pip install` inside the environment",
}


def parts_among(subjects: Collection[Subject]) -> frozenset[Part]:
    """Return the subjects that are parts, and not facts of a machine."""
    return frozenset(part for part in PARTS if part in subjects)
