"""Plans, findings and reports of the proof as text."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from dsenv.cli.render.builds import build_lines, ops_line
from dsenv.cli.terminal import is_verbose, printable, styled

if TYPE_CHECKING:
    from dsenv.cluster.across import JobReport
    from dsenv.cluster.verify import ClusterReport, NodeKind
    from dsenv.model.finding import Finding
    from dsenv.proof.report import Level, Report, Status
    from dsenv.stack.model import Added, Evidence, Plan, Stack
    from dsenv.table.model import Table

_MOST_NOTED = 5
_EVIDENCE: dict[Evidence, str] = {
    "built": "built (the ops were really built with these parts; `dsenv create` tries your other packages)",
    "derived": "derived (it passes the table's rules, but has no recorded build; `dsenv create` will try it)",
}
_PROVEN: dict[Level, str] = {
    "gpu": "the ops compile, load and run on this machine's GPU",
    "build": "the ops compile, link and load as they would on the target GPU nodes",
    "cpu": "the CPU ops compile, load and compute correctly",
}


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    """Yield the rows with their cells lined up. A cell may hold colour codes."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        yield (indent + "  ".join(cells)).rstrip()


def _width(cell: str) -> int:
    return len(click.unstyle(cell))


def stack_lines(stack: Stack) -> Iterator[str]:
    reasons = stack.reasons
    torch_source = "PyPI" if stack.torch_index == "pypi" else "PyTorch index"
    rows = [
        ("torch", stack.torch, f"{reasons['torch']} (from {torch_source})"),
        ("DeepSpeed", stack.deepspeed, reasons["deepspeed"]),
    ]
    if stack.cuda:
        source = f"conda-forge, or {stack.cuda_label}" if stack.cuda_channel == "conda-forge" else stack.cuda_channel
        rows.append(("nvcc", stack.cuda, f"{reasons['cuda']} (from {source})"))
    rows += [("g++", stack.gxx, reasons["gxx"]), ("Python", stack.python, reasons["python"])]
    noted = [added for added in stack.added if added.by == "notes"]
    shown = [added for added in stack.added if added not in noted or len(noted) <= _MOST_NOTED]
    rows += [("also", added.requirement, _why_added(added)) for added in shown]
    if len(noted) > _MOST_NOTED:
        rows.append(("also", f"{len(noted)} pins", "from the authors' notes; the lock lists them under `added`"))
    yield from columns(rows)
    yield f"Evidence: {_EVIDENCE[stack.evidence]}"


def brief_stack_lines(stack: Stack) -> Iterator[str]:
    """Yield the stack, each package that the user did not ask for, and the names of those that are held back."""
    from dsenv.util.text import short_list

    yield f"Stack: {stack}"
    yield from columns([("+", added.requirement, _why_added(added)) for added in stack.added if added.install])
    if limits := [added for added in stack.added if not added.install]:
        listed = short_list([added.requirement for added in limits])
        yield f"Held to {listed}. `dsenv why {limits[0].name}` tells why."


def _why_added(added: Added) -> str:
    found = " (found by `dsenv fix`)" if added.by == "fix" else ""
    return printable(added.reason) + found


def plan_lines(plan: Plan, table: Table) -> Iterator[str]:
    for machine in plan.target.machines:
        yield f"For {machine.label}"
    yield from stack_lines(plan.stack)
    yield from build_lines(table, plan.builds, plan.native)
    yield ops_line(table, plan.stack)
    if reasons := [reason for reason in plan.not_newer if f"{reason}." not in plan.warnings]:
        yield "Why nothing newer:"
        for reason in reasons:
            yield f"  - {reason}"


def finding_lines(finding: Finding) -> Iterator[str]:
    title = styled(finding.severity, f"{finding.severity}[{finding.code}]")
    yield f"{title}: {printable(finding.message)}"
    for line in printable(finding.evidence).splitlines():
        yield f"  | {line}"
    if finding.fix:
        yield "  fix: " + printable(finding.fix).replace("\n", "\n       ")


