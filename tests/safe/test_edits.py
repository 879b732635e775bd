"""An edit changes the text as it was typed, and goes together with the lock and the environment."""

import os
import sys
from pathlib import Path

import pytest

from tests.safe.common import SECRET, folder_package, locked, solve_here, version_in_use
from tests.support.commands import cli, files_with, run, write
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

MANIFEST = f'[tool.dsenv]\ngpu = "a100"\ndriver = "550.54.15"\npython = "{PYTHON}"\n'
# Runs dsenv, and the code in its first argument once, at the first audited event that matches the second.
WITH_ACTION = """
import os, re, signal, sys, time
signal.signal(2, signal.default_int_handler)
action, pattern = sys.argv.pop(1), [sys.argv.pop(1)]
def watch(event, arguments):
    if pattern and event in ("subprocess.Popen", "os.rename", "shutil.rmtree") and re.search(pattern[0], f"{event} {arguments}"):
        pattern.clear()
        exec(action)
sys.addaudithook(watch)
import dsenv.__main__
"""
WHILE_UV_RESOLVES = "Popen.*compile"


def with_action(action, moment, *arguments):
    return run(sys.executable, "-c", WITH_ACTION, action, moment, *arguments, status=None)


def test_a_variable_stays_a_variable(start, serve, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    url = serve(password=SECRET).url.replace("//", "//user:${TOKEN}@")
    line = f"other @ {url}/pypi/files/other-1.0-py3-none-any.whl\n"
    file = start(line)
    cli("add", "other[more]", "--no-sync")
    assert file.read_text() == line.replace("other @", "other[more] @") and not files_with(SECRET, ".")


def test_a_typed_password_is_neither_printed_nor_written(start, serve):
    start("")
    url = serve(password=SECRET).url.replace("//", f"//user:{SECRET}@")
    said = cli("add", f"other @ {url}/pypi/files/other-1.0-py3-none-any.whl", "--no-sync", "--json")
    assert SECRET not in said.stdout + said.stderr and not files_with(SECRET, ".") and locked("other")


@pytest.mark.parametrize("arguments", [("other", "--dry-run"), ("no-such-package",), ("other", "--no-sync")])
def test_an_edit_that_is_saved_meanwhile_is_kept(arguments):
    folder_package(".", "mine")
    own = '[project]\nname = "mine"\nversion = "1.0"\ndependencies = ["plain"]\n'
    file = write("pyproject.toml", f'{Path("pyproject.toml").read_text()}{own}{MANIFEST}editable = ["."]\n')
    cli("solve")
    before = file.read_text()
    with_action("open('pyproject.toml', 'a').write('# mine\\n')", WHILE_UV_RESOLVES, "add", *arguments)
    assert file.read_text() == f"{before}# mine\n" and not locked("other")


def test_a_lock_that_changes_meanwhile_is_not_overwritten(start):
    file = start("plain\n")
    theirs = Path("env.lock").read_text() + "# pulled\n"
    action = "open('env.lock', 'a').write('# pulled\\n')"
    assert "file-changed" in with_action(action, WHILE_UV_RESOLVES, "add", "other", "--no-sync").stderr
    assert (file.read_text(), Path("env.lock").read_text()) == ("plain\n", theirs)


def test_poetrys_entry_keeps_its_range_and_extras():
    table = '[tool.poetry.dependencies]\nother = { version = "^1.0", extras = ["more"] }  # why\n'
    file = write("pyproject.toml", table + MANIFEST)
    cli("solve")
    cli("add", "other[b]", "--no-sync")
    assert file.read_text() == table.replace('"more"', '"more", "b"') + MANIFEST


LISTED = '[project]\nname = "p"\nversion = "1"\ndependencies = [\n%s]\n'
TOOL = '# about tool\n[tool.poetry.dependencies.tool]\nversion = "*"\n'


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("requirements.txt", "plain  # gone\n  # about tool\ntool\n", "  # about tool\ntool\n"),
        ("pyproject.toml", LISTED % '  "tool", "plain",  # about both\n', LISTED % '  "tool",  # about both\n'),
        (
            "pyproject.toml",
            LISTED % '  "plain",  # gone\n  # about tool\n  "tool",\n',
            LISTED % '  # about tool\n  "tool",\n',
        ),
        ("pyproject.toml", f'[tool.poetry.dependencies.plain]\nversion = "*"\n{TOOL}', TOOL),
    ],
    ids=["requirements", "one line", "two lines", "poetry"],
)
def test_remove_leaves_the_other_entries_comments(name, before, after):
    file = write(name, before)
    solve_here("-r", name)
    cli("remove", "plain", "--no-sync")
    assert file.read_text() == after


