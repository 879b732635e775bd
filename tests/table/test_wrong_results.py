"""The rules about wrong results are what `make arithmetic` has measured, and the manual lists them."""

import pytest
from packaging.version import Version

from dsenv.table.load import read_data
from tests.support.commands import ROOT
from tools.upkeep.arithmetic import FIRST_ON_CPU

RECORDS = read_data(ROOT / "tools/upkeep/arithmetic.toml")["release"]
# Ways to use a model, and the rule that is about each. No config tells of them.
USES = {"inner-call": "scaled-in-outputs", "two-outputs": "scaled-in-outputs"}
USES |= {"own-scaling": "scaled-twice", "idle-layer": "offload-idle-weights"}


def config_of(case):
    words = case.split()
    config = {"zero_optimization": {"stage": int(words[0][-1])}, "gradient_clipping": float("clipping" in words)}
    if "offload" in words:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    config |= {precision: {"enabled": True} for precision in ("fp16", "bf16") if precision in words}
    return config | ({"data_types": {"grad_accum_dtype": "fp32"}} if "fp32-sums" in words else {})


def wrong_cases(record):
    return {case for ranks in ("one-rank", "two-ranks") for case in record.get(ranks, {}).get("wrong", ())}


def forbids(rule, release):
    return rule.wrong_results and bool(rule.unmet({"deepspeed": Version(release)}, has_gpu=True))


def test_every_release_that_may_train_on_a_cpu_was_measured(table):
    assert {str(row.version) for row in table.deepspeeds if row.version >= FIRST_ON_CPU} == RECORDS.keys()


@pytest.mark.parametrize("release", RECORDS)
def test_each_wrong_result_has_a_rule(table, release):
    for case in wrong_cases(RECORDS[release]):
        rules = [rule for rule in table.for_configs([config_of(case)]).packages.rules if forbids(rule, release)]
        assert any(rule.severity == "fatal" or rule.name == USES.get(case.split()[-1]) for rule in rules), case


def test_no_measured_rule_forbids_a_release_that_was_right(table):
    measured = [rule for rule in table.packages.rules if rule.source.startswith("arithmetic")]
    for rule in measured:
        for release, record in RECORDS.items():
            if forbids(rule, release) and "cannot-train" not in record:
                cases = [case for case in wrong_cases(record) if rule.concerns(config_of(case))]
                assert any(USES.get(case.split()[-1], rule.name) == rule.name for case in cases), (rule.name, release)
    assert measured


def test_the_manual_lists_them(table):
    page = (ROOT / "docs/reference/wrong-results.md").read_text()
    assert [rule.name for rule in table.packages.rules if rule.wrong_results and f"`{rule.name}`" not in page] == []
