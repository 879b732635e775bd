"""The manual's own examples, run against the tiny registries. The tutorial runs with the real tests."""

import inspect
import re
import shlex
import sys
from pathlib import Path

import click
import pytest

import dsenv
from dsenv.cli.group import dsenv as main_command
from tests.conftest import point_at
from tests.support import scenario
from tests.support.commands import ROOT, cli, commit_all, run, stand_in_smi, write
from tests.support.registry import PYTHON

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PACKAGES = {f"{name} 5.0": [] for name in ("transformers", "peft", "pytest")}
PROJECT = """
[project]
name = "train"
version = "1"
dependencies = ["plain"]
optional-dependencies.train = ["other"]

[dependency-groups]
dev = ["tool"]
test = ["pytest"]
"""


def blocks(page, kind):
    return re.findall(rf"(?s)```{kind}\n(.*?)```", (ROOT / "docs" / page).read_text())


def commands_in(page):
    """Yield the words of each command of dsenv that a page shows, in a block or in a sentence."""
    text = page.read_text()
    lines = "".join(re.findall(r"(?s)```(?:sh|console)\n(.*?)```", text)).replace("\\\n", "")
    in_blocks = re.findall(r"(?m)(?:^(?:\$ )?|\| )dsenv ([a-z].*)", lines)
    for command in in_blocks + re.findall(r"`dsenv ([a-z][^`]*)`", text):
        yield shlex.split(re.sub(r"<\(.*?\)", "FILE", command).split(" > ")[0], comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_option_that_a_page_shows_exists(page):
    for name, *words in commands_in(page):
        command = main_command.get_command(click.Context(main_command), name)
        assert command, name
        if words and isinstance(command, click.Group) and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        try:
            command.make_parser(click.Context(command, **command.context_settings)).parse_args(words)
        except click.BadOptionUsage as error:  # a sentence may name an option without its value
            assert "requires an argument" in error.message


def test_the_functions_take_the_arguments_that_the_manual_shows():
    table = (ROOT / "docs/reference/api.md").read_text().partition("| function |")[2].partition("\n\n")[0]
    table = re.sub(r"survey\((Cluster\(.*?\))\)", r"survey(cluster)`, `\1", table)
    calls = re.findall(r"`(\w+)\((.*?)\)`", table)
    for name, arguments in calls:
        shown = arguments.split(", ") if arguments else []
        keywords = {word.removesuffix("="): None for word in shown if word.endswith("=")}
        inspect.signature(getattr(dsenv, name)).bind(*shown[: len(shown) - len(keywords)], **keywords)
    assert {name for name in dsenv.__all__ if name.islower()} <= {name for name, _ in calls}


@pytest.fixture
def workstation(registries, serve, tmp_path, host, monkeypatch):
    """An H100, and registries that have the packages which the manual names."""
    point_at(monkeypatch, serve(scenario.publish(tmp_path / "registries", registries[0], PACKAGES)).url)
    stand_in_smi(host / "bin", [("NVIDIA H100 80GB HBM3", "9.0")], "580.95.05")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


def follow(block, leave_out=()):
    """Run a block's commands. The tiny packages cannot train, so `create` only installs them."""
    for line in block.splitlines():
        if not any(part in line for part in leave_out):
            run("bash", "-c", line.replace("dsenv create", "dsenv create --no-smoke"))


@pytest.mark.journey
@pytest.mark.usefixtures("workstation")
class TestThePages:
    def test_the_python_api(self, capsys):
        exec(blocks("reference/api.md", "python")[0].replace('"3.12"', repr(PYTHON)), {})
        assert "transformers" in [file.name for file in dsenv.read_lock("env.lock").pypi]
        assert "False none" in capsys.readouterr().out  # the tiny DeepSpeed builds no op

    def test_a_project_is_locked_changed_reviewed_and_exported(self):
        write("requirements.txt", "plain\n")
        follow(blocks("how-to/project.md", "sh")[0].replace("solve", f"solve --python {PYTHON}"))
        assert "plain" in Path("env.lock").read_text()
        commit_all()
        run("git", "branch", "-M", "main")
        cli("add", "transformers", "--no-sync")
        follow(blocks("how-to/review.md", "sh")[0])
        follow(blocks("how-to/export.md", "sh")[0])
        for block in blocks("how-to/containers.md", "sh")[:2]:
            follow(block, leave_out=("docker ", "apptainer build", "apptainer run"))
        assert "transformers" in Path("conda-lock.yml").read_text()
        assert Path("Dockerfile").is_file() and Path("env.def").is_file()

    def test_packages_are_added_and_removed(self):
        write("pyproject.toml", PROJECT)
        cli("solve", "-r", "pyproject.toml", "--python", PYTHON, "-o", "env.lock")
        follow(blocks("how-to/every-day.md", "sh")[0].replace("ffmpeg", "hmmer").replace("\n", " --no-sync\n"))
        lock = dsenv.read_lock("env.lock")
        assert {"transformers", "peft", "hmmer"} & {file.name for file in (*lock.pypi, *lock.conda)} == {
            "transformers",
            "hmmer",
        }

    def test_a_team_shares_one_lock(self):
        write("pyproject.toml", PROJECT)
        follow(blocks("how-to/team.md", "sh")[0], leave_out=("--slurm",))
        assert "pytest" in cli("list", "--env", "ci").stdout and "pytest" not in cli("list", "--env", "arm").stdout

    def test_a_bundle_is_carried(self, monkeypatch):
        cli("solve", "--python", PYTHON, "-o", "env.lock")
        follow(blocks("how-to/offline.md", "sh")[0].replace("pack", "pack --no-dsenv"))
        point_at(monkeypatch, "http://127.0.0.1:9")
        follow(blocks("how-to/offline.md", "sh")[1].replace("dsenv-bundled/", ""), leave_out=("tar ",))
        assert Path(".dsenv/bin/python").exists()


@pytest.mark.parametrize("page", ["how-to/project.md", "reference/table.md"])
def test_a_refusal_reads_as_the_page_shows_it(mirror, page):
    command, *shown = blocks(page, "console")[0].splitlines()
    said = cli(*shlex.split(command)[2:], status=1).stderr
    assert [part for line in shown for part in line.split("...") if part.strip() not in said] == [], said


def test_the_table_rows_of_the_manual_are_read():
    overlay = write("mine.toml", blocks("how-to/new-hardware.md", "toml")[0])
    assert "10.7" in str(dsenv.target("R100", table=overlay).machines[0].gpus[0].capability)