@pytest.mark.skipif(os.getuid() != 0, reason="only root can write another user's file")
def test_a_file_keeps_its_owner(start):
    file = start("plain\n")
    for path in (file, Path("env.lock")):
        os.chown(path, 1234, 1235)
        path.chmod(0o640)
    cli("add", "other", "--no-sync")
    for path in (file, Path("env.lock")):
        assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == (1234, 1235, 0o640)


def test_ctrl_c_after_the_switch_leaves_files_and_environment_alike(start):
    file = start("plain==1.0\n", install=True)
    cli("add", "other", "--no-smoke")
    # The oldest generation is cleared away after the switch.
    ended = with_action(
        "os.kill(os.getpid(), 2); time.sleep(1)", r"rmtree.*\.generations/00001", "add", "plain==2.0", "--no-smoke"
    )
    assert ended.returncode != 0
    assert ("plain==2.0" in file.read_text(), locked("plain").version, version_in_use("plain")) == (True, "2.0", "2.0")


def test_a_package_that_only_another_environment_has_is_added_to_this_one():
    environments = '[environments.ci]\npackages = ["plain"]\n[environments.cluster]\npackages = ["other"]\n'
    write("dsenv.toml", MANIFEST.removeprefix("[tool.dsenv]\n") + environments)
    cli("solve")
    cli("add", "--env", "ci", "other", "--no-smoke")
    assert version_in_use("other") == "1.0"


def test_run_follows_the_files(start):
    start("plain==1.0\n", install=True).write_text("plain==2.0\n")
    show = ("--no-smoke", "python", "-c", "import plain; print(plain.__version__)")
    assert cli("run", "--no-sync", *show).stdout == "1.0\n"
    assert cli("run", *show).stdout == "2.0\n"


def test_rollback_undoes_the_edit_the_lock_and_the_environment(start):
    file = start("plain==1.0  # mine\n\n", install=True)
    lock = Path("env.lock").read_text()
    cli("add", "plain==2.0", "--no-smoke")
    file.write_text(f"{file.read_text()}# written since\n")
    cli("rollback")
    assert (file.read_text(), Path("env.lock").read_text()) == ("plain==1.0  # mine\n\n# written since\n", lock)
    assert version_in_use("plain") == "1.0" and cli("run", "true").stderr == ""
    cli("rollback")
    assert file.read_text().startswith("plain==2.0  # mine") and version_in_use("plain") == "2.0"


def test_rollback_keeps_what_a_solve_has_put_into_the_lock():
    solve_here("plain")
    cli("create", "--no-smoke")
    solve_here("tool")
    cli("add", "other", "--no-smoke")
    cli("rollback")
    assert locked("tool") and not locked("other")
    solve_here("numpy")
    assert "file-changed" in cli("rollback", status=2).stderr and locked("numpy")


@pytest.mark.parametrize(
    ("table", "change", "wanted"),
    [
        ('[tool.poetry.dependencies]\npython = "^3.10"\n', ("add", "other"), True),
        ('[project]\nname = "p"\nversion = "1"\ndependencies = ["other"]\n', ("remove", "other"), False),
    ],
)
def test_an_edit_does_not_change_which_files_are_inputs(table, change, wanted):
    write("pyproject.toml", table + MANIFEST)
    write("requirements.txt", "tool\n")
    cli("solve")
    cli(*change, "--no-sync")
    assert bool(locked("tool")) == wanted and cli("check")


def test_a_fork_does_not_take_the_projects_own_requirement_away():
    line = '    "other[more]>=1",  # why\n'
    file = write("pyproject.toml", f'[project]\nname = "p"\nversion = "1"\ndependencies = [\n{line}]\n{MANIFEST}')
    folder_package("fork", "other", requires=["plain; extra == 'more'"])
    cli("solve")
    cli("add", "other @ ./fork", "--no-sync")
    assert line in file.read_text() and locked("other").source == "fork" and locked("plain")


@pytest.mark.parametrize(
    "table",
    [
        '[project]\nname = "p"\nversion = "1"\ndependencies = ["plain"]\n[tool.uv.sources]\nplain = { path = "fork" }\n',
        '[tool.poetry.dependencies]\nplain = { version = "*", optional = true }\n',
    ],
)
def test_add_fails_where_it_cannot_do_what_was_asked(table):
    file = write("pyproject.toml", table + MANIFEST)
    folder_package("fork", "plain")
    cli("solve")
    assert cli("add", "plain>=2", "--no-sync", status=None).returncode and file.read_text() == table + MANIFEST
