"""What holds for every command, and for the package as it is shipped."""

import os
import pty
import subprocess

import pytest

import dsenv
from dsenv.cli.group import dsenv as group
from tests.support.commands import DSENV, cli, cli_json


def on_terminal(*arguments, **env):
    leader, follower = pty.openpty()
    child = subprocess.Popen(
        [*DSENV, *arguments], stdout=follower, stderr=follower, env={**os.environ, "TERM": "xterm", **env}
    )
    os.close(follower)
    output = b""
    with pytest.raises(OSError, match="Input/output"):  # how a terminal says that the child is gone
        while True:
            output += os.read(leader, 65536)
    child.wait()
    os.close(leader)
    return output.decode()


def test_plan_json_keeps_its_contract():
    plan = cli_json("plan", "--gpu", "RTX 4090")
    assert {
        "python": "3.12",
        "torch": "2.10.0+cu128",
        "torch_index": "pypi",
        "cuda": "12.8",
        "cuda_label": "nvidia/label/cuda-12.8.1",
        "gxx": "13",
        "deepspeed": "0.20.4",
        "constraints": [],
        "evidence": "built",
    }.items() <= plan.items()


def test_every_command_has_an_example():
    assert all(f"dsenv {name}" in command.help.partition("Example")[2] for name, command in group.commands.items())


def test_completion_knows_commands_and_gpus():
    def complete(*words):
        env = {
            "_DSENV_COMPLETE": "bash_complete",
            "COMP_WORDS": " ".join(("dsenv", *words)),
            "COMP_CWORD": str(len(words)),
        }
        return cli(env=env).stdout.split()

    assert complete("sol") == ["plain,solve"]
    assert "plain,h100" in complete("plan", "--gpu", "h1")


def test_colour_only_on_a_terminal_and_never_under_no_color():
    assert "\x1b[" in on_terminal("plan", NO_COLOR="")
    assert "\x1b[" not in on_terminal("plan", NO_COLOR="1") + cli("plan", status=2).stderr


def test_progress_bars_on_a_terminal(solve):
    dsenv.write_lock(solve(), "env.lock")
    assert "━" in on_terminal("create", "--no-smoke")


def test_an_unwritable_place_exits_with_3(mirror):
    assert "error[" in cli("solve", "--gpu", "a100", "-o", "/proc/env.lock", status=3).stderr
