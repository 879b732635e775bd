"""A check is what the search tests: one of the table's rules for this target, or one of the user's pins."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from packaging.version import Version

from dsenv.model.machine import Driver, Gpu
from dsenv.model.parts import MACHINE_FACTS, Part, Subject
from dsenv.table.combination import Combination


@dataclass(frozen=True)
class Given:
    """Something that the user or their machine brings. A refusal names the givens that clash."""

    kind: Subject | Literal["package", "op", "option"]
    label: str  # how messages name it
    # The machine's own GPU or driver, or the version that a pin names.
    value: Gpu | Driver | Version | None = field(default=None, compare=False)

    @property
    def is_of_machine(self) -> bool:
        return self.kind in MACHINE_FACTS


@dataclass(frozen=True, eq=False)
class StackCheck:
    name: str
    parts: frozenset[Part]
    holds: Callable[[Combination], bool]
    explain: Callable[[Combination], str] | None = None  # says why it fails. A pin has none: its label says it all.
    given: Given | None = None

    @property
    def is_pin(self) -> bool:
        return self.explain is None


def pin(part: Part, given: Given, allows: Callable[[Combination], bool]) -> StackCheck:
    """Return the check for something that the user demands of one part."""
    return StackCheck(given.label, frozenset({part}), allows, given=given)
