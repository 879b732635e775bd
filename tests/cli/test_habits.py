"""What users of uv and pixi expect: `sync`, `lock`, `shell`, a help by task, and little output."""

import re
import shutil
import time
from pathlib import Path

import click
import pytest

import dsenv
from dsenv.cli import errors, terminal
from dsenv.cli.group import dsenv as group
from dsenv.cli.help import summary_of
from dsenv.util.progress import SECONDS
from tests.repair.test_fix import in_process
from tests.safe.common import TARGET, locked, solve_here
from tests.support.commands import cli, plain_version, run, stand_in_smi, write
from tests.support.registry import PYTHON


class TestHelp:
    def test_each_command_stands_once_with_its_whole_summary(self):
        rows = re.findall(r"(?m)^  ([a-z]+)  +(.+)$", cli("--help").stdout)
        assert sorted(rows) == sorted((name, summary_of(command)) for name, command in group.commands.items())
        assert all(summary.endswith(".") for _, summary in rows)

    @pytest.mark.parametrize("name", group.commands)
    def test_each_option_stands_once_in_a_short_group(self, name):
        command = group.commands[name]
        text = command.get_help(click.Context(command))
        flags = [option.opts[0] for option in command.params if isinstance(option, click.Option)]
        assert sorted(re.findall(r"(?m)^  (-[\w-]+)", text)) == sorted([*flags, "--help"])
        assert max(len(re.findall(r"(?m)^  -", part)) for part in text.split("\n\n")) <= 12

    @pytest.mark.parametrize(("word", "way"), [("install", "dsenv sync"), ("update", "dsenv lock --upgrade")])
    def test_another_tools_command_points_the_way(self, word, way):
        assert way in cli(word, "numpy", status=2).stderr


def test_another_tools_option_points_the_way():
    assert "--group dev" in cli("add", "--dev", "pytest", status=2).stderr
    assert "`dsenv lock`" in cli("sync", "--gpu", "h100", status=2).stderr


def test_a_fault_of_dsenv_has_a_status_of_its_own():
    assert errors._as_dsenv_error(KeyError("x")).exit_status == 70


