"""What a smoke build found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dsenv.model.finding import Finding
from dsenv.stack.model import Stack

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


@dataclass(frozen=True)
class Step:
    name: str
    status: str
    detail: str
    seconds: float = 0


@dataclass(frozen=True, kw_only=True)
class Report:
    prefix: Path
    stack: Stack
    steps: tuple[Step, ...] = ()
    # "gpu": ops ran on a GPU. "build": they compile and load as on a GPU node. "cpu": a target without GPUs works.
    level: str = "none"
    not_proven: tuple[str, ...] = ("anything: the smoke build was not run",)
    error: str = ""  # the first real error in the log
    findings: tuple[Finding, ...] = ()
    log: Path | None = None
    kept_previous: bool = False  # a failed successor was discarded
    added: tuple[str, ...] = ()  # installed, and not in the lock
    repeated: bool = False  # nothing has changed since this result, so the smoke build was not run again

    @property
    def failed(self) -> bool:
        return any(step.status == FAILED for step in self.steps)

    @property
    def passed(self) -> bool:
        return self.level != "none" and not self.failed

    def to_json(self) -> dict[str, Any]:
        paths = {"prefix": str(self.prefix), "log": str(self.log) if self.log else None}
        return {"passed": self.passed} | asdict(self) | paths
