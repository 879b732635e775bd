"""Packages that install together and do not work together are kept apart."""

from pathlib import Path

import pytest

import dsenv
from dsenv.lock.model import locked_versions
from tests.support.commands import cli, cli_json, write
from tests.support.registry import PYTHON

TARGET = ("--gpu", "a100", "--driver", "535", "--python", PYTHON)


def rule(name, when, needs, more=""):
    return f'[package-rule.{name}]\nwhen = {when}\nneeds = {needs}\nreason = "{name}"\nsource = "a test"\n{more}\n'


def solved(*arguments, table="format = 1"):
    """Return the versions, the added requirements and the warnings."""
    write("table.toml", table if table.startswith("format") else f"format = 1\n{table}")
    said = cli("solve", *TARGET, *arguments, "--table", "table.toml", "-o", "env.lock").stderr
    lock = dsenv.read_lock("env.lock")
    warnings = [line for line in said.splitlines() if line.startswith("warning")]
    return locked_versions(lock), [added.requirement for added in lock.stack.added if added.because_of], warnings


def zero_3():
    """No release is known to train wrongly with this config, unless it is a late one."""
    return "--ds-config", write("ds.json", '{"zero_optimization": {"stage": 3}}')


@pytest.fixture(autouse=True)
def _mirror(mirror):
    pass


class TestRules:
    RULE = rule("too-new", '{ other = "<2" }', '{ plain = "<2" }')

    def test_an_unpinned_package_is_steered_and_solving_again_changes_nothing(self):
        versions, added, warnings = solved("other", "plain", table=self.RULE)
        assert (versions["plain"], added, warnings) == ("1.0", ["plain<2"], [])
        first = Path("env.lock").read_text()
        solved(table=self.RULE)
        assert Path("env.lock").read_text() == first

    def test_the_limit_goes_with_its_cause(self):
        solved("other", "plain", table=self.RULE)
        assert solved("plain", "--replace-inputs", table=self.RULE)[1] == []

    def test_the_stack_is_steered_too_and_a_plan_for_it_needs_no_network(self, mirror):
        plan = cli_json("plan", *TARGET, "deepspeed==0.15.4")
        assert plan["torch"].startswith("2.5.1") and not mirror.log
        assert [added["requirement"] for added in plan["added"]] == ["torch<2.6"]
        assert "weights_only" in cli("plan", *TARGET, "deepspeed==0.15.4").stdout

    def test_a_steered_stack_is_solved_again_to_the_same_bytes(self):
        assert solved("deepspeed==0.15.4", "plain")[1] == ["torch<2.6"]
        first = Path("env.lock").read_text()
        solved()
        assert Path("env.lock").read_text() == first

    def test_two_pins_of_the_stack_get_both_ways_out(self):
        [warning] = cli_json("plan", *TARGET, "deepspeed==0.15.4", "torch==2.6.0", *zero_3())["warnings"]
        assert "torch==2.5.1 or deepspeed==0.16.0" in warning

    def test_an_old_torch_gets_a_deepspeed_that_keeps_its_gradient_hooks(self):
        assert cli_json("plan", "--gpu", "none", "torch==2.0.1", *zero_3())["deepspeed"] == "0.16.2"

    def test_a_rule_must_compare_plainly(self):
        write("table.toml", "format = 1\n" + rule("odd", '{ other = "~=1.0" }', '{ plain = "<2" }'))
        assert "package-rule.odd.when.other" in cli("plan", *TARGET, "--table", "table.toml", status=2).stderr


class TestImports:
    def test_an_undeclared_dependency_is_added_and_is_not_the_users_own(self):
        assert solved("forgetful")[1] == ["cachetools"]
        [cachetools] = [file for file in dsenv.read_lock("env.lock").pypi if file.name == "cachetools"]
        assert not cachetools.links.asked and cli("check").returncode == 0