def test_a_log_names_only_slow_steps_and_tells_how_far_they_are(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_SLOW_SECONDS", 0.2)
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", 0.2)
    with terminal.Terminal().step("Quick"):
        pass
    with terminal.Terminal().step("Building", 120, SECONDS), terminal.Terminal().step("Fetching", 8e6, "bytes") as done:
        done(2e6)
        time.sleep(1)
    lines = capsys.readouterr().err.splitlines()
    assert {"Building ... about 2 min left", "Fetching ... 2 of 8 MB, under a minute left"} <= set(lines)
    assert "Quick ..." not in lines


@pytest.mark.journey
@pytest.mark.usefixtures("mirror")
class TestEveryDay:
    def said(self, result):
        return [line for line in result.stderr.splitlines() if " ..." not in line]

    def test_a_solve_says_what_changed_and_warns_last(self):
        write("requirements.txt", "--prefer-binary\nplain\n")
        first = self.said(solve_here("-r", "requirements.txt"))
        assert [line.split()[0] for line in first] == ["Stack:", "Locked", "warning:"]
        write("requirements.txt", "plain\n")
        assert [line.split()[0] for line in self.said(cli("lock"))] == ["No", "Locked"]
        assert "has machine code for 8.0" in cli("lock", "-v").stderr

    def test_named_inputs_say_what_they_leave_unread(self):
        write("requirements.txt", "other\n")
        write("train.py", "")
        assert "yourself: requirements.txt, train.py" in solve_here("plain").stderr

    def test_run_takes_a_python_file(self):
        solve_here("plain")
        write("show.py", "import plain; print(plain.__version__)")
        assert cli("run", "--no-smoke", "show.py").stdout == "2.0\n"

    def test_a_passed_proof_is_a_few_lines(self, ops_pass):
        solve_here("plain")
        status, said = in_process("create")
        assert status == 0 and "Passed: the ops, your packages' imports" in said and "a stand-in" not in said

    def test_an_upgrade_is_of_the_projects_lock(self):
        solve_here("plain", "--exclude-newer", "2024-08-01")
        write("env.lock", re.sub(r".*exclude_newer.*\n", "", Path("env.lock").read_text()))
        assert cli("solve", "--upgrade").stdout == "" and locked("plain").version == "2.0"

    def test_sync_locks_a_fresh_clone_and_then_follows_its_files(self, host):
        write("requirements.txt", "plain==1.0\n")
        write(".python-version", PYTHON)
        assert "dsenv lock" in cli("sync", status=2).stderr and not Path("env.lock").exists()
        stand_in_smi(host / "bin", [("NVIDIA A100-SXM4-80GB", "8.0")], "550.54.15")
        cli("sync", "--no-smoke")
        assert plain_version() == "1.0"
        old = Path("env.lock").read_text()
        write("requirements.txt", "plain==2.0\n")
        assert "stale-lock" in cli("sync", "--locked", status=1).stderr and Path("env.lock").read_text() == old
        assert "1.0 -> 2.0" in cli("sync", "--no-smoke").stdout and plain_version() == "2.0"
        write("requirements.txt", "plain==1.0\n")
        write("env.lock", old)  # as after a pull
        assert "2.0 -> 1.0" in cli("sync", "--locked", "--no-smoke").stdout and dsenv.check() == []

    @pytest.mark.parametrize(("name", "own_file"), [("bash", ".bashrc"), ("zsh", ".zshrc"), ("dash", ".shrc")])
    def test_a_shell_reads_the_users_own_file_and_then_activates(self, name, own_file):
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")
        cli("lock", *TARGET, "plain")
        write(Path.home() / "bin/python", "#!/bin/sh\necho another\n", executable=True)
        own = write(Path.home() / own_file, 'OWN=read; PATH="$HOME/bin:$PATH"\n')
        typed = 'echo "$OWN $(python -c "import plain; print(plain.__version__)")"; exit 7\n'
        env = {"SHELL": shutil.which(name), "ENV": str(own)}
        assert "read 2.0" in cli("shell", "--no-smoke", input=typed, env=env, status=7, start_new_session=True).stdout

    def test_a_job_starts_from_bytecode_that_an_edit_makes_void(self, ops_pass, monkeypatch):
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        solve_here("plain")
        code = "import plain, os; print(plain.__version__, os.stat(plain.__cached__).st_ino)"
        dsenv.create(prefix="first")
        dsenv.create(prefix="second")
        assert run("first/bin/python", "-c", code).stdout == run("second/bin/python", "-c", code).stdout
        write(f"first/lib/python{PYTHON}/site-packages/plain/__init__.py", "__version__ = 'edited'")
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")
        assert [plain_version(prefix) for prefix in ("first", "second")] == ["edited", "2.0"]
        dsenv.create(prefix="unproven", smoke=False)
        assert list(Path(f"unproven/lib/python{PYTHON}/site-packages/einops").glob("__pycache__/*.pyc"))


@pytest.mark.parametrize("name", ["requirements.txt", "pyproject.toml", "environment.yml"])
def test_a_conflict_from_a_merge_is_named(name):
    write(name, "\n<<<<<<< HEAD\na\n=======\nb\n>>>>>>> theirs\n")
    assert f"{name}:2: a merge has left a conflict" in cli("plan", *TARGET, "-r", name, status=2).stderr


def test_a_bad_requirement_is_found_on_its_own_line():
    lines = ["[project]", 'keywords = ["my data"]', "dependencies = [", '  # "my data"', '  "a",', '  "my data",', "]"]
    write("pyproject.toml", "\n".join(lines))
    assert "pyproject.toml:6" in cli("plan", *TARGET, "-r", "pyproject.toml", status=2).stderr