def report_lines(report: Report) -> Iterator[str]:
    """Yield what failed, what passed and what is not proven. Only -v lists every check."""
    place = os.path.relpath(report.prefix) if report.prefix.is_relative_to(os.getcwd()) else report.prefix
    if is_verbose() or not report.carried_over:
        yield f"{place}{f' ({report.env})' if report.env else ''}: {report.stack}"
    shown = [step for step in report.steps if is_verbose() or step.status == "failed"]
    yield from columns([(styled(step.status), step.name, printable(step.detail)[:200]) for step in shown])
    if report.added:
        yield f"Installed, but not in the lock: {', '.join(report.added)}"
    if report.passed:
        yield from _passed_lines(report)
    if not report.failed:
        for gap in report.not_proven:
            yield f"Not proven: {printable(gap)}."
    elif report.level != "none":
        yield "The proof passed, but the environment is no longer what the lock says. `dsenv create` restores it."
    else:
        outcome = " The previous environment was left in place." if report.kept_previous else ""
        yield f"{'The proof failed' if report.failed_output else 'The ops work, and the proof failed'}.{outcome}"
        yield from _failure_lines(report)


def _passed_lines(report: Report) -> Iterator[str]:
    from dsenv.proof.report import SCRIPTS

    ran = [step for step in report.steps if step.status == "passed" and step.name not in report.carried_over]
    if report.repeated:
        yield "Nothing has changed since the last proof. `dsenv verify` runs it again."
    elif ran:
        yield f"{styled('passed', 'Passed')}: {', '.join(dict.fromkeys(step.topic for step in ran))}."
    if report.carried_over:
        yield "The other checks passed before, and this change cannot affect them."
    for step in ran:
        if step.topic == SCRIPTS and step.detail:
            yield f"The {printable(step.name)} work {printable(step.detail)}."
    if is_verbose() or not report.carried_over:
        yield f"Proven ({report.level} level): {_PROVEN[report.level]}."


def _failure_lines(report: Report) -> Iterator[str]:
    if report.error and not report.packages_failed:
        yield f"First error: {printable(report.error)}"
    for finding in report.findings if report.packages_failed else report.findings[:1]:
        yield from finding_lines(finding)
    yield f"Full log: {report.log}"


def cluster_lines(report: ClusterReport) -> Iterator[str]:
    from dsenv.cluster.survey import grouped_by_reason

    header = ("result", "level", "tested on", "stands for", "machine", "CPU")
    if report.kinds:
        yield from columns([header, *map(_kind_row, report.kinds)], indent="")
    if report.packages.status != "skipped":
        yield f"Packages: {printable(report.packages.detail)}."
    for line in grouped_by_reason(report.unreached):
        yield f"Not reached: {printable(line)}."
    for kind in report.kinds:
        if kind.report:
            yield from _node_lines(kind.node, kind.report)
    yield from _job_lines(report.job)


def _job_lines(job: JobReport) -> Iterator[str]:
    from dsenv.util.text import short_list

    if job.status != "skipped":
        yield f"The job across the nodes {styled(job.status)}: {printable(job.detail)}."
    for fault in job.findings:
        yield from finding_lines(replace(fault.finding, message=f"{short_list(fault.nodes)}: {fault.finding.message}"))
    for gap in job.not_proven:
        yield f"Not proven: {printable(gap)}."
    if job.status == "failed" and job.log:
        yield f"Full log: {job.log}"


def _kind_row(kind: NodeKind) -> tuple[str, ...]:
    from dsenv.util.text import short_list

    status: Status = "skipped"
    level: Level = "none"
    if kind.report:
        status = "failed" if kind.report.failed else "passed"
        level = kind.report.level
    return styled(status), level, kind.node or "-", short_list(kind.machine.nodes), str(kind.machine), kind.cpu


def _node_lines(node: str, report: Report) -> Iterator[str]:
    if not report.failed:
        for gap in report.not_proven:
            yield f"Not proven on {node}: {gap}."
    elif report.log:
        yield f"The proof failed on {node}."
        yield from _failure_lines(report)
    elif report.findings:
        yield f"{node}: {printable(report.error)}"
    else:
        yield f"The lock does not fit {node}: {report.error}."
