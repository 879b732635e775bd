"""Run the smoke build on one node of each kind."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dsenv.cluster.launcher import Launcher
from dsenv.cluster.survey import AT_ONCE, Node, survey, why_no_answer
from dsenv.errors import DsenvError, SurroundingsError
from dsenv.install.environment import Prefix
from dsenv.lock.fit import misfits
from dsenv.lock.model import Lock
from dsenv.model.machine import Machine
from dsenv.model.profile import machine_to_data
from dsenv.smoke.report import FAILED, Report, Step
from dsenv.smoke.run import smoke_build
from dsenv.table.model import Table
from dsenv.util import process
from dsenv.util.progress import Progress
from dsenv.util.threads import in_parallel

_STARTED, _ENDED = "==== dsenv started", "==== dsenv ended "
_TRIES = 3


@dataclass(frozen=True)
class Kind:
    """Nodes with the same GPUs, driver, glibc and CPU features. One stands for them all."""

    machine: Machine  # names the nodes
    cpu: str
    node: str = ""  # the one that was tested
    report: Report | None = None  # None if none of them could be


@dataclass(frozen=True)
class ClusterReport:
    packages: Step  # the comparison with the lock, made on this machine
    kinds: tuple[Kind, ...]
    unreached: Mapping[str, str]

    @property
    def failed(self) -> bool:
        return self.packages.status == FAILED or any(kind.report and kind.report.failed for kind in self.kinds)

    @property
    def passed(self) -> bool:
        return not self.failed and all(kind.report for kind in self.kinds)

    def to_json(self) -> dict[str, Any]:
        kinds = [
            {
                "nodes": kind.machine.nodes,
                "machine": machine_to_data(kind.machine),
                "cpu": kind.cpu,
                "tested": kind.node or None,
                "report": kind.report and kind.report.to_json(),
            }
            for kind in self.kinds
        ]
        return {"passed": self.passed, "packages": vars(self.packages), "kinds": kinds, "unreached": self.unreached}


@dataclass(frozen=True)
class _OnNode:
    launcher: Launcher
    name: str
    may_have_gpu: bool
    must_have_gpu: bool
    wait: float

    def run(self, command: Sequence[str], stdin: str, seconds: float) -> process.Result:
        """Its own last line tells a build that failed from a node that was lost."""
        python = shlex.quote(command[0])
        script = f"""\
echo '{_STARTED}'
scratch=$(mktemp -d) && : >"$scratch/x" && chmod +x "$scratch/x" || exit
[ -x "$scratch/x" ] || {{ rm -r "$scratch"; scratch=$(mktemp -d "$HOME/.dsenv-XXXXXX"); }} # /tmp is noexec
cd "$scratch" || exit
trap 'rm -rf "$scratch"' EXIT; trap exit HUP INT PIPE TERM
[ -x {python} ] || echo "error: "{python}" is not on this node. Its filesystem must be shared."
unset PYTHONHOME
{shlex.join(command)} <<'END_OF_PROBE'
{stdin}END_OF_PROBE
printf '\\n%s\\n' "{_ENDED}$?\""""
        result = self.launcher.run(self.name, script, seconds + self.wait, compiles=True)
        output, ended, status = result.stdout.partition(f"{_STARTED}\n")[2].rpartition(f"\n{_ENDED}")
        if not ended:
            lost = "it was lost during the smoke build: " if _STARTED in result.stdout else ""
            raise SurroundingsError("no-nodes", lost + why_no_answer(result, self.wait + seconds * result.timed_out))
        number = int(status.split()[0])
        return process.Result(128 - number if 128 < number < 160 else number, output, "")


@dataclass(frozen=True)
class ClusterCheck:
    prefix: Prefix
    lock: Lock
    launcher: Launcher
    seconds: float
    table: Table
    progress: Progress

    def run(self, packages: Step) -> ClusterReport:
        found = survey(self.launcher, self.seconds, self.table, self.progress)
        unreached = dict(found.unreached)
        groups: dict[tuple[Machine, str], list[Node]] = {}
        for node in found.nodes:
            gpus = tuple(replace(gpu, count=1) for gpu in node.machine.gpus)
            groups.setdefault((replace(node.machine, gpus=gpus), node.cpu), []).append(node)

        def test(nodes: list[Node]) -> Kind:
            kind = Kind(replace(nodes[0].machine, nodes=tuple(node.name for node in nodes)), nodes[0].cpu)
            for node in nodes[:_TRIES]:
                try:
                    return replace(kind, node=node.name, report=self._on(node, keep=packages.status != FAILED))
                except DsenvError as error:
                    unreached[node.name] = error.message.rstrip(".")
                    self.progress.warn(f"{node.name} could not be tested: {unreached[node.name]}.")
            return kind

        return ClusterReport(packages, tuple(in_parallel(test, groups.values(), AT_ONCE)), unreached)

    def _on(self, node: Node, *, keep: bool) -> Report:
        machine = node.machine if self.lock.stack.cuda else replace(node.machine, gpus=())
        if problems := misfits(self.lock, machine, self.table):
            steps = (Step("fit", FAILED, problems[0]),)
            gaps = ("anything: the lock does not fit",)
            return Report(
                prefix=self.prefix.root, stack=self.lock.stack, steps=steps, not_proven=gaps, error=problems[0]
            )
        place = _OnNode(self.launcher, node.name, node.may_have_gpu, bool(machine.gpus), self.seconds)
        gpus = sorted({gpu.capability for gpu in machine.gpus})
        return smoke_build(
            self.prefix.root, self.lock, self.table, self.progress, fresh=True, keep=keep, gpus=gpus, node=place
        )
