"""Why a package is not newer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

Cause = Literal["pin", "package", "rule", "fix", "driver", "gpu", "glibc", "date", "environment"]
CAUSES: tuple[Cause, ...] = get_args(Cause)


@dataclass(frozen=True)
class Hold:
    """One thing that keeps a package from being newer."""

    cause: Cause
    text: str
    requirement: str = ""  # the range that it allows, if it has one


@dataclass(frozen=True, order=True)
class HeldBack:
    """A package that would be newer on other machines, as a lock records it."""

    package: str
    version: str  # what it would be
    by: Cause  # "glibc" or "driver"
    needs: str = ""  # the glibc or the driver with which it would be that

    def __str__(self) -> str:
        machines = f"{self.by} {self.needs}" if self.needs else f"a newer {self.by}"
        return f"with {machines} it would be {self.version}"
