"""Run one short job across the nodes, through the launcher that real jobs use, and say what is wrong if it fails."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dsenv.cluster.job import Job, NodeFinding, all_at_once
from dsenv.cluster.launcher import JobToStart, Launcher
from dsenv.cluster.network_faults import network_faults
from dsenv.cluster.survey import Node
from dsenv.errors import DsenvError, SurroundingsError
from dsenv.install.environment import Environment
from dsenv.install.toolkit.build_settings import read_settings
from dsenv.model.finding import Finding
from dsenv.proof.checks.gpus import BUSY
from dsenv.proof.checks.node import PROGRAM
from dsenv.proof.node import NodeFacts, faults_of, said_in
from dsenv.proof.prove import save_log
from dsenv.proof.report import Status
from dsenv.util import process
from dsenv.util.first_error import first_error
from dsenv.util.progress import Progress
from dsenv.util.text import counted, short_list
from dsenv.util.variables import number_in

_USUAL_PORT = 29500
_MOST_GPUS = 16
_LEAST_PATIENCE = {"gloo": 8, "nccl": 40}  # seconds
_OF_THE_NETWORK = re.compile(
    r"(?i)in vain|conn|socket|timed? ?out|rendezvous|gloo|nccl|ChildFailed|Signal|wrong numbers"
)


@dataclass(frozen=True)
class JobReport:
    status: Status
    detail: str
    nodes: tuple[str, ...] = ()
    findings: tuple[NodeFinding, ...] = ()
    not_proven: tuple[str, ...] = ()
    bandwidth: float = 0  # bytes per second
    log: Path | None = None

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return vars(self) | {"findings": findings, "log": str(self.log) if self.log else None}


def run_across(environment: Environment, launcher: Launcher, nodes: Sequence[Node], progress: Progress) -> JobReport:
    """`nodes` fit the environment. Those without GPUs, or all if the lock has none, have none in their machine."""
    try:
        if len(nodes) < 2:
            return _skipped("fewer than two nodes can take part")
        with launcher.holding([node.name for node in nodes]) as (held, names):
            report = _run(environment, held, [node for node in nodes if node.name in names], progress)
    except DsenvError as error:
        if error.code == "no-nodes":
            return _skipped(error.message.rstrip("."))
        finding = Finding(error.code, "error", error.message, "", error.hint)
        return JobReport("failed", "it cannot be started", findings=(NodeFinding(("this machine",), finding),))
    if left_out := [node.name for node in nodes if node.name not in report.nodes]:
        report = replace(report, not_proven=(*report.not_proven, f"a job on {short_list(left_out)}"))
    return report


def _skipped(reason: str) -> JobReport:
    return JobReport("skipped", reason, not_proven=(f"a job across nodes: {reason}",))


def _run(environment: Environment, launcher: Launcher, nodes: list[Node], progress: Progress) -> JobReport:
    port = int(number_in("MASTER_PORT", _USUAL_PORT, "a port", least=1))
    job = Job(launcher, environment.home / "bin/python", launcher.passed_on(), port)
    has_gpus = all(node.machine.gpus and node.may_have_gpu for node in nodes)
    job.backend = "nccl" if has_gpus else "gloo"
    with progress.step(f"Looking at {counted(len(nodes), 'node')}"):
        broken, found = _look_at(job, [node.name for node in nodes], read_settings(environment).get("identity", ""))
    names = (*job.facts, *(name for finding in broken for name in finding.nodes))
    if broken:
        return JobReport("failed", "it cannot be started", tuple(dict.fromkeys(names)), _grouped([*broken, *found]))
    if len(job.facts) < 2:
        return _skipped("fewer than two nodes have a free GPU")
    _choose_master(job)
    devices = _devices(job)
    with progress.step(f"Running a job on {counted(len(job.facts), 'node')}"), _program_on_nodes(job) as program:
        seconds = launcher.timeout + 4 * job.patience
        ended = launcher.start(
            JobToStart(job.python, (program, "rank"), devices, job.master, port, job.patience, seconds)
        )
    log = save_log(ended.output, "job")
    speeds = [said["bandwidth"] for said in said_in(ended.output) if said["stage"] == "passed"]
    ranks = sum(map(len, devices.values()))
    if len(speeds) < ranks:
        with progress.step("Testing the nodes in pairs"):
            found = _causes(job, ended, found)
        return JobReport("failed", f"{len(speeds)} of {ranks} ranks passed", names, _grouped(found), log=log)
    who = f"{counted(ranks, 'rank')} on {counted(len(names), 'node')}"
    detail = f"{who} got right results by {job.backend}, at {min(speeds) / 1e9:.3g} GB/s"
    gaps: tuple[str, ...] = (
        () if has_gpus else ("NCCL between the nodes: gloo stood in for it, as not all of them have a GPU to use",)
    )
    gaps += tuple(f"some GPUs of {node}" for node in devices if has_gpus and _has_more_gpus(job, node, devices[node]))
    status: Status = "failed" if any(fault.finding.severity == "error" for fault in found) else "passed"
    return JobReport(status, detail, names, _grouped(found), gaps, min(speeds), log)


def _choose_master(job: Job) -> None:
    """MASTER_ADDR counts if it is that of a node in the job, which then comes first."""
    named = os.environ.get("MASTER_ADDR", "")
    for node, facts in job.facts.items():
        if named and not named.startswith("127.") and named in (node, facts.hostname, *facts.interfaces.values()):
            job.master, job.facts = named, {node: facts, **job.facts}
            return
    head = next(iter(job.facts))
    job.master = job.launcher.master_address(head, job.facts[head].first_address)


def _look_at(job: Job, nodes: list[str], identity: str) -> tuple[list[NodeFinding], list[NodeFinding]]:
    """Fill in the job's facts. Return the faults with which no job could start, and the others."""
    options = {
        "folder": os.getcwd(),
        "port": job.port,
        "with_torch": True,
        "gpus": _MOST_GPUS * (job.backend == "nccl"),
    }
    start = time.monotonic()
    answers = all_at_once(lambda node: job.ask(node, "describe", {}, **options), nodes)
    # The ranks start as unevenly as this did, and many take longer to connect.
    job.patience = _LEAST_PATIENCE[job.backend] + time.monotonic() - start + len(nodes) / 8
    broken = []
    for node, answer in zip(nodes, answers, strict=True):
        if finding := _obstacle(answer, job, is_head=not job.facts):
            broken.append(NodeFinding((node,), finding))
        elif job.backend == "gloo" or answer["gpus"].get("gpus"):
            job.facts[node] = NodeFacts(**answer)
    found = [
        NodeFinding((node,), fault) for node, facts in job.facts.items() for fault in faults_of(facts, job.backend)
    ]
    return broken, [*_differences(job, identity), *found]


