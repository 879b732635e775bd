"""A request as the user made it, and as the solver needs it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from dsenv.stack.request import Request


@dataclass(frozen=True)
class Inputs:
    given: Request
    request: Request
    base: Path
    digest: str = ""
    warnings: tuple[str, ...] = ()


def expand(given: Request, base: Path) -> Inputs:
    return Inputs(given, given, base)
