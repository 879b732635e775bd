"""One diagnosis."""

from __future__ import annotations

from dataclasses import dataclass

ERROR, WARNING, NOTE = "error", "warning", "note"


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str
    evidence: str  # the lines or facts that show it
    fix: str
