"""What a proof found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from dsenv.model.finding import Finding
from dsenv.stack.model import Stack

Status = Literal["passed", "failed", "skipped"]
# What was proven. "gpu": ops ran on a GPU. "build": they compile and load as on a GPU node. "cpu": a target without
# GPUs works. "none": the proof failed, or was not run.
Level = Literal["gpu", "build", "cpu", "none"]
IMPORTS = "your imports"  # the one step for all imports that passed
SCRIPTS = "your scripts' imports"  # the topic of those steps
PACKAGES_AT_ODDS = "packages-at-odds"  # the code of a finding about a failed import or training run
BETWEEN_RANKS = "between-ranks"  # that about ranks that cannot reach each other
OWN_FAULT = "own-fault"  # and that about a command that fails on the user's own data, code or memory


@dataclass(frozen=True)
class Step:
    name: str
    status: Status
    detail: str
    seconds: float = 0
    topic: str = "the ops"  # what a summary calls it, together with its like

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "status": self.status, "detail": self.detail, "seconds": self.seconds}


@dataclass(frozen=True, kw_only=True)
class Report:
    prefix: Path
    stack: Stack
    steps: tuple[Step, ...] = ()
    level: Level = "none"
    not_proven: tuple[str, ...] = ("anything: the proof was not run",)
    error: str = ""  # the first real error in the log
    findings: tuple[Finding, ...] = ()  # the doctor's diagnosis of `failed_output`, or the packages at odds
    log: Path | None = None
    kept_previous: bool = False  # the new environment failed, and the previous one was left in place
    added: tuple[str, ...] = ()  # installed, and not in the lock
    repeated: bool = False  # nothing has changed since this result, so the proof was not run again
    env: str = ""  # its name, in a lock that has several environments
    carried_over: tuple[str, ...] = ()  # the checks that were not run again, as the change cannot affect them
    results: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)  # for the next proof to carry over
    failed_output: str = field(default="", repr=False)  # what the probe printed, if it failed

    @property
    def failed(self) -> bool:
        return any(step.status == "failed" for step in self.steps)

    @property
    def passed(self) -> bool:
        return self.level != "none" and not self.failed

    @property
    def packages_failed(self) -> bool:
        """Whether the ops passed, and an import or a training run failed."""
        return any(finding.code == PACKAGES_AT_ODDS for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "prefix": str(self.prefix),
            "stack": self.stack.to_json(),
            "steps": tuple(step.to_json() for step in self.steps),
            "level": self.level,
            "not_proven": self.not_proven,
            "error": self.error,
            "findings": tuple(map(asdict, self.findings)),
            "log": str(self.log) if self.log else None,
            "kept_previous": self.kept_previous,
            "added": self.added,
            "repeated": self.repeated,
            "env": self.env,
            "carried_over": self.carried_over,
        }
