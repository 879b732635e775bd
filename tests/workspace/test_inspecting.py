"""`why`, `tree`, `list` and `outdated`."""

from dataclasses import replace

import pytest

import dsenv
from dsenv.lock.why import Explainer
from dsenv.stack.model import Added, with_added
from tests.support.commands import SAMPLES, cli, cli_json, write
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey


@pytest.fixture
def locked(solve):
    write("requirements.txt", "other[more]\nold-web\nmodern\n-c limits.txt\n")
    write("limits.txt", "\nplain<2\n")
    lock = solve(files=["requirements.txt"], conda=["hmmer"])
    dsenv.write_lock(lock, "env.lock")
    return lock


def test_why_and_tree_and_list_need_no_network(locked, mirror):
    mirror.log.clear()
    said = cli("why", "Plain").stdout
    assert "other needs plain" in said and "you ask for plain<2 (limits.txt:2)" in said
    why = cli_json("why", "pydantic")
    assert ["old-web", "pydantic"] in why["paths"] and why["held_by"][0]["text"] == "old-web 1.0 needs pydantic<2"
    assert "dsenv solve -o env.lock -P tqdm" in cli("why", "tqdm").stdout
    assert "Did you mean plain?" in cli("why", "plian", status=2).stderr
    assert "old-web 1.0\n`-- pydantic 1.10.0 [pydantic<2]\n" in cli("tree", "old-web").stdout
    assert "hmmer 3.3 (conda)" in cli("tree", "--depth", "0").stdout
    assert [child["name"] for child in cli_json("tree", "--invert", "plain")["roots"][0]["children"]] == ["other"]
    assert [one["name"] for one in cli_json("list", "--asked")["packages"]] == ["modern", "old-web", "other", "hmmer"]
    assert len(cli("list").stdout.splitlines()) == 1 + len(locked.conda) + len(locked.pypi) and not mirror.log


def test_an_answer_from_a_stale_lock_says_so(locked):
    assert not cli("list").stderr
    write("requirements.txt", "modern\n")
    answer = cli("why", "old-web")
    assert "old-web 1.0" in answer.stdout and "env.lock, which is behind its inputs" in answer.stderr
    write("requirements.txt", "not a requirement\n")
    assert "old-web" in cli("list").stdout


def test_each_cause_is_told(locked, table, tmp_path):
    def causes(name, lock=locked):
        explainer = Explainer(lock, tmp_path / "project", table)
        return [hold.cause for hold in explainer.holds(explainer.find(name))]

    assert "driver" in causes("torch") and causes("modern") == ["glibc"] and causes("nvcc") == ["rule"]
    added = [Added("tqdm<31", "it breaks", "fix", ("other",)), Added("tqdm<32", "it is known to break")]
    assert causes("tqdm", replace(locked, stack=with_added(locked.stack, added))) == ["fix", "rule"]
    cli("solve", "-o", "env.lock")
    assert causes("modern", dsenv.read_lock("env.lock")) == ["glibc"]


def test_outdated(locked):
    write("limits.txt", "")
    rows = {row["name"]: row for row in cli_json("outdated")["packages"]}
    assert [rows["plain"][key] for key in ("version", "allowed", "newest", "held_by")] == ["1.0", "2.0", "2.0", []]
    assert rows["modern"]["held_by"][0]["cause"] == "glibc" and "driver" in str(rows["torch"]["held_by"])
    assert rows["deepspeed"]["held_by"][0]["cause"] == "package"  # old-web's pydantic is too old for a newer one
    assert "tqdm" not in rows and "\npydantic " not in cli("outdated").stdout
    assert "old-web 1.0 needs pydantic<2" in cli("outdated", "--all").stdout and dsenv.read_lock("env.lock") == locked


def test_a_lock_of_format_1_says_what_it_lacks():
    for command in (["why", "torch"], ["tree"], ["list"]):
        result = cli(*command, "--lock", SAMPLES / "format-1.lock")
        assert "torch" in result.stdout and "does not say what its packages need" in result.stderr


def test_a_range_of_the_users_is_not_blamed_for_what_a_rule_does(mirror):
    arguments = ("--gpu", "a100", "--driver", "550.54.15", "deepspeed>=0.10.0,<=0.18.4")
    plan = cli("plan", *arguments).stdout
    assert "torch 2.5.1 fits too" in plan and "torch 2.10.0 fits" not in plan  # that one cannot load its checkpoints
    cli("solve", *arguments, "--python", PYTHON, "-o", "env.lock")
    [row] = [row for row in cli_json("outdated")["packages"] if row["name"] == "deepspeed"]
    for holds in (row["held_by"], cli_json("why", "deepspeed")["held_by"]):
        assert [hold["requirement"] for hold in holds[:2]] == ["deepspeed<0.15.2", "deepspeed<=0.18.4,>=0.10.0"]
