"""The user's own DeepSpeed config, or accelerate's."""

import json

import pytest

from tests.support.commands import cli, cli_json, write
from tests.support.registry import PYTHON

TARGET = ("--gpu", "a100", "--driver", "535", "--python", PYTHON)
ALWAYS = {"cpu_adam", "fused_adam"}


def ops_for(name):
    return cli_json("plan", *TARGET, "--ds-config", name)["ops"].keys() - ALWAYS


@pytest.mark.parametrize(
    ("config", "ops"),
    [
        ('{"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}}', set()),
        ('{"optimizer": {"type": "Lamb"}}', {"fused_lamb"}),
        ('{"optimizer": {"type": "lion"}}', {"fused_lion"}),
        (
            '{"optimizer": {"type": "Lion"}, "zero_optimization": {"offload_optimizer": {"device": "cpu"}}}',
            {"cpu_lion"},
        ),
        ('{\n  // Hjson\n  zero_optimization: {offload_param: {device: "nvme"},},\n}', {"async_io"}),
        ('{"zero_optimization": {"zero_quantized_weights": true}}', {"quantizer"}),
        ('{"zero_optimization": {"zero_quantized_weights": false}}', set()),
    ],
)
def test_the_ops_follow_from_the_settings(config, ops):
    write("ds.json", config)
    assert ops_for("ds.json") == ops


def test_accelerates_yaml_has_the_settings_or_names_the_file():
    head = "distributed_type: DEEPSPEED\ndeepspeed_config:\n"
    write("inline.yaml", head + "  zero_stage: 3\n  offload_param_device: nvme\n  offload_param_nvme_path: /scratch\n")
    write("configs/named.yaml", head + "  deepspeed_config_file: configs/ds.json\n")
    write("configs/ds.json", '{"optimizer": {"type": "Lamb"}}')
    assert (ops_for("inline.yaml"), ops_for("configs/named.yaml")) == ({"async_io"}, {"fused_lamb"})


@pytest.mark.parametrize("text", ['{"optimizer": ', "[1, 2]", "", '{"optimizer": {"type": "Lamb "}}'])
def test_a_file_that_is_no_config_is_named(text):
    write("ds.json", text)
    assert "ds.json" in cli("plan", *TARGET, "--ds-config", "ds.json", status=2).stderr


def test_a_large_file_of_results_is_not_taken_for_a_config(mirror):
    config = {"zero_optimization": {"stage": 2}}
    write("ds.json", json.dumps(config))
    write("results.json", json.dumps(config | {"losses": [0.123456789] * 5000}))
    said = cli("solve", *TARGET, "-o", "env.lock").stderr
    assert "ds.json" in said and "results.json" not in said


def test_check_minds_only_a_change_that_needs_another_op(mirror):
    write("ds.json", '{"zero_optimization": {"stage": 2}}')
    assert "--ds-config" in cli("solve", *TARGET, "-o", "env.lock").stderr
    assert "--ds-config" not in cli("solve", "--ds-config", "ds.json", "-o", "env.lock").stderr
    write("ds.json", '{"zero_optimization": {"stage": 3}}')
    cli("check")
    write("ds.json", '{"optimizer": {"type": "Lamb"}}')
    stale = cli("check", status=1)
    assert "ds.json now needs the op fused_lamb" in stale.stdout + stale.stderr