def _obstacle(answer: dict[str, Any], job: Job, *, is_head: bool) -> Finding | None:
    if error := answer.get("error") or answer.get("torch_error"):
        fix = "Every node must have the environment at the same path, and no LD_PRELOAD or PYTHONPATH that breaks it."
        return Finding("nodes-differ", "error", "The environment does not start there.", error, fix)
    if answer["gpus"] and answer["gpus"]["code"] != BUSY:
        return Finding(answer["gpus"]["code"], "error", answer["gpus"]["message"], "", "")
    if is_head and not answer["is_port_free"]:
        message = f"It is the master, and another program listens on its port {job.port}."
        return Finding("port-in-use", "error", message, "", "Use another --master_port. For dsenv, set MASTER_PORT.")
    return None


def _differences(job: Job, identity: str) -> Iterator[NodeFinding]:
    """Of two sets of libraries that are equally common, the one with fewer files from elsewhere counts as right."""
    counts = Counter(tuple(facts.libraries) for facts in job.facts.values())
    home = str(job.python.parents[1])
    usual = max(counts, key=lambda files: (counts[files], -sum(home not in file for file in files)), default=())
    for node, facts in job.facts.items():
        faults = []
        if not facts.has_folder:
            faults.append((f"It has no folder {os.getcwd()}.", "", "Mount or copy the project at the same path."))
        if facts.identity != identity:
            faults.append(("Its copy of the environment is of another lock.", "", "Run `dsenv create` there."))
        elif tuple(facts.libraries) != usual:
            evidence = "\n".join(sorted(set(facts.libraries) - set(usual) or set(usual) - set(facts.libraries)))
            fix = "Look at LD_PRELOAD, LD_LIBRARY_PATH and PYTHONPATH in its shell's start-up files."
            faults.append(("Its torch loads other files than the other nodes' does.", evidence, fix))
        yield from (NodeFinding((node,), Finding("nodes-differ", "error", *fault)) for fault in faults)


