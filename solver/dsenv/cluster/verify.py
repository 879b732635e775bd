"""Run the proof on one node of each kind, and then a job across the nodes."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dsenv.cluster.across import JobReport, run_across
from dsenv.cluster.launcher import Launcher
from dsenv.cluster.node_runner import NodeRunner
from dsenv.cluster.survey import NODES_AT_ONCE, Node, survey_nodes
from dsenv.context import Context
from dsenv.errors import DsenvError, SurroundingsError
from dsenv.install.environment import Environment
from dsenv.install.state import read_origin
from dsenv.install.verify import Comparison, compare_with_lock
from dsenv.lock.choose import fitting
from dsenv.lock.format.read import read_lock, read_locks
from dsenv.lock.model import Lock
from dsenv.lock.suitability import misfits
from dsenv.model.finding import Finding
from dsenv.model.machine import Machine
from dsenv.model.profile import machine_to_data
from dsenv.proof.checks.gpus import CANNOT_START
from dsenv.proof.checks.probe import GPU_STEP
from dsenv.proof.project import read_project
from dsenv.proof.prove import Proof
from dsenv.proof.report import Report, Step
from dsenv.util.threads import in_parallel

_NODES_TO_TRY = 3  # of each kind


@dataclass(frozen=True)
class NodeKind:
    """Nodes with the same GPUs, driver, glibc and CPU features. One stands for them all."""

    machine: Machine  # has the nodes' names
    cpu: str
    node: str = ""  # the one that was tested
    report: Report | None = None  # None if none of them could be

    def to_json(self) -> dict[str, Any]:
        return {
            "nodes": self.machine.nodes,
            "machine": machine_to_data(self.machine),
            "cpu": self.cpu,
            "tested": self.node or None,
            "report": self.report.to_json() if self.report else None,
        }


@dataclass(frozen=True)
class ClusterReport:
    packages: Step  # the comparison with the lock, made on this machine
    kinds: tuple[NodeKind, ...]
    unreached: Mapping[str, str]
    job: JobReport

    @property
    def failed(self) -> bool:
        return "failed" in (self.packages.status, self.job.status) or any(
            kind.report and kind.report.failed for kind in self.kinds
        )

    @property
    def passed(self) -> bool:
        has_run = all(kind.report for kind in self.kinds) if self.kinds else self.job.status == "passed"
        return has_run and not self.failed

    def to_json(self) -> dict[str, Any]:
        kinds = [kind.to_json() for kind in self.kinds]
        return {
            "passed": self.passed,
            "packages": self.packages.to_json(),
            "kinds": kinds,
            "unreached": self.unreached,
            "job": self.job.to_json(),
        }


def verify_on_nodes(context: Context, environment: Environment, launcher: Launcher, *, only_job: bool) -> ClusterReport:
    """Compare the packages with the lock here, test all kinds of node at once, and run a job across the nodes."""
    if only_job:
        survey, lock = survey_nodes(context, launcher), read_lock(environment.lock)
        job = run_across(environment, launcher, _fitting(context, lock, survey.nodes), context.progress)
        return ClusterReport(Step("packages", "skipped", "not compared with the lock"), (), survey.unreached, job)
    comparison = compare_with_lock(environment, context.progress)
    survey = survey_nodes(context, launcher)
    unreached = dict(survey.unreached)

    def test_kind(nodes: list[Node]) -> NodeKind:
        kind = NodeKind(replace(nodes[0].machine, nodes=tuple(node.name for node in nodes)), nodes[0].cpu)
        for node in nodes[:_NODES_TO_TRY]:
            try:
                report = _test_node(context, environment, comparison, launcher, node)
            except DsenvError as error:
                unreached[node.name] = error.message.rstrip(".")
                context.progress.warn(f"{node.name} could not be tested: {unreached[node.name]}.")
            else:
                return replace(kind, node=node.name, report=report)
        return kind

    kinds = in_parallel(test_kind, _by_kind(survey.nodes), NODES_AT_ONCE)
    proven = {name for kind in kinds if kind.report and kind.report.passed for name in kind.machine.nodes}
    nodes = _fitting(context, comparison.lock, [node for node in survey.nodes if node.name in proven])
    return ClusterReport(
        comparison.step, tuple(kinds), unreached, run_across(environment, launcher, nodes, context.progress)
    )


def _as_used(lock: Lock, node: Node) -> Machine:
    return node.machine if lock.stack.cuda else replace(node.machine, gpus=())


def _fitting(context: Context, lock: Lock, nodes: Sequence[Node]) -> list[Node]:
    used = [replace(node, machine=_as_used(lock, node)) for node in nodes]
    return [node for node in used if not misfits(lock, node.machine, context.table)]


def _by_kind(nodes: tuple[Node, ...]) -> list[list[Node]]:
    """Group the nodes. How many GPUs of a model they have does not matter."""
    groups: dict[tuple[Machine, str], list[Node]] = {}
    for node in nodes:
        one_of_each = tuple(replace(gpu, count=1) for gpu in node.machine.gpus)
        groups.setdefault((replace(node.machine, gpus=one_of_each), node.cpu), []).append(node)
    return list(groups.values())


def _test_node(
    context: Context, environment: Environment, comparison: Comparison, launcher: Launcher, node: Node
) -> Report:
    lock = comparison.lock
    machine = _as_used(lock, node)
    if problems := misfits(lock, machine, context.table):
        problems[0] += _other_environment(context, environment, node.machine)
        return Report(
            prefix=environment.home,
            stack=lock.stack,
            steps=(Step("fit", "failed", problems[0]),),
            not_proven=("anything: the lock does not fit",),
            error=problems[0],
        )
    runner = NodeRunner(launcher, node.name, node.may_have_gpu, must_have_gpu=bool(machine.gpus))
    targets = sorted({gpu.capability for gpu in machine.gpus or lock.target.gpus})
    proof = Proof(context, environment.prefix, lock, read_project(lock, environment.project), runner, with_ranks=True)
    try:
        build = proof.build_ops(targets, fresh=True, keep=comparison.is_intact, use_gpu=True)
    except SurroundingsError as error:
        if error.code != CANNOT_START:  # a busy node gives way to its like, and a broken one must not
            raise
        steps, finding = (Step(GPU_STEP, "failed", error.message),), Finding(error.code, "error", error.message, "", "")
        return Report(prefix=environment.home, stack=lock.stack, steps=steps, error=error.message, findings=(finding,))
    return comparison.completing(proof.run(build))


def _other_environment(context: Context, environment: Environment, machine: Machine) -> str:
    """Return the end of a sentence that names an environment of the same lock that does fit, or else ""."""
    origin = read_origin(environment)
    if not origin or not origin.env:
        return ""
    try:
        others = fitting(read_locks(origin.lock_file), machine, context.table)
    except DsenvError:
        return ""
    if not others:
        return ""
    name = others[0].name
    command = shlex.join(["dsenv", "create", origin.lock_file, "--env", name, "-p", f"{environment.home}-{name}"])
    return f". The environment {name} fits it: run `{command}` there"
