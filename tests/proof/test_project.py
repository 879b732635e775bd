"""The proof of the user's packages. The imports are real; the ops are taken as built, as nothing here can compile."""

from dataclasses import replace

import pytest
from packaging.version import Version

import dsenv
from dsenv.proof.checks.job import Result
from dsenv.proof.checks.training import Run
from dsenv.proof.jobs import Device, Jobs
from dsenv.proof.prove import Proof
from dsenv.proof.training.scale_down import default_configs, scale_down
from tests.support.commands import write

pytestmark = [pytest.mark.journey, pytest.mark.usefixtures("ops_pass")]
ALONE = Run("DeepSpeed", "train", ("deepspeed",), is_deepspeed=True)
CPU = Device(is_gpu=False, runs_deepspeed=True, ops=())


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


@pytest.mark.parametrize(("failing_stages", "names_the_config"), [({0}, True), ({0, 2}, False)])
def test_the_users_config_is_blamed_only_if_a_plain_one_passes(solve, monkeypatch, failing_stages, names_the_config):
    def result_of(check):  # the tiny DeepSpeed cannot train
        if any(config.get("zero_optimization", {}).get("stage") in failing_stages for config in check.configs):
            return Result(check.name, "failed", errors=["ValueError: refused"])
        return Result(check.name, "passed")

    monkeypatch.setattr(Jobs, "run", lambda _, checks: [(result_of(check), "") for check in checks])
    monkeypatch.setattr(Proof, "device_after", lambda *_: CPU)
    write("ds.json", '{"zero_optimization": {"stage": 0}}')
    [finding] = dsenv.create(solve(ds_configs=["ds.json"])).findings
    assert finding.message.startswith("ds.json does not work with deepspeed") == names_the_config


def test_a_broken_import_is_not_excused_by_having_tried_the_network(solve):
    step = steps_of(dsenv.create(solve("tries-network")))["import tries-network"]
    assert step.status == "failed" and "numpy.dtype size changed" in step.detail


def test_what_is_known_to_go_wrong_and_not_known_to_be_used_is_not_proven(solve, monkeypatch):
    trained = []

    def run(_, checks):  # the tiny DeepSpeed cannot train
        trained.extend(config["zero_optimization"] for check in checks for config in check.configs)
        return [(Result(check.name, "passed"), "") for check in checks]

    monkeypatch.setattr(Jobs, "run", run)
    monkeypatch.setattr(Proof, "device_after", lambda *_: CPU)
    report = dsenv.create(solve("deepspeed==0.17.5"))
    assert [zero["stage"] for zero in trained if "offload_optimizer" in zero] == [1, 3]
    assert [gap for gap in report.not_proven if "under ZeRO-2 with offload" in gap]


def test_a_config_is_scaled_down_and_writes_to_none_of_the_users_folders(table):
    config = {
        "train_batch_size": 4096,
        "bf16": {"enabled": True},
        "tensorboard": {"enabled": True, "output_path": "/data/runs"},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-9}},
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "/data/nvme"}},
    }
    gpu = Device(is_gpu=True, runs_deepspeed=True, ops=("cpu_adam", "async_io"))
    on_gpu = scale_down(config, table, ALONE, gpu, Version("2.7"))
    [scaled] = on_gpu.configs
    assert "/data" not in str(scaled) and "4096" not in str(scaled) and not on_gpu.left_out
    assert scaled["bf16"]["enabled"] and scaled["zero_optimization"]["offload_optimizer"]["device"] == "nvme"
    assert "async_io" in " ".join(
        scale_down(config, table, ALONE, replace(CPU, ops=("cpu_adam",)), Version("2.7")).left_out
    )
    assert config["train_batch_size"] == 4096


def test_without_a_config_each_stage_trains_with_and_without_offload_and_clipping():
    configs = default_configs(ALONE, ())
    kinds = {(one["zero_optimization"]["stage"], "offload_optimizer" in one["zero_optimization"]) for one in configs}
    assert kinds == {(stage, offload) for stage in (1, 2, 3) for offload in (False, True)}
    assert all(config["gradient_clipping"] for config in configs)


def test_zero_2_stands_in_for_zero_3_and_that_is_said(table):
    replaced = scale_down(
        {"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 1}}, table, ALONE, CPU, Version("2.1")
    )
    assert replaced.configs[0]["zero_optimization"]["stage"] == 2 and "stage3_max" not in str(replaced.configs)
    assert [gap.partition(",")[0] for gap in replaced.left_out] == ["ZeRO-3"]
