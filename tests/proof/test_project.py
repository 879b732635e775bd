"""The proof of the user's packages. The imports are real; the ops are taken as built, as nothing here can compile."""

from dataclasses import replace

import pytest
from packaging.version import Version

import dsenv
from dsenv.proof.checks.job import Result
from dsenv.proof.checks.training import Run, Trial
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
    assert steps["your imports"].detail == "torch, deepspeed, plain"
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


@pytest.mark.parametrize(
    ("states", "has_bf16", "used"),
    [
        ({"bf16": "auto", "fp16": "auto"}, True, "bf16"),
        ({"bf16": "auto", "fp16": "auto"}, False, "fp16"),
        ({"fp16": "auto"}, True, "fp16"),
        ({"bf16": "auto"}, False, "fp32"),
        ({"bf16": "auto", "fp16": True}, True, "fp16"),
        ({"bf16": False}, True, "fp32"),
    ],
)
def test_auto_precision_is_what_the_gpu_would_use(table, states, has_bf16, used):
    config = {kind: {"enabled": state} for kind, state in states.items()}
    [scaled] = scale_down(config, table, ALONE, Device(True, True, (), has_bf16=has_bf16), Version("2.7")).configs
    assert Trial(scaled).precision == used
    on_cpu = scale_down(
        config, table, replace(ALONE, is_deepspeed=False), replace(CPU, has_bf16=has_bf16), Version("2.7")
    )
    assert [gap.split()[0] for gap in on_cpu.left_out] == [used] * (used != "fp32")


def test_sections_that_are_one_object_in_yaml_are_scaled_apart(table):
    nvme = {"device": "nvme", "nvme_path": "/data"}
    config = {"zero_optimization": {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme}}
    [scaled] = scale_down(config, table, ALONE, Device(True, True, ("cpu_adam", "async_io")), Version("2.7")).configs
    assert "buffer_size" not in scaled["zero_optimization"]["offload_optimizer"]


def test_a_known_fault_of_resuming_goes_to_the_run_and_an_unknown_one_is_called_that(solve, monkeypatch):
    known = {}

    def result_of(check):  # the tiny DeepSpeed cannot train
        known.update(check.known)
        return (
            Result(check.name, "failed", errors=["KeyError: 1"], part="saving")
            if check.framework
            else Result(check.name, "passed")
        )

    monkeypatch.setattr(Jobs, "run", lambda _, checks: [(result_of(check), "") for check in checks])
    monkeypatch.setattr(Proof, "device_after", lambda *_: CPU)
    lock = solve()
    rule = 'format = 1\n[package-rule.mine]\nwhen = { deepspeed = "" }\nneeds = { torch = "<1" }\nonly-for = "x"\n'
    overlay = write("table.toml", f'{rule}breaks = "resuming"\nreason = "it cannot"\nsource = "a test"\n')
    [finding] = dsenv.create(lock, table=overlay).findings
    assert known["resuming"] == "it cannot" and finding.message.startswith(
        "Training runs, but saving a checkpoint fails"
    )


def test_without_a_config_each_stage_trains_with_and_without_offload_and_clipping():
    configs = default_configs(ALONE, CPU)
    kinds = {(one["zero_optimization"]["stage"], "offload_optimizer" in one["zero_optimization"]) for one in configs}
    assert kinds == {(stage, offload) for stage in (1, 2, 3) for offload in (False, True)}
    assert all(config["gradient_clipping"] for config in configs)


def test_zero_2_stands_in_for_zero_3_and_that_is_said(table):
    replaced = scale_down(
        {"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 1}}, table, ALONE, CPU, Version("2.1")
    )
    assert replaced.configs[0]["zero_optimization"]["stage"] == 2 and "stage3_max" not in str(replaced.configs)
    assert [gap.partition(",")[0] for gap in replaced.left_out] == ["ZeRO-3"]
