"""What holds for every command, and for the package as it is shipped."""

import os
import pickle
import pty
import subprocess
import sys
import zipfile

import pytest

import dsenv
from dsenv.cli.main import dsenv as group
from dsenv.util.first_error import first_error
from tests.support.commands import DSENV, ROOT, cli, cli_json, run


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
        "deepspeed": "0.20.3",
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


def test_plan_imports_nothing_heavy():
    code = "import sys, dsenv; dsenv.plan(dsenv.target('a100', driver='535')); print(*sys.modules)"
    assert not {"rattler", "requests", "rich", "torch"} & set(run(sys.executable, "-c", code).stdout.split())


def test_an_error_survives_a_process_pool():
    error = pickle.loads(pickle.dumps(dsenv.NoFitError("no-stack", "Nothing fits.", "Ask for less.")))
    assert (type(error), error.code, str(error), error.hint) == (
        dsenv.NoFitError,
        "no-stack",
        "Nothing fits.",
        "Ask for less.",
    )


def test_the_public_names_resolve():
    assert all(callable(getattr(dsenv, name)) for name in dsenv.__all__)


def test_the_first_real_error_is_shown_and_not_the_symptom():
    log = """/usr/bin/ld: cannot find -laio: No such file or directory
        collect2: error: ld returned 1 exit status
        CUDAContext.h:6:10: fatal error: cusparse.h: No such file or directory
        other.h:1:1: error: a consequence
        RuntimeError: Error building extension 'cpu_adam'
        AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"""
    assert first_error(log) == "CUDAContext.h:6:10: fatal error: cusparse.h: No such file or directory"


def test_the_wheel_carries_its_data_and_works_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).extractall(tmp_path / "site")
    code = "import dsenv.util.files as files; print(files.data_file('compat.toml'))"
    env = {"PYTHONPATH": str(tmp_path / "site")}
    assert run(sys.executable, "-c", code, env=env).stdout.strip() == str(tmp_path / "site/dsenv/data/compat.toml")
    assert cli_json("plan", "--gpu", "h100", env=env)["evidence"] == "built"
