"""Plans and smoke reports as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from dsenv.cli.terminal import printable, styled

if TYPE_CHECKING:
    from dsenv.cluster.verify import ClusterReport
    from dsenv.model.finding import Finding
    from dsenv.smoke.report import Report
    from dsenv.stack.model import Plan, Stack

_EVIDENCE = {
    "built": "built (this stack has a recorded real build)",
    "derived": "derived (it passes the table's rules, but has no recorded build; `dsenv create` will try it)",
}
_LEVELS = {
    "gpu": "the ops compile, load and run on this machine's GPU",
    "build": "the ops compile, link and load as they would on the target GPU nodes",
    "cpu": "the CPU ops compile, load and compute correctly",
}


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    widths = [max(len(click.unstyle(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (width - len(click.unstyle(cell))) for cell, width in zip(row, widths, strict=True))
        yield (indent + "  ".join(cells)).rstrip()


def stack_lines(stack: Stack) -> Iterator[str]:
    toolkit = (
        f"{stack.cuda_channel}, or {stack.cuda_label}" if stack.cuda_channel == "conda-forge" else stack.cuda_channel
    )
    parts = [
        ("torch", "torch", "PyPI" if stack.torch_index == "pypi" else "PyTorch index"),
        ("deepspeed", "DeepSpeed", ""),
        ("cuda", "nvcc", toolkit),
        ("gxx", "g++", ""),
        ("python", "Python", ""),
    ]
    rows = [
        (name, getattr(stack, part), stack.reasons.get(part, "") + (f" (from {source})" if source else ""))
        for part, name, source in parts
        if getattr(stack, part)
    ]
    yield from columns([*rows, *(("also", cap, stack.reasons.get(cap, "")) for cap in stack.constraints)])
    yield f"Evidence: {_EVIDENCE[stack.evidence]}"


def plan_lines(plan: Plan) -> Iterator[str]:
    yield from (f"For {machine.label}" for machine in plan.target.machines)
    yield from stack_lines(plan.stack)
    if plan.not_newer:
        yield "Why nothing newer:"
        yield from (f"  - {reason}" for reason in plan.not_newer)


def finding_lines(finding: Finding) -> Iterator[str]:
    yield f"{styled(finding.severity, f'{finding.severity}[{finding.code}]')}: {printable(finding.message)}"
    yield from (f"  | {line}" for line in printable(finding.evidence).splitlines())
    if finding.fix:
        yield "  fix: " + printable(finding.fix).replace("\n", "\n       ")


def report_lines(report: Report) -> Iterator[str]:
    yield f"{report.prefix}: {report.stack}"
    yield from columns([(styled(step.status), step.name, printable(step.detail)[:200]) for step in report.steps])
    if report.added:
        yield f"Installed, but not in the lock: {', '.join(report.added)}"
    if report.repeated:
        yield "Nothing has changed since this smoke build, so it was not run again. `dsenv verify` runs it."
    if report.passed:
        yield f"Proven ({report.level} level): {_LEVELS[report.level]}."
    if not report.failed:
        yield from (f"Not proven: {gap}." for gap in report.not_proven)
        return
    if report.level != "none":
        yield "The smoke build passed, but the environment is no longer what the lock says. `dsenv create` restores it."
        return
    yield "The smoke build failed." + (" The previous environment was left in place." if report.kept_previous else "")
    yield from _failure_lines(report)


def _failure_lines(report: Report) -> Iterator[str]:
    if report.error:
        yield f"First error: {printable(report.error)}"
    for finding in report.findings[:1]:
        yield from finding_lines(finding)
    yield f"Full log: {report.log}"


def cluster_lines(report: ClusterReport) -> Iterator[str]:
    from dsenv.cluster.survey import by_reason
    from dsenv.util.text import short_list

    rows = [("result", "level", "tested on", "stands for", "machine", "CPU")]
    for kind in report.kinds:
        status, level = "skipped", "none"
        if kind.report:
            status, level = "failed" if kind.report.failed else "passed", kind.report.level
        rows.append(
            (styled(status), level, kind.node or "-", short_list(kind.machine.nodes), str(kind.machine), kind.cpu)
        )
    yield from columns(rows, "")
    yield f"Packages: {printable(report.packages.detail)}."
    yield from (f"Not reached: {printable(line)}." for line in by_reason(report.unreached))
    for kind in report.kinds:
        if not kind.report or not kind.report.failed:
            yield from (f"Not proven on {kind.node}: {gap}." for gap in (kind.report.not_proven if kind.report else ()))
        elif kind.report.log:
            yield f"The smoke build failed on {kind.node}."
            yield from _failure_lines(kind.report)
        else:
            yield f"The lock does not fit {kind.node}: {kind.report.error}."