def _has_more_gpus(job: Job, node: str, used: list[str]) -> bool:
    return bool(job.facts[node].gpus["count"] > len(used))


def _devices(job: Job) -> dict[str, list[str]]:
    """Return a device for each rank. DeepSpeed's launcher numbers them rightly only if all nodes have equally many."""
    if job.backend == "gloo":
        return {node: [""] for node in job.facts}
    free = {node: sorted(gpu["id"] for gpu in facts.gpus["gpus"]) for node, facts in job.facts.items()}
    count = min(map(len, free.values()))
    return {node: ids[:count] for node, ids in free.items()}


@contextmanager
def _program_on_nodes(job: Job) -> Iterator[str]:
    folder = f"/tmp/dsenv-job-{os.urandom(8).hex()}"
    arguments = {"gpu": job.backend == "nccl", "seconds": job.patience}
    try:
        answers = all_at_once(
            partial(job.ask, action="leave_program", variables={}, folder=folder, arguments=arguments), job.facts
        )
        for node, answer in zip(job.facts, answers, strict=True):
            if answer:
                raise SurroundingsError("no-nodes", f"its program could not be put on {node}: {answer['error']}")
        yield f"{folder}/{PROGRAM}"
    finally:
        all_at_once(lambda node: job.launcher.run(node, f"rm -rf {shlex.quote(folder)}", 30), job.facts)


def _causes(job: Job, ended: process.ProcessResult, found: list[NodeFinding]) -> list[NodeFinding]:
    """Return what was found before, with the causes of the job's failure in front."""
    suspects = {"interface-wrong", *(("hostname-loopback",) if job.backend == "gloo" else ())}
    known = [fault for fault in found if fault.finding.code in suspects]
    causes = [replace(fault, finding=replace(fault.finding, severity="error")) for fault in known]
    causes = causes or list(_crashes(job, ended.output)) or network_faults(job)
    if not causes and not any(fault.finding.severity == "error" for fault in found):
        evidence = first_error(ended.output) or ended.why_it_failed()
        finding = Finding("job-fails", "error", "Each pair of nodes works, and the whole job does not.", evidence, "")
        causes = [NodeFinding(tuple(job.facts), finding)]
    return [*causes, *(fault for fault in found if fault not in known)]


def _crashes(job: Job, output: str) -> Iterator[NodeFinding]:
    """Yield each node's own error, unless it only follows from the others' absence."""
    for node in job.facts:
        host = node.rpartition("@")[2]  # pdsh leaves out the user, and a domain that all nodes have
        label = "|".join(map(re.escape, (host, host.partition(".")[0])))
        own = "\n".join(re.findall(rf"(?m)^(?:{label}): (.*)", output))
        missing = re.search(r"(?m)^.*: No such file or directory$", own)
        error = next((said["error"] for said in said_in(own) if "error" in said), first_error(own))
        error = error or (missing[0] if missing and not said_in(own) else "")
        if error and not _OF_THE_NETWORK.search(error):
            yield NodeFinding(
                (node,), Finding("rank-fails", "error", "Its part of the job fails by itself.", error, "")
            )


def _grouped(findings: list[NodeFinding]) -> tuple[NodeFinding, ...]:
    nodes: dict[Finding, list[str]] = {}
    for fault in findings:
        nodes.setdefault(fault.finding, []).extend(fault.nodes)
    return tuple(NodeFinding(tuple(names), finding) for finding, names in nodes.items())
