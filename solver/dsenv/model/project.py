"""What a project says beyond its dependency files: what its code takes from packages, and what its authors ran."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import Requirement

from dsenv.model.requirements import parse_requirement


@dataclass(frozen=True)
class Use:
    """A name that some code takes from a package, perhaps with a keyword argument of a call to it."""

    dotted: str
    argument: str = ""

    @property
    def module(self) -> str:
        return self.dotted.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.dotted}({self.argument}=)" if self.argument else self.dotted


@dataclass(frozen=True)
class PlacedUse:
    use: Use
    place: str  # FILE:LINE
    is_import: bool  # without it, the code fails on its first lines


@dataclass(frozen=True)
class Noted:
    """A requirement that the authors installed, and that does not bind. That on Python has the name `python`."""

    requirement: str
    place: str


@dataclass(frozen=True)
class ProjectFacts:
    uses: tuple[PlacedUse, ...] = ()  # each with the first place that has it
    notes: tuple[Noted, ...] = ()

    @cached_property
    def noted(self) -> tuple[Requirement, ...]:
        """The notes' requirements, parsed."""
        return tuple(parse_requirement(note.requirement) for note in self.notes)

    @cached_property
    def needed(self) -> dict[str, str]:
        """Each top-level module that must be there, with the first place that imports it."""
        return {placed.use.module: placed.place for placed in reversed(self.uses) if placed.is_import}
