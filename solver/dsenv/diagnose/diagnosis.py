"""Diagnose a log, a live environment or both, and return the findings, root cause first."""

from __future__ import annotations

import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from dsenv.context import Context
from dsenv.diagnose.cure.remedy import Remedy, is_of_toolchain, nearest_stack
from dsenv.diagnose.cure.requirements import is_mended_by_solve
from dsenv.diagnose.evidence import Evidence, PackageFinding, has_error
from dsenv.diagnose.facts import Facts
from dsenv.diagnose.findings import weigh
from dsenv.diagnose.logs.signatures import known_patterns
from dsenv.diagnose.read_log import read_log, read_output
from dsenv.diagnose.wheels import Wheels
from dsenv.errors import InputError
from dsenv.model.finding import Finding
from dsenv.model.machine import Target
from dsenv.table.model import Table
from dsenv.util.text import comma_list

if TYPE_CHECKING:
    from dsenv.diagnose.live.environment import LiveEnvironment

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
        is_offered = self.remedy and (not self.has_error or self.remedy.command in self.findings[0].fix)
        command = self.remedy.command if self.remedy and is_offered else None
        return {"findings": [asdict(finding) for finding in self.findings], "known": self.known, "solve": command}


def diagnose(
    context: Context, log: BinaryIO | str | Path | None, python: str | None, target: Target | None, *, build: bool
) -> Diagnosis:
    """The environment of `python` is examined too if that is given, if there is no log, or with `build`."""
    evidence = Evidence(Facts(context.table), wheels=Wheels(context))
    environment = None
    if isinstance(log, str | Path):
        _read_log_file(evidence, log)
    elif log:
        read_log(evidence, log, "Standard input")
    if python or build or not log:
        from dsenv.diagnose.live.examine import examine

        environment, target = examine(evidence, python, target, context.progress, build=build)
    elif target:
        evidence.facts.state_machines(target)

    findings, facts = weigh(evidence), evidence.facts
    faults = [finding for finding in findings if finding.severity != "note"]
    remedy = nearest_stack(facts, faults, target) if faults or environment else None
    if faults:
        findings[0] = _with_cures(findings[0], facts, remedy, environment)
    concerned = [name for finding in findings if isinstance(finding, PackageFinding) for name in finding.packages]
    return Diagnosis(tuple(map(_plain, findings)), _known(facts, concerned), remedy, environment)


def diagnose_output(table: Table, output: str) -> tuple[Finding, ...]:
    """Return the findings in what a failed proof printed."""
    evidence = Evidence(Facts(table))
    read_output(evidence, output, with_facts=True)
    return tuple(map(_plain, weigh(evidence)))


def _read_log_file(evidence: Evidence, path: str | Path) -> None:
    try:
        with open(path, "rb") as stream:
            read_log(evidence, stream, str(path))
    except (FileNotFoundError, IsADirectoryError) as error:
        raise InputError("file-not-found", f"Cannot read the log {path}: {error.strerror}.") from error


def _plain(finding: Finding) -> Finding:
    return Finding(finding.code, finding.severity, finding.message, finding.evidence, finding.fix)


def _with_cures(finding: Finding, facts: Facts, remedy: Remedy | None, environment: LiveEnvironment | None) -> Finding:
    """Add what dsenv can do to the fix: the smallest cure first."""
    described = known_patterns().codes.get(finding.code)
    if facts.platform == "windows" and described and described.on_windows:
        return replace(finding, fix=described.on_windows)
    if not remedy or not is_mended_by_solve(facts, finding):
        return finding
    lines = [finding.fix] if finding.fix else []
    if is_of_toolchain(finding) and remedy.keeps_packages and not (environment and environment.is_dsenvs):
        python = shlex.quote(str(environment.python)) if environment else "python"
        lines.insert(0, f"Give it a toolchain that fits, with its packages untouched: dsenv attach --python {python}")
        lines[1:2] = [f"By hand: {line}" if described else line for line in lines[1:2]]
    if remedy.changes and not isinstance(finding, PackageFinding):
        lines.append(f"With the rest as it is, this fits: {' and '.join(remedy.changes)}.")
    lines.append(f"Or a whole environment that fits: {remedy.command}")
    return replace(finding, fix="\n".join(lines))


def _known(facts: Facts, packages: list[str]) -> dict[str, str]:
    known = {}
    for name, title in (_TITLES | {name: name for name in packages if name not in _TITLES}).items():
        if fact := facts.known.get(name):
            known[title] = fact.shown or fact.value
    if facts.gpus:
        known["GPU"] = comma_list(seen.gpu for seen in facts.gpus.values())
    return known
