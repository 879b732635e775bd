"""A project that is renamed or copied, that has a space in its path, or whose environment lies elsewhere."""

import os
import shutil
from pathlib import Path

import pytest

from tests.safe.common import folder_package, solve_here
from tests.support.commands import cli, commit_all, run, write

pytestmark = [pytest.mark.journey, pytest.mark.usefixtures("mirror")]

WHERE = "import mine, sys; print(mine.__file__, sys.prefix, sep='\\n')"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Make a project that is installed in place, and go into it."""

    def start(name, *options):
        monkeypatch.chdir(folder_package(tmp_path / name, "mine", requires=["plain"]))
        solve_here("-e", ".")
        commit_all()
        said = cli("sync", "--no-smoke", *options).stderr
        write(".dsenv/etc/own.txt", "mine")
        cli("run", "true")
        return said

    return start


def code_and_prefix():
    result = cli("run", "--no-smoke", "python", "-c", WHERE)
    return *map(Path, result.stdout.splitlines()), result.stderr


@pytest.mark.parametrize(
    ("old", "options", "new"),
    [("old", (), "new"), ("old", (), "new name"), ("old name", (), "new"), ("old", ("-p", "../scratch"), "new name")],
)
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_renamed_or_copied_project_works_after_one_sync(start, tmp_path, old, options, new, is_copy):
    start(old, *options)
    _, first_prefix, _ = code_and_prefix()
    os.chdir(tmp_path)
    run(*(["cp", "-a"] if is_copy else ["mv"]), old, new)
    os.chdir(new)
    assert "drifted" not in cli("sync", "--no-smoke").stderr
    code, prefix, said = code_and_prefix()
    assert code.is_relative_to(tmp_path / new) and said == "" and run("git", "status", "--short").stdout == ""
    cli("add", "other", "--no-smoke")
    if is_copy:
        os.chdir(tmp_path / old)
        assert code_and_prefix() == (tmp_path / old / "mine/__init__.py", first_prefix, "") and prefix != first_prefix
        assert "other" not in Path("env.lock").read_text()
    else:
        assert Path(".dsenv/etc/own.txt").read_text() == "mine"


@pytest.mark.parametrize("options", [(), ("-p", "../scratch")])
def test_a_copy_never_uses_or_changes_the_originals_environment(start, tmp_path, options):
    start("old", *options)
    run("cp", "-a", tmp_path / "old", tmp_path / "new")
    os.chdir(tmp_path / "new")
    assert "has no earlier state here" in cli("rollback", status=1).stderr
    assert code_and_prefix()[0].is_relative_to(tmp_path / "new")


def test_a_copy_of_a_renamed_project_leaves_it_its_environment(start, tmp_path):
    start("old", "-p", "../scratch")
    shutil.move(tmp_path / "old", tmp_path / "new")
    run("cp", "-a", tmp_path / "new", tmp_path / "copy")
    for name, is_own in (("copy", False), ("new", True)):
        os.chdir(tmp_path / name)
        code, prefix, _ = code_and_prefix()
        assert code.is_relative_to(tmp_path / name) and prefix.is_relative_to(tmp_path / "scratch") == is_own
    assert "nothing-to-roll-back" in cli("rollback", status=1).stderr


def test_without_a_sync_a_renamed_environment_is_refused_by_name(start, tmp_path):
    start("old")
    shutil.move(tmp_path / "old", tmp_path / "new")
    os.chdir(tmp_path / "new")
    assert "Run `dsenv sync` once" in cli("run", "--no-sync", "true", status=2).stderr
    cli("sync", "--no-smoke")
    assert "nothing-to-roll-back" in cli("rollback", status=1).stderr


def test_a_path_with_a_space_gets_a_link(start, tmp_path):
    assert "is a link" in start("my project")
    assert Path(".dsenv").resolve().is_relative_to(tmp_path / "home/.local/share/dsenv")
    assert run(".dsenv/bin/python", "-c", "import plain, mine").returncode == 0
    assert "bad-prefix" in cli("create", "-p", "my env", status=2).stderr


def test_only_the_first_prefix_is_remembered(start, tmp_path):
    assert "need no -p" in start("project", "-p", "../first")
    Path(".dsenv").unlink()
    cli("create", "--no-smoke", "-p", ".dsenv-beside")
    cli("create", "--no-smoke", "-p", "../first")
    cli("create", "--no-smoke", "-p", "../second")
    assert Path(".dsenv").resolve() == tmp_path / "first"
    shutil.rmtree(tmp_path / "first")  # as a cluster clears its scratch space
    assert code_and_prefix()[1].is_relative_to(tmp_path / "first")
