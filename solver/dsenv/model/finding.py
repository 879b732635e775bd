"""One thing that the doctor found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")  # most severe first


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    evidence: str  # the lines or facts that show it
    fix: str
