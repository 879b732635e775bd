"""A project that is installed in place: its requirements are the user's, and `add` writes where its author would."""

from pathlib import Path

import pytest

import dsenv
from tests.safe.common import folder_package, locked, solve_here
from tests.safe.test_projects import TINYBUILD, project
from tests.support.commands import cli, cli_json, write

pytestmark = [pytest.mark.journey, pytest.mark.usefixtures("mirror")]

DYNAMIC = """[project]
name = "mine"
version = "1.0"
dynamic = ["dependencies"]
[tool.setuptools.dynamic]
dependencies.file = "requirements/base.txt"
"""


def edit(*arguments):
    return cli(*arguments, "--no-sync").stdout


def test_its_own_list_comes_before_a_file_for_one_purpose():
    project(".", "mine", ["plain"])
    write("requirements/metrics.txt", "tool\n")
    solve_here("-e", ".", "-r", "requirements/metrics.txt")
    assert "Added other to pyproject.toml" in edit("add", "other") and locked("other") and dsenv.check() == []
    assert "Removed plain from pyproject.toml" in edit("remove", "plain") and not locked("plain")
    assert "Removed tool from requirements/metrics.txt" in edit("remove", "tool")


def test_a_list_that_the_package_reads_from_a_file():
    folder_package(".", "mine", requires=["plain"], files={"pyproject.toml": TINYBUILD + DYNAMIC})
    base = write("requirements/base.txt", "plain\n")
    solve_here("-e", ".")
    edit("add", "other")
    assert base.read_text() == "plain\nother\n" and locked("other") and dsenv.check() == []
    write(base, "plain\nother\ntool\n")
    assert "now requires tool" in dsenv.check()[0].message


def test_a_group_goes_to_the_file_or_the_table_that_is_there():
    project(".", "mine", ["plain"], "[dependency-groups]\ntest = ['tool']\n")
    dev = write("requirements/dev.txt", "numpy\n")
    solve_here("-e", ".")
    edit("add", "--group", "dev", "other")
    assert dev.read_text() == "numpy\nother\n" and locked("other")
    edit("add", "--group", "test", "pydantic")
    edit("add", "--extra", "fast", "backported")
    text = Path("pyproject.toml").read_text()
    assert "pydantic" in text and "backported" in text and locked("tool") and locked("backported")
    assert dsenv.check() == [] and not list(Path().glob("*.txt"))


def test_it_is_installed_anew_for_a_new_command_and_not_for_a_new_requirement():
    project(".", "mine", ["plain"])
    solve_here("-e", ".")
    cli("sync", "--no-smoke")
    cli("add", "other", "--no-smoke")
    assert cli("run", "true").stderr == ""
    before = Path(".dsenv/bin").resolve()
    write("pyproject.toml", Path("pyproject.toml").read_text() + "[project.scripts]\nbye = 'mine:main'\n")
    assert "other commands" in cli("run", "--no-smoke", "true").stderr and Path(".dsenv/bin").resolve() != before
    assert cli("run", "true").stderr == ""


def test_an_extra_goes_with_the_folder_that_had_it():
    project(".", "mine", ["plain"], "[project.optional-dependencies]\nfast = ['tool']\n")
    solve_here("-e", ".", "--extra", "fast")
    edit("remove", "plain")
    assert locked("tool")
    assert "Removed the extra fast" in edit("remove", "mine") and not locked("tool") and dsenv.check() == []


def test_removing_a_plain_package_does_not_take_a_mistyped_extra_along():
    project(".", "mine", ["plain"], "[project.optional-dependencies]\nfast = ['tool']\n")
    manifest = write("dsenv.toml", "editable = ['.']\nextra = ['fast']\npackages = ['other']\n")
    solve_here()
    mistyped = manifest.read_text().replace("fast", "fats")
    write(manifest, mistyped)
    assert "fats" in cli("remove", "other", "--no-sync", status=2).stderr
    assert manifest.read_text() == mistyped


def test_its_requirements_count_as_asked_for():
    project(".", "mine", ["plain<2"])
    solve_here("-e", ".")
    asked = {package["name"]: package["asked"] for package in cli_json("list", "--asked")["packages"]}
    assert asked == {"mine": ["mine"], "plain": ["plain<2"]}
    assert "plain" in [row["name"] for row in cli_json("outdated")["packages"] if row["asked"]]
    assert "your project requires plain<2" in cli("why", "plain").stdout
