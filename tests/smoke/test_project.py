"""The proof of the user's packages. The imports are real; the ops are taken as built, as nothing here can compile."""

import math

import pytest

import dsenv
from dsenv.smoke.checks.job import Result
from dsenv.smoke.checks.training import Setup, judge
from dsenv.smoke.jobs import Device, Jobs
from dsenv.smoke.proof import Proof
from dsenv.smoke.scale_down import default_config, scale_down, without_zero_3
from tests.support.commands import write

pytestmark = pytest.mark.usefixtures("ops_pass")


def steps_of(report):
    return {step.name: step for step in report.steps}


def test_a_crash_a_hang_and_an_exit_hide_nothing(solve, monkeypatch):
    monkeypatch.setenv("DSENV_IMPORT_TIMEOUT", "3")
    report = dsenv.create(solve("crasher", "hanger", "old-user", "plain", "quitter", "mpi4py"))
    steps = steps_of(report)
    assert report.failed and not report.passed
    assert "signal 6" in steps["import crasher"].detail and "hung for 3 s" in steps["import hanger"].detail
    assert "SystemExit" in steps["import quitter"].detail and "libmpi" in steps["import mpi4py"].detail
    assert steps["your imports"].detail == "3 packages: torch, deepspeed, plain"
    assert "old-user 1.0 and base-lib 3.0 are at odds." in [finding.message for finding in report.findings]


def test_what_cannot_be_tried_here_is_not_proven_and_no_failure(solve):
    report = dsenv.create(solve("needs-gpu", "downloader", "crasher", skip_imports=["Crasher"]))
    gaps = "\n".join(report.not_proven)
    assert report.passed
    assert "import needs-gpu: it needs a GPU" in gaps and "import downloader: it needs the network" in gaps
    assert "import crasher: it is named in --skip-import" in gaps


def test_needing_a_gpu_is_a_failure_where_the_target_has_none(solve):
    assert steps_of(dsenv.create(solve("needs-gpu", gpu="none", driver=None)))["import needs-gpu"].status == "failed"


def test_verify_runs_the_same_proof(solve, create):
    create(solve("old-user"))
    assert steps_of(dsenv.verify())["import old-user"].status == "failed"


def test_a_config_that_is_gone_is_a_gap(solve):
    config = write("ds.json", '{"zero_optimization": {"stage": 2}}')
    lock = solve(ds_configs=["ds.json"])
    config.unlink()
    assert "training with ds.json: that file is not here" in dsenv.create(lock).not_proven


@pytest.mark.parametrize(("failing_stages", "names_the_config"), [({1}, True), ({1, 2}, False)])
def test_the_users_config_is_blamed_only_if_a_plain_one_passes(solve, monkeypatch, failing_stages, names_the_config):
    def result_of(check):  # the tiny DeepSpeed cannot train
        if check.config and check.config["zero_optimization"]["stage"] in failing_stages:
            return Result(check.name, "failed", errors=["ValueError: refused"])
        return Result(check.name, "passed")

    monkeypatch.setattr(Jobs, "run", lambda _, checks: [(result_of(check), "") for check in checks])
    monkeypatch.setattr(Proof, "device_after", lambda *_: Device(is_gpu=False, runs_deepspeed=True, ops=()))
    write("ds.json", '{"zero_optimization": {"stage": 1}}')
    [finding] = dsenv.create(solve(ds_configs=["ds.json"])).findings
    assert finding.message.startswith("ds.json does not work with deepspeed") == names_the_config


@pytest.mark.parametrize(
    ("losses", "resumed", "complaint"),
    [
        ([6, 6, 6, 6, 6, 6], [6, 6, 6], "did not lower"),
        ([6, 5, 4, 3, 2, math.nan], [3, 2, 1], "no finite loss"),
        ([6, 5, 4, 3, 2, 1], [6, 5, 4], "did not go on"),  # the weights were not loaded
        ([6, 5, 4, 3, 2, 1], [3, 2, 1, 1, 1, 1], "did not go on"),  # the step was not
    ],
)
def test_a_run_that_did_not_learn_or_resume_fails(losses, resumed, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        judge(Setup(None, gpu=False), losses, resumed)


def test_a_config_is_scaled_down_and_writes_to_none_of_the_users_folders(table):
    config = {
        "train_batch_size": 4096,
        "bf16": {"enabled": True},
        "tensorboard": {"enabled": True, "output_path": "/data/runs"},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-9}},
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "/data/nvme"}},
    }
    on_gpu = scale_down(config, table, ["cpu_adam", "async_io"], on_gpu=True)
    assert "/data" not in str(on_gpu.config) and "4096" not in str(on_gpu.config) and not on_gpu.left_out
    assert (
        on_gpu.config["bf16"]["enabled"] and on_gpu.config["zero_optimization"]["offload_optimizer"]["device"] == "nvme"
    )
    on_cpu = scale_down(config, table, ["cpu_adam"], on_gpu=False)
    assert "async_io" in " ".join(on_cpu.left_out) and "bf16" in " ".join(on_cpu.left_out)
    assert config["train_batch_size"] == 4096


def test_zero_2_stands_in_for_zero_3_and_that_is_said(table):
    def scaled(stage):
        return scale_down(default_config(stage, offload=False), table, [], on_gpu=False)

    replaced = without_zero_3(scaled(3))
    assert replaced.config["zero_optimization"]["stage"] == 2 and "stage3_" not in str(replaced.config)
    assert [gap.partition(",")[0] for gap in replaced.left_out] == ["ZeRO-3"]
    assert without_zero_3(scaled(2)) == scaled(2)
