"""Diagnose a log, a live environment or both, and return the findings, root cause first."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from dsenv.context import Context
from dsenv.doctor.evidence import Evidence
from dsenv.doctor.facts import Facts
from dsenv.doctor.findings import has_error, weigh
from dsenv.doctor.read_log import read_log, read_output
from dsenv.doctor.remedy import Remedy, nearest_stack
from dsenv.errors import InputError
from dsenv.model.finding import Finding
from dsenv.model.machine import Target
from dsenv.table.model import Table
from dsenv.util.text import comma_list

if TYPE_CHECKING:
    from dsenv.doctor.live.environment import LiveEnvironment

# The facts that a report shows, with their titles.
_TITLES = {
    "torch": "torch",
    "torch_cuda": "torch's CUDA",
    "deepspeed": "DeepSpeed",
    "nvcc": "nvcc",
    "gxx": "g++",
    "libstdc++": "libstdc++",
    "python": "Python",
    "driver": "driver",
}


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]  # root cause first
    known: dict[str, str]  # versions, by their titles
    remedy: Remedy | None
    environment: LiveEnvironment | None

    @property
    def has_error(self) -> bool:
        return has_error(self.findings)

    def to_json(self) -> dict[str, Any]:
        command = self.remedy.command if self.remedy else None
        return {"findings": [asdict(finding) for finding in self.findings], "known": self.known, "solve": command}


def diagnose(
    context: Context, log: BinaryIO | str | Path | None, python: str | None, target: Target | None, *, build: bool
) -> Diagnosis:
    """The environment of `python` is examined too if that is given, if there is no log, or with `build`."""
    evidence = Evidence(Facts(context.table))
    environment = None
    if isinstance(log, str | Path):
        _read_log_file(evidence, log)
    elif log:
        read_log(evidence, log, "Standard input")
    if python or build or not log:
        from dsenv.doctor.live.examine import examine

        environment, target = examine(evidence, python, target, context.progress, build=build)
    elif target:
        evidence.facts.state_machines(target)

    findings = weigh(evidence)
    faults = [finding.code for finding in findings if finding.severity != "note"]
    remedy = nearest_stack(evidence.facts, faults, target) if faults or environment else None
    if remedy and faults:
        first = next(index for index, finding in enumerate(findings) if finding.severity != "note")
        findings[first] = _with_remedy(findings[first], remedy)
    return Diagnosis(tuple(findings), _known(evidence.facts), remedy, environment)


def diagnose_output(table: Table, output: str) -> tuple[Finding, ...]:
    """Return the findings in what a failed smoke build printed."""
    evidence = Evidence(Facts(table))
    read_output(evidence, output, with_facts=True)
    return tuple(weigh(evidence))


def _read_log_file(evidence: Evidence, path: str | Path) -> None:
    try:
        with open(path, "rb") as stream:
            read_log(evidence, stream, str(path))
    except (FileNotFoundError, IsADirectoryError) as error:
        raise InputError("file-not-found", f"Cannot read the log {path}: {error.strerror}.") from error


def _with_remedy(finding: Finding, remedy: Remedy) -> Finding:
    lines = [finding.fix] if finding.fix else []
    if remedy.changes:
        lines.append(f"With the rest as it is, this fits: {' and '.join(remedy.changes)}.")
    lines.append(f"Or a whole environment that fits: {remedy.command}")
    return replace(finding, fix="\n".join(lines))


def _known(facts: Facts) -> dict[str, str]:
    known = {}
    for name, title in _TITLES.items():
        if fact := facts.known.get(name):
            known[title] = fact.shown or fact.value
    if facts.gpus:
        known["GPU"] = comma_list(seen.gpu for seen in facts.gpus.values())
    return known
