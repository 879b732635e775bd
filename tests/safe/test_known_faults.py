"""A lock that is known not to work is refused, and a lesser fault stands in the lock."""

import json
from pathlib import Path

import pytest

import dsenv
from dsenv.lock.format.write import dump_lock
from tests.safe.common import TARGET, locked, solve_here
from tests.support.commands import SAMPLES, cli, cli_json, write

pytestmark = pytest.mark.journey

ZERO_2 = {"zero_optimization": {"stage": 2}}
OFFLOADED = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


def with_config(config):
    return ("--ds-config", write("ds.json", json.dumps(config))) if config else ()


@pytest.mark.parametrize(
    ("wanted", "config", "release"),
    [
        ("<=0.18.4", ZERO_2, "0.17.5"),
        ("<=0.18.4", None, "0.15.1"),
        ("<=0.18.2", {"zero_optimization": {"stage": 3}}, "0.18.2"),  # and not 0.17.6, which has a recorded build
        ("<0.19", OFFLOADED, "0.15.1"),
        ("<0.19", {"zero_optimization": {"stage": 2, "cpu_offload": True}}, "0.15.1"),
        ("<0.19.6", ZERO_2, "0.17.5"),
        ("<0.18.6", {"train_batch_size": 2, "bfloat16": {"enabled": True}}, "0.17.5"),
        ("", {"train_batch_size": 2, "fp16": {"enabled": True}}, "0.18.2"),
        ("", {"train_batch_size": 2, "fp16": {"enabled": "auto"}}, "0.18.2"),
    ],
)
def test_no_release_is_chosen_that_trains_wrongly_with_these_settings(wanted, config, release):
    plan = cli_json("plan", *TARGET, f"deepspeed{wanted}", *with_config(config))
    assert plan["deepspeed"] == release


def test_a_pin_on_one_is_refused_with_the_nearest_that_work():
    said = solve_here("deepspeed==0.17.6", status=1).stderr
    assert "error[known-fault]" in said and "deepspeed==0.18.3 or deepspeed==0.17.5" in said
    assert "--accept zero-2-last-micro-batch" in said and not Path("env.lock").exists()


def test_an_accepted_fault_stands_in_the_lock_and_check_shows_it():
    solve_here("deepspeed==0.17.6", "--accept", "zero-2-last-micro-batch")
    assert "keeps only the last micro-batch" in Path("env.lock").read_text()
    said = cli("check")
    assert "zero-2-last-micro-batch" in said.stdout + said.stderr
    solve_here("plain")
    assert locked("deepspeed").version == "0.17.6"


def test_check_and_solve_apply_the_rules_to_a_lock_from_before_them():
    rule = '[package-rule.zero-2-last-micro-batch]\nwhen = { nothing = "" }\nneeds = { deepspeed = "" }\n'
    write("lenient.toml", f'format = 1\n{rule}reason = "none"\nsource = "a test"\n')
    file = write("requirements.txt", "deepspeed==0.17.6\n")
    solve_here("-r", file, *with_config(ZERO_2), "--table", "lenient.toml")
    assert "faulty" in [problem.code for problem in dsenv.check()]
    file.write_text("deepspeed<0.18\n")
    solve_here()
    assert locked("deepspeed").version == "0.17.5" and dsenv.check() == []


@pytest.mark.parametrize(("stage", "codes"), [("2", ["package-bug"]), ("3", [])])
def test_the_doctor_applies_them(stage, codes):
    paste = write("paste.txt", f"deepspeed 0.18.2\ntorch 2.7.1\nZeRO stage {stage}\n")
    findings = cli_json("doctor", paste, status=None)["findings"]
    assert [finding["code"] for finding in findings if finding["severity"] == "error"] == codes


def test_a_pair_that_cannot_be_imported_is_refused(pypi):
    for version in ("25.0.0", "26.0.0"):
        pypi.wheel("pyarrow", version)
    said = solve_here("pyarrow==26.0.0", "numpy<2", status=1).stderr
    assert "error[known-fault]" in said and "pyarrow==25.0.0" in said


def test_a_lesser_fault_that_pins_force_stands_in_the_lock():
    solve_here("torch==2.6.0", "deepspeed==0.15.4")
    assert "cannot load its checkpoints" in Path("env.lock").read_text()
    assert "deepspeed-weights-only" in [fault["rule"] for fault in cli_json("check")["faults"]]


def test_a_namesake_is_refused_and_an_accepted_one_passes_check():
    assert "unrelated web package" in solve_here("apex", status=1).stderr
    solve_here("apex", "--accept", "namesake-apex")
    assert dsenv.check() == []


def test_a_yanked_release_goes_unless_it_is_pinned(pypi):
    solve_here("plain")
    page = pypi.pages / "plain/index.html"
    page.write_text(page.read_text().replace(">plain-2.0", ' data-yanked="it eats data">plain-2.0'))
    solve_here("--refresh")
    assert locked("plain").version == "1.0"
    assert 'plain 2.0 was yanked (reason: "it eats data")' in solve_here("plain==2.0").stderr
    assert "yanked" in Path("env.lock").read_text()


def test_format_3_opens_whole():
    text = (SAMPLES / "format-3.lock").read_text()
    lock = dsenv.read_lock(SAMPLES / "format-3.lock")
    assert dump_lock(lock) == text and lock.request.accept == ("zero-2-last-micro-batch",)
    assert "zero-2-last-micro-batch" in dict(lock.faults)
    assert [recipe.backend_asks for recipe in lock.recipes if recipe.backend_asks] == [("editables~=0.3",)]
