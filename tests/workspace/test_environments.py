"""Several environments in one lock."""

import shlex
from collections import Counter
from pathlib import Path

import pytest

import dsenv
from dsenv.lock.format.read import parse_locks, read_locks
from dsenv.lock.format.write import dump_lock, dump_locks
from dsenv.lock.model import locked_versions
from dsenv.resolve.environments import differing
from tests.support.commands import SAMPLES, cli, cli_json, stand_in_smi, write
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

TEAM = f"""[project]
name = "me"
dependencies = ["plain", "only-sdist"]
optional-dependencies.train = ["other"]

[dependency-groups]
test = ["tool", "plain<2"]

[tool.dsenv]
python = "{PYTHON}"

[tool.dsenv.environments]
ci = {{ gpu = "none", group = "test" }}
cluster = {{ gpu = "h100", driver = 580, extra = "train", glibc = "2.35" }}
arm = {{ gpu = "gh200", driver = 580 }}
desktop = {{ gpu = "RTX 4090", driver = 580 }}
"""


@pytest.fixture
def team(mirror):
    write("pyproject.toml", TEAM)
    cli("solve")
    return read_locks("env.lock")


def test_they_share_versions_and_lines(team):
    text = Path("env.lock").read_text()
    assert list(team) == ["ci", "cluster", "arm", "desktop"] and differing(team.values()) == {}
    assert team["arm"].target.platform == "linux-aarch64" and locked_versions(team["cluster"])["plain"] == "1.0"
    assert [name for name, lock in team.items() if "tool" in locked_versions(lock)] == ["ci"]
    assert Counter(text.split())["tqdm-30.0-py3-none-any.whl:"] == 1 and dump_locks(team) == text
    assert "No package changes." in cli("solve").stderr and Path("env.lock").read_text() == text

    assert (
        "kept the same as in the environment ci, where you ask for plain<2"
        in cli("why", "plain", "--env", "arm").stdout
    )
    assert cli_json("check")["ok"] and cli_json("check", "--gpu", "4090", "--driver", "580")["ok"]
    hint = cli("check", "--gpu", "v100", "--driver", "535", status=1).stderr
    assert "dsenv init --env other --gpu v100 --driver 535 && dsenv solve -o env.lock" in hint

    said = cli("export", "-f", "dockerfile", status=2).stderr
    command = shlex.split(said.splitlines()[-1])
    assert "--ignore-gpu --env desktop" in cli(*command[1:]).stdout
    cli("pack", "--env", "ci", "--no-dsenv", "-o", "ci.bundle")
    cli("create", "--from", "ci.bundle", "--no-smoke")
    assert dump_lock(dsenv.read_lock(".dsenv/dsenv/env.lock")) == dump_lock(team["ci"])

    write("before.lock", text)
    cli("add", "--group", "test", "picky", "--no-sync")
    assert list(cli_json("diff", "before.lock", "env.lock")["sections"]) == ["ci: inputs", "ci: pypi"]
    assert not cli_json("diff", "before.lock", "env.lock", "--env", "arm")["changed"]


def test_create_takes_the_one_that_fits(team, host):
    def created(*arguments):
        return cli_json("create", "--no-smoke", *arguments)["env"]

    assert created() == "ci"
    assert created("--env", "cluster") == created() == "cluster"  # as on a login node
    stand_in_smi(host / "bin", [("NVIDIA GeForce RTX 4090", "8.9")], "580.95.05")
    assert created() == "desktop"
    assert "does not hold the environment ci" in cli("run", "--no-sync", "--env", "ci", "true", status=2).stderr
    stand_in_smi(host / "bin", [("Tesla V100", "7.0")], "535.183.01")
    said = cli("create", status=1).stderr
    assert "desktop: " in said and "dsenv init --env here --gpu auto && dsenv solve -o env.lock" in said
    assert "dsenv create --env arm" in cli("create", "--env", "amr", status=2).stderr


def test_a_node_that_the_installed_one_does_not_fit_is_told_which_does(team, host):
    cli("create", "--no-smoke", "--env", "cluster")
    stand_in_smi(host / "bin", [("NVIDIA GeForce RTX 4090", "8.9")], "580.95.05")
    write(host / "bin/ssh", "#!/bin/sh\nexec sh -s\n", executable=True)
    nodes = ("--hostfile", write("hostfile", "node-1 slots=1\n"))
    assert "--env desktop -p" in cli("verify", *nodes, status=1).stdout and cli_json("check", *nodes)["ok"]


def test_without_a_manifest_one_is_added_and_no_pin_goes_back(solve):
    dsenv.write_lock(solve("plain", gpu="h100", driver="580"), "env.lock")
    before = dsenv.read_lock("env.lock")
    assert "adds the environment old" in cli("solve", "-o", "env.lock", "--env", "old", "--gpu", "v100").stderr
    locks = read_locks("env.lock")
    assert dump_lock(locks["default"]) == dump_lock(before) and "torch" in differing(locks.values())
    cli("solve", "-o", "env.lock", "-U")
    assert differing(read_locks("env.lock").values()) == {}
    with pytest.raises(dsenv.InputError, match="several environments: default, old"):
        dsenv.read_lock("env.lock")


class TestText:
    @pytest.fixture
    def text(self):
        return (SAMPLES / "format-2-environments.lock").read_text()

    def test_the_sample_opens_whole(self, text):
        locks = parse_locks(text)
        assert dump_locks(locks) == text.replace("format: 2", "format: 3") and [
            len(lock.recipes) for lock in locks.values()
        ] == [2, 3, 2, 2]
        assert locks["cluster"].held_back and locks["cluster"].request.overrides == ("numpy>=2",)

    @pytest.mark.parametrize(
        ("old", "new", "said"),
        [
            ('  "ci":', '  "nobody":', "not among the `environments`"),
            ('  "ci":', '  "ci, arm":', "given twice for arm"),
            ('environments: ["ci", ', 'environments: ["ci", "ci", ', "different names"),
            ('environments: ["ci", ', 'environments: ["a;b", "ci", ', "not an environment's name"),
            ('  "ci":\n', '  "ci":\n    format: 1\n', "not a known key"),
        ],
    )
    def test_damage_is_refused(self, text, old, new, said):
        with pytest.raises(dsenv.InputError, match=said):
            parse_locks(text.replace(old, new))
