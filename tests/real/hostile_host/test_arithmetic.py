"""The proof tells a DeepSpeed that trains wrongly from its neighbours."""

import json
import shutil
from pathlib import Path

import pytest

from dsenv.proof import checks
from tests.support.commands import cli, cli_json, run, write

pytestmark = pytest.mark.real

TRAINING = "training with DeepSpeed"
# Trains as the twin does, but for one mistake. Adam would hide each of them at its usual epsilon.
MISTAKES = """
import copy, json, torch
from checks.small_model import small_exercise, small_loss
from checks.training import ACCUMULATION, RATE, STEPS, EPSILON, Trial
from checks.twin import TOLERANCE, Trained, distance, weights_of

exercise = small_exercise()
shares = {"none": [1, 1, 1, 1], "doubled": [2, 2, 2, 2], "halved": [0.5] * 4, "one dropped": [1, 0, 1, 1], "only the last": [0, 0, 0, 4]}
assert ACCUMULATION == 4
found = {}
for mistake, weights in shares.items():
    model = copy.deepcopy(exercise.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, eps=EPSILON, weight_decay=0)
    for _ in range(STEPS):
        sum(share * small_loss(model, number) / 4 for number, share in enumerate(weights)).backward()
        optimizer.step()
        optimizer.zero_grad()
    off = distance(Trial({}), exercise, Trained(weights_of(model), [RATE] * STEPS))
    found[mistake] = [precision for precision, tolerance in TOLERANCE.items() if off > tolerance]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def create(project):
    """Solve for a machine without a GPU, and return the steps of `create`. All releases share one prefix."""

    def create(*arguments, status=0):
        lock = project / "arithmetic.lock"
        lock.unlink(missing_ok=True)
        torch = json.loads((project / "report.json").read_text())["stack"]["torch"].partition("+")[0]
        cli("solve", "--gpu", "none", "--torch-index", "pypi", f"torch=={torch}", *arguments, "-o", lock)
        report = cli_json("create", lock, "-p", project / "arithmetic", status=status)
        return {step["name"]: step for step in report["steps"]}

    yield create
    shutil.rmtree(project / "arithmetic")


@pytest.mark.faults
def test_it_fails_on_0_17_6_even_if_the_lock_accepts_that(create):
    step = create("deepspeed==0.17.6", "--accept", "zero-2-last-micro-batch", status=1)[TRAINING]
    assert step["status"] == "failed" and "(ZeRO-2) ends" in step["detail"]


@pytest.mark.faults
def test_it_passes_on_0_17_5(create):
    step = create("deepspeed==0.17.5")[TRAINING]
    assert step["status"] == "passed" and "of plain PyTorch" in step["detail"]


@pytest.mark.faults
def test_it_passes_on_0_18_3_and_a_trainer_that_did_not_run_is_skipped(create):
    steps = create("deepspeed==0.18.3", "transformers")
    assert steps[TRAINING]["status"] == "passed" and "of plain PyTorch" in steps[TRAINING]["detail"]
    assert steps["training with Trainer"]["status"] == "skipped"


def test_no_precision_hides_a_scaled_or_dropped_gradient(project, tmp_path):
    shutil.copytree(Path(checks.__file__).parent, tmp_path / "checks")
    found = json.loads(run(project / ".dsenv/bin/python", write(tmp_path / "mistakes.py", MISTAKES)).stdout)
    assert found.pop("none") == [] and list(found.values()) == [["fp32", "fp16", "bf16"]] * 4
