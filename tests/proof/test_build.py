"""Which runs the build of the ops makes, and what it then claims. The probe itself is tested in tests/real."""

import ast
import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from dsenv.errors import SurroundingsError
from dsenv.model.machine import Capability
from dsenv.proof.checks.probe import CPU_ADAM_STEP, GPU_STEP, MARK, ZERO_STEP, Task
from dsenv.proof.ops.build import OpsBuild
from dsenv.util import process
from dsenv.util.progress import SILENT

pytestmark = pytest.mark.journey

A100, H100 = Capability(8, 0), Capability(9, 0)
OPS = {"cpu_adam": "CPUAdamBuilder", "fused_adam": "FusedAdamBuilder"}


def step(name, status="passed", gpu="", detail=""):
    report = {"name": name, "status": status, "detail": detail, "seconds": 0, "gpus": [{"capability": gpu}] * bool(gpu)}
    return f"\n{MARK}{json.dumps(report)}\n"


@dataclass
class ScriptedNode:
    """Stands in for a node. It answers each run of the probe with the next exit status and output."""

    answers: list
    may_have_gpu: bool = False
    must_have_gpu: bool = False
    name: str = ""
    tasks: list = field(default_factory=list)

    def run(self, command, stdin, seconds):
        arguments = ast.literal_eval(stdin.rpartition("json.loads")[2].strip()[:-1])
        self.tasks.append(Task(**json.loads(arguments)["task"]))
        return process.ProcessResult(*self.answers.pop(0), "")


def build_on(node, *targets):
    build = OpsBuild(Path("python"), Task(OPS), node, SILENT)
    build.run(targets, use_gpu=True)
    assert not node.answers
    return build


def test_without_a_gpu_each_target_is_pretended_and_running_is_not_claimed():
    node = ScriptedNode([(0, step(CPU_ADAM_STEP))] * 2)
    build = build_on(node, A100, H100)
    assert [task.pretend for task in node.tasks] == ["8.0", "9.0"]
    assert build.level() == "build" and build.not_proven()[0].startswith("running on a GPU")


def test_a_real_gpu_proves_only_its_own_capability():
    node = ScriptedNode([(0, step(GPU_STEP, gpu="9.0") + step(CPU_ADAM_STEP)), (0, "")], may_have_gpu=True)
    build = build_on(node, A100, H100)
    real, other = node.tasks
    assert real.zero and not real.pretend and other.pretend == "8.0" and other.extensions != real.extensions
    assert build.level() == "gpu"
    assert build.not_proven() == ("running on compute capability 8.0: only compiled for it",)


def test_the_gpu_level_is_not_claimed_without_its_zero_step():
    output = step(GPU_STEP, gpu="9.0") + step(CPU_ADAM_STEP) + step(ZERO_STEP, "skipped")
    build = build_on(ScriptedNode([(0, output)], may_have_gpu=True), H100)
    [gap] = build.not_proven()
    assert build.level() == "build" and gap.startswith("a ZeRO offload step on the GPU")


def test_a_gpu_that_fills_up_meanwhile_is_no_fault_of_the_environment():
    output = step(ZERO_STEP, "failed", "9.0", "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 MiB")
    with pytest.raises(SurroundingsError, match="Another job has filled the GPU"):
        build_on(ScriptedNode([(1, output)], may_have_gpu=True), H100)


def test_a_crash_fails_the_step_that_was_under_way_and_ends_the_build():
    build = build_on(ScriptedNode([(-4, step("import") + step("cpu_adam for 8.0", "started"))]), A100, H100)
    assert build.status("cpu_adam for 8.0") == "failed" and "signal 4" in build.failed_output
    assert build.level() == "none"


def test_a_cpu_adam_that_needs_a_gpu_to_start_is_checked_in_its_cpu_build():
    node = ScriptedNode([(0, step(CPU_ADAM_STEP, "skipped")), (0, step(CPU_ADAM_STEP))])
    build = build_on(node, A100)
    assert node.tasks[1].without_cuda and "built without CUDA" in build.steps[CPU_ADAM_STEP].detail


def test_a_triton_that_cannot_be_imported_without_a_gpu_is_hidden():
    node = ScriptedNode([(1, "RuntimeError: 0 active drivers" + step("import", "failed")), (0, step(CPU_ADAM_STEP))])
    assert build_on(node, A100).level() == "build"
    assert [task.hide_triton for task in node.tasks] == [False, True]
