"""`fix`, with real solves, installs and imports. The ops are taken as built, as nothing here can compile."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner

import dsenv
from dsenv.cli.group import dsenv as command
from dsenv.lock.format.read import read_locks
from dsenv.lock.model import locked_versions
from dsenv.proof.blame import Blame
from dsenv.repair.workbench import FailedCheck, Verdict, Workbench
from tests.support.commands import cli, plain_version, write
from tests.support.registry import PYTHON

pytestmark = [pytest.mark.journey, pytest.mark.usefixtures("ops_pass")]
ANCIENT = FailedCheck("import ancient", Blame("", ("ancient",), ("ancient 1.0",), "", "ancient", too_new_python="3.10"))


@pytest.fixture
def lock_file(solve):
    def lock_file(*requirements, **request):
        dsenv.write_lock(solve(*requirements, **request), "env.lock")
        return Path("env.lock").read_text()

    return lock_file


def added_by_fix():
    return [added.requirement for added in dsenv.read_lock("env.lock").stack.added if added.by == "fix"]


def in_process(*arguments):
    """The stand-in for the ops does not reach a child process."""
    result = CliRunner().invoke(command, arguments, standalone_mode=False, catch_exceptions=False)
    return result.return_value, result.output


def test_the_newest_release_that_works_is_found_and_kept(lock_file):
    lock_file("old-user", "plain")
    status, said = in_process("create")
    assert status == 1 and "old-user 1.0 and base-lib 3.0 are at odds" in said and "Run `dsenv fix`" in said

    repair = dsenv.fix()
    [added] = repair.added
    assert (added.requirement, added.because_of) == ("base-lib<2", ("old-user",))
    assert "old_name" in added.reason and "/" not in added.reason
    assert locked_versions(repair.lock)["base-lib"] == "1.2" and len(repair.tried) <= 4
    cli("run", "python", "-c", "import old_user")
    assert dsenv.create().repeated and sorted(os.listdir()) == [".dsenv", "env.lock"]

    fixed = Path("env.lock").read_text()
    for options in ((), ("--upgrade",), ("old-user", "plain", "--python", PYTHON)):
        cli("solve", "-o", "env.lock", *options)
        assert Path("env.lock").read_text() == fixed
    assert "no longer fits" in cli("solve", "-o", "env.lock", "old-user", "base-lib>=2", "--python", PYTHON).stderr
    for options in (("-P", "base-lib"), ("plain", "--replace-inputs")):
        write("env.lock", fixed)
        cli("solve", "-o", "env.lock", *options)
        assert added_by_fix() == []


def test_a_pin_holds_so_the_other_package_moves(lock_file):
    lock_file("new-user", "base-lib==1.1")
    status, said = in_process("fix")
    assert status == 0 and "2.1 -> 1.5" in said and added_by_fix() == ["new-user<2"]


def test_one_error_behind_another(lock_file):
    lock_file("sly")
    assert dsenv.fix().passed and added_by_fix() == ["base-lib<2", "cachetools"]


def test_the_failure_with_the_fewest_packages_is_mended_first(lock_file):
    lock_file("around-old-user", "old-user")
    [added] = dsenv.fix().added
    assert added.reason.startswith("import old-user failed")


def test_a_modules_owner_may_come_from_the_importers_extras(lock_file):
    lock_file("with-extra")
    assert dsenv.fix().passed and added_by_fix() == ["oddly-named"]


@pytest.mark.parametrize(("package", "added"), [("adviser", ["oddly-named"]), ("bad-adviser", [])])
def test_an_errors_advice_is_followed_only_if_the_extras_agree(lock_file, package, added):
    lock_file(package)
    assert f"{package} 1.0 asks for oddly-named, which is not installed" in in_process("create")[1]
    assert dsenv.fix().passed == bool(added) and added_by_fix() == added


def test_a_name_is_never_guessed_from_an_import(lock_file, mirror):
    lock_file("wants-stranger")
    mirror.log.clear()
    repair = dsenv.fix()
    assert not repair.passed and "which package has in_house" in repair.obstacle
    assert "in-house" not in str(mirror.log) and os.listdir() == ["env.lock"]


def test_a_package_that_cannot_be_built(lock_file):
    lock_file("fragile")
    assert dsenv.fix().passed and added_by_fix() == ["fragile<2"]


def test_a_python_that_is_too_new_is_named(lock_file):
    lock_file("ancient")
    status, said = in_process("fix")
    assert status == 1 and "ancient 1.0 does not work with Python 3.10 or newer" in said
    assert f"never moves your own Python {PYTHON}" in said


def test_an_older_python_is_tried_and_kept(lock_file, monkeypatch):
    """The tiny channel's other Pythons are empty, so the trial is solved and not installed."""
    lock_file("ancient", python="")
    tried = []

    def rerun(self, lock, check):
        tried.append(lock)
        return Verdict()

    monkeypatch.setattr(Workbench, "prove", lambda self, lock: (None, [ANCIENT]))
    monkeypatch.setattr(Workbench, "rerun", rerun)
    dsenv.fix()
    assert [lock.stack.python for lock in tried] == ["3.9"]
    dsenv.write_lock(tried[0], "env.lock")
    cli("check")
    cli("solve", "-o", "env.lock", "--upgrade")
    assert added_by_fix() == ["python<3.10"] and dsenv.read_lock("env.lock").stack.python == "3.9"
    cli("solve", "-o", "env.lock", "plain", "--replace-inputs")
    assert added_by_fix() == []


def test_a_pin_in_the_way_is_named_and_nothing_changes(lock_file, solve, create):
    create(solve("plain==1.0"))
    before = lock_file("old-user", "base-lib==2.1", "plain")
    status, said = in_process("fix")
    assert status == 1 and "never moves your own base-lib==2.1" in said
    assert Path("env.lock").read_text() == before and plain_version() == "1.0"
    assert sorted(os.listdir()) == [".dsenv", "env.lock"]


def test_a_dry_run_and_a_search_that_is_out_of_time_write_nothing(lock_file):
    before = lock_file("old-user")
    assert dsenv.fix(dry_run=True).added
    late = dsenv.fix(minutes=0.0001)
    assert "No change was found in" in late.obstacle and not late.tried
    assert Path("env.lock").read_text() == before and os.listdir() == ["env.lock"]


def test_a_lock_that_passes_is_left_alone(lock_file):
    before = lock_file("plain")
    assert "nothing to fix" in in_process("fix")[1] and Path("env.lock").read_text() == before


def test_a_lock_that_is_behind_its_inputs_is_refused(lock_file):
    write("requirements.txt", "old-user\n")
    lock_file(files=["requirements.txt"])
    write("requirements.txt", "old-user\nplain\n")
    assert "dsenv solve -o env.lock" in cli("fix", status=2).stderr


def test_the_other_environments_get_the_same_fix(lock_file):
    lock_file("old-user")
    cli("solve", "-o", "env.lock", "--env", "ci", "--gpu", "none")
    assert dsenv.fix(env="default").passed
    locks = read_locks("env.lock")
    assert {name: locked_versions(lock)["base-lib"] for name, lock in locks.items()} == {"default": "1.2", "ci": "1.2"}
    assert dsenv.check() == [] and cli("run", "true").stderr == ""
