"""Run the probe once in an environment, and read its steps from its output."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dsenv.model.machine import Capability
from dsenv.proof.ops import probe
from dsenv.proof.report import Step
from dsenv.proof.runner import Runner

_SECONDS_FOR_EACH_OP = 1800
_STEP_LINE = re.compile(rf"\n{probe.MARK}(\{{.*\}})\n")


@dataclass(frozen=True)
class ProbeRun:
    ok: bool
    steps: list[Step]
    output: str  # without the lines that report the steps
    gpu: Capability | None  # of the real GPU that it found


def run_probe(python: Path, task: probe.Task, runner: Runner) -> ProbeRun:
    """A crash or a time-out becomes a failure of the step that was under way."""
    command = [str(python), "-u", "-", json.dumps(asdict(task))]
    script = Path(probe.__file__).read_text(encoding="utf-8")  # on stdin, so that a node needs no dsenv
    result = runner.run(command, script, _SECONDS_FOR_EACH_OP * len(task.ops))
    reports = [json.loads(line) for line in _STEP_LINE.findall(result.stdout)]
    result = replace(result, stdout=_STEP_LINE.sub("", result.stdout))
    output = result.output

    steps = []
    under_way = "start"
    gpu = None
    for report in reports:
        if report["status"] == "started":
            under_way = report["name"]
        else:
            under_way = "start"
            steps.append(Step(report["name"], report["status"], report["detail"], report["seconds"]))
        if report["gpu"]:
            gpu = Capability.parse(report["gpu"])
    if not result.ok and not any(step.status == "failed" for step in steps):
        steps.append(Step(under_way, "failed", result.why_it_failed()))
        output += f"\n{result.why_it_failed()}\n"
    return ProbeRun(result.ok, steps, output, gpu)
