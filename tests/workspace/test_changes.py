"""`add`, `remove`, `rollback` and `run`, from the file to the environment."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dsenv
from dsenv.lock.model import locked_versions
from tests.support.commands import DSENV, ROOT, cli, cli_json, plain_version, run, write
from tests.support.packages import source_tree
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

# Runs dsenv, and kills it just before it first renames, links or removes a path that matches a pattern.
KILLED_AT = """
import os, re, sys
pattern = sys.argv.pop(1)
def watch(event, arguments):
    if event in ("os.rename", "os.symlink", "os.link", "os.remove") and re.search(pattern, f"{event} {arguments}"):
        os.kill(os.getpid(), 9)
sys.addaudithook(watch)
import dsenv.__main__
"""
SWITCH = ("symlink .*generations/next", "rename .*generations/next")


def state():
    return Path("pyproject.toml").read_text(), Path("env.lock").read_text(), os.readlink(".dsenv/.generations/current")


def imports(module):
    return run(".dsenv/bin/python", "-c", f"import {module}", status=None).returncode == 0


@pytest.fixture
def installed(project):
    cli("run", "--sync", "--no-smoke", "true")
    return project


def test_add_and_remove(installed):
    before = state()
    assert "+  other  1.0" in cli("add", "other", "--dry-run").stdout and state() == before
    said = cli("add", "other", "--no-smoke").stdout
    assert "+  other  1.0" in said and "Added other to pyproject.toml." in said
    assert imports("other") and dsenv.check() == [] and cli("run", "true").stderr == ""
    assert cli_json("remove", "other", "--no-smoke")["sections"]["pypi"] == [{"name": "other", "old": "1.0", "new": ""}]
    assert not imports("other") and state()[:2] == before[:2]
    assert sorted(os.listdir()) == [".dsenv", "env.lock", "pyproject.toml"]


def test_any_failure_leaves_all_three_as_they_were(installed):
    before = state()
    for arguments, said in (
        (["no-such-package"], "pypi-conflict"),
        (["broken", "--no-smoke"], "build-failed"),
        (["other"], "Nothing was changed."),  # the tiny torch fails the proof
        (["other", "--group", "dev", "--conda"], "Only one of"),
    ):
        result = cli("add", *arguments, status=None)
        assert result.returncode and said in result.stdout + result.stderr and state() == before
    assert "`dsenv why tqdm`" in cli("remove", "tqdm", status=2).stderr


def test_a_switch_that_fails_puts_the_files_back(installed):
    before = state()
    Path(".dsenv/.generations/next/in-the-way").mkdir(parents=True)
    cli("add", "other", "--no-smoke", status=3)
    assert state() == before


def test_without_a_manifest_the_locks_own_file_or_inputs_are_edited(solve):
    dsenv.write_lock(solve("plain"), "env.lock")
    cli("add", "other", "--no-sync")
    assert dsenv.read_lock("env.lock").request.requirements == ("plain", "other") and not Path(".dsenv").exists()
    file = write("sub/needs.txt", "plain\n")
    dsenv.write_lock(solve(files=["sub/needs.txt"]), "env.lock")
    cli("add", "other", "--no-sync", cwd="sub")
    assert file.read_text() == "plain\nother\n" and dsenv.check() == []


def test_a_project_that_installs_itself(mirror, project):
    for name, text in source_tree("me", "0").items():
        write(name, text + project.read_text() if name == "pyproject.toml" else text)
    Path("PKG-INFO").unlink()
    project.write_text(project.read_text().replace("driver = 535", "driver = 535\neditable = '.'"))
    cli("solve")
    before = project.read_text()
    cli("remove", "tool", "--dry-run")
    assert project.read_text() == before
    cli("remove", "tool", "--no-sync")
    assert "tool" not in locked_versions(dsenv.read_lock("env.lock"))


def test_the_kept_torch_does_not_sink_a_new_package_to_an_ancient_release(project):
    cli("solve")
    cli("add", "engine", "--no-sync")
    versions = locked_versions(dsenv.read_lock("env.lock"))
    assert (versions["engine"], versions["torch"][:5]) == ("1.0", "2.6.0")


def test_what_will_be_compiled_is_said_first(project):
    project.write_text(project.read_text().replace("driver = 535", "driver = 535\nno-prebuilt = true"))
    cli("solve")
    assert "To compile: causal-conv1d" in cli("add", "causal-conv1d", "--dry-run").stdout


def test_two_adds_at_once_both_land(installed):
    children = [subprocess.Popen([*DSENV, "add", name, "--no-smoke"]) for name in ("other", "picky")]
    assert [child.wait(120) for child in children] == [0, 0]
    assert imports("other, picky") and dsenv.check() == []


def test_rollback_and_the_warnings_of_run(installed):
    assert "no earlier state" in cli("rollback", status=1).stderr
    cli("add", "plain==2.0", "--no-sync")
    for _ in range(2):
        assert cli("run", "--no-sync", "true").stderr == "warning: The environment is behind env.lock.\n"
    cli("run", "--no-smoke", "true")
    assert "~  plain  2.0 -> 1.0" in cli("rollback").stdout and plain_version() == "1.0"
    assert "plain==1.0" in installed.read_text()
    cli("rollback")
    assert plain_version() == "2.0" and cli("run", "true").stderr == ""
    installed.write_text(installed.read_text().replace('"tool"', '"other"'))
    [line] = cli("run", "--no-sync", "true").stderr.splitlines()
    assert line.startswith("warning: env.lock is behind its inputs: other is asked for")
    assert cli("run", "--no-smoke", "python", "-c", "import other; print(1)").stdout == "1\n"
    assert cli("run", "true").stderr == ""


def test_a_run_that_is_up_to_date_imports_little(installed):
    imported = run(sys.executable, "-X", "importtime", "-m", "dsenv", "run", "--", "true").stderr
    assert "dsenv.cli.main" in imported and not {"click", "yaml", "packaging"} & set(imported.split())


def test_a_copy_of_the_project_does_not_edit_the_original(installed, tmp_path):
    run("cp", "-a", ".", tmp_path / "copy")
    before = state()
    assert "was made as" in cli("run", "--no-sync", "true", cwd=tmp_path / "copy").stderr
    cli("add", "other", "--no-smoke", cwd=tmp_path / "copy")
    assert state() == before
    assert run(tmp_path / "copy/.dsenv/bin/tool").stdout.startswith(str(tmp_path / "copy"))


class TestKilled:
    def kill(self, pattern, *arguments):
        run(sys.executable, "-c", KILLED_AT, pattern, *arguments, status=-signal.SIGKILL)

    def test_add_at_every_step(self, installed):
        """The file, the lock and the environment change in this order, each in one step."""
        cli("add", "picky", "--no-smoke")  # so that there is a generation to prune
        files = state()[:2]
        for pattern, changed in (
            ("link .*torch/__init__", 0),
            ("rename .*fingerprint", 0),
            (r"rename .*pyproject\.toml", 0),
            (r"rename .*env\.lock\.\w+\.tmp", 1),
            *((pattern, 2) for pattern in SWITCH),
            ("remove .*00001/", 3),
        ):
            write("pyproject.toml", files[0])
            write("env.lock", files[1])
            self.kill(pattern, "add", "plain==2.0", "--no-smoke")
            version = run(".dsenv/bin/python", "-c", "import plain, tool; print(plain.__version__)").stdout
            are_new = ["plain==2.0" in state()[0], "plain-2.0" in state()[1], version == "2.0\n"]
            assert are_new == [step < changed for step in range(3)], pattern
            assert ("is behind" in cli("run", "--no-sync", "true").stderr) == (changed in (1, 2)), pattern
        cli("add", "other", "--no-smoke")
        assert dsenv.verify().steps[0].detail == "as locked"
        assert len([path for path in Path(".dsenv/.generations").glob("0*") if not path.is_symlink()]) == 2

    def test_rollback_at_every_step(self, installed):
        cli("add", "plain==2.0", "--no-smoke")
        for pattern in SWITCH:
            self.kill(pattern, "rollback")
            assert plain_version() == "2.0"
        cli("rollback")
        assert plain_version() == "1.0"


def test_an_environment_that_the_first_release_made_is_updated_in_place(mirror, tmp_path):
    if run("git", "-C", ROOT, "archive", "-o", tmp_path / "old.tar", "c86ba9b", status=None).returncode:
        pytest.skip("this copy lacks the history")
    run("tar", "-xf", "old.tar", "solver", "data", cwd=tmp_path)
    old = {"PYTHONPATH": str(tmp_path / "solver")}
    file = write("requirements.txt", "plain==1.0\ntool\n")
    cli("solve", "--gpu", "4090", "--python", PYTHON, "-r", file, "-o", "env.lock", env=old)
    cli("create", "--no-smoke", env=old)
    assert not Path(".dsenv/bin").is_symlink() and cli("run", "true").stderr == ""
    cli("add", "plain==2.0", "--no-smoke")
    assert plain_version() == "2.0" and dsenv.check() == [] and dsenv.verify().steps[0].detail == "as locked"
    assert "Upgrade dsenv" in cli("run", "true", env=old, status=2).stderr
    cli("rollback")
    assert plain_version() == "1.0" and cli("run", "tool").stdout
    cli("add", "other", "--no-smoke")
    assert imports("other") and sorted(os.listdir()) == [".dsenv", "env.lock", "requirements.txt"]
