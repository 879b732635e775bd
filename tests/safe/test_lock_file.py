"""`solve > env.lock` is as safe as `solve -o env.lock`, and a lock loses no input."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

import dsenv
from tests.safe.common import TARGET, locked, solve_here
from tests.support.commands import DSENV, cli, commit_all, run, write

pytestmark = pytest.mark.journey


def redirected(*arguments, status=0):
    return run("sh", "-c", f"{shlex.join([*DSENV, *arguments])} > env.lock", status=status)


@pytest.fixture
def good(mirror, monkeypatch):
    """The text of a lock with a private package, and a pin that a new solve would not choose."""
    monkeypatch.setenv("UV_INDEX", f"corp={mirror.url}/private/simple")
    write("requirements.txt", "in-house\nplain==1.0\n")
    solve_here("-r", "requirements.txt")
    write("requirements.txt", "in-house\nplain\n")
    solve_here()
    return Path("env.lock").read_text()


@pytest.mark.parametrize("arguments", [("--gpu", "auto"), ("--no-such-option",), (*TARGET, "no-such-package")])
def test_a_solve_that_fails_leaves_the_lock(good, arguments):
    assert redirected("solve", *arguments, status=None).returncode
    assert Path("env.lock").read_text() == good


@pytest.mark.parametrize("known_from", ["dsenv's copy", "git"])
def test_pins_inputs_and_sources_stay(good, known_from, tmp_path):
    if known_from == "git":
        commit_all()
        shutil.rmtree(tmp_path / "cache")
    redirected("solve", *TARGET)
    assert Path("env.lock").read_text() == good and locked("plain").version == "1.0"


def test_a_lock_that_git_has_brought_since_outranks_the_copy(good):
    write("env.lock", good.replace("550.54.15", "560.35.03"))
    commit_all()
    redirected("solve", "--gpu", "auto", status=None)
    assert "560.35.03" in Path("env.lock").read_text()


def test_a_private_package_is_not_swapped(good, monkeypatch):
    monkeypatch.delenv("UV_INDEX")
    assert "error[source-changed]" in redirected("solve", *TARGET, "--upgrade", status=1).stderr
    assert Path("env.lock").read_text() == good


def test_naming_a_package_adds_to_the_inputs(good):
    cli("solve", "other", "-o", "env.lock")
    lock = dsenv.read_lock("env.lock")
    assert (lock.request.files, lock.request.requirements) == (("requirements.txt",), ("other",))
    assert lock.request.python and locked("in-house").source == "corp"
    cli("solve", "other", "--replace-inputs", "-o", "env.lock")
    assert not dsenv.read_lock("env.lock").request.files and not locked("in-house")


def test_the_doctor_overwrites_no_lock(good):
    said = cli("doctor", "--python", sys.executable, "--gpu", "a100", "--lock", "env.lock", status=2).stderr
    assert "env.lock" in said and "exists" in said and Path("env.lock").read_text() == good


def test_a_lock_that_was_removed_does_not_come_back(good):
    commit_all()
    Path("env.lock").unlink()
    redirected("solve", *TARGET, "plain")
    assert locked("plain").version == "2.0" and not locked("in-house")
