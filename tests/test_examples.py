"""Every command that the manual shows is run, here against the tiny registries."""

import inspect
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import click
import pytest

import dsenv
from dsenv.cli.group import dsenv as main_command
from tests.conftest import point_at
from tests.diagnose.test_attach import Venv
from tests.install.test_toolkits import site_toolkit
from tests.support import scenario
from tests.support.commands import ROOT, cli, commit_all, run, stand_in_smi, write
from tests.support.manual import PAGES, REAL_PAGES, blocks, commands_in_sentences, commands_of
from tests.support.registry import PYTHON

PACKAGES = {name: [] for name in ("transformers 5.9", "peft 0.13", "pytest 5.0", "flask 2.0.3")}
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
# The tiny DeepSpeed builds no op, and the tiny frameworks cannot train, so this dsenv takes those as passed.
PROGRAM = f"""#!{sys.executable}
import dsenv.proof.ops.build as build
build.run_probe = lambda *_: build.ProbeRun(True, [build.Step(build.CPU_ADAM_STEP, "passed", "a stand-in")], "", [])
from dsenv.proof.project_proof import ProjectProof
ProjectProof.run_trainings = lambda *_: []
import dsenv.__main__
"""
# These need a cluster or a container's tools. tests/cluster and `make test-containers` run their like.
NOT_HERE = re.compile(r"--slurm|--hostfile|sbatch|srun|scontrol|docker (build|run)|apptainer (build|run)|--layer")


def shown_commands(page):
    in_blocks = [command for block in blocks(page, "sh|console") for command, _ in commands_of(block)]
    return [*in_blocks, *commands_in_sentences(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_option_that_a_page_shows_exists(page):
    for line in shown_commands(page):
        if line.startswith("make "):
            run("make", "--dry-run", line.split()[1], cwd=ROOT)
        if not (found := re.search(r"(?:^|\| )dsenv ([a-z].*)", line)):
            continue
        name, *words = shlex.split(re.sub(r"<\(.*?\)", "FILE", found[1]).split(" > ")[0], comments=True)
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
    """An A100, and registries that have the packages which the manual names. Return their address."""
    url = serve(scenario.publish(tmp_path / "registries", registries[0], PACKAGES)).url
    point_at(monkeypatch, url)
    stand_in_smi(host / "bin", [("NVIDIA A100-SXM4-80GB", "8.0")], "580.95.05")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    return url


@pytest.fixture
def follow(workstation, serve, tmp_path, host, monkeypatch):
    """Make a project, and return what runs a command there, with this machine's things in place of the manual's."""
    write(tmp_path / "bin/dsenv", PROGRAM, executable=True)
    write(tmp_path / "bin/module", "#!/bin/sh\n", executable=True)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("CUDA_HOME", site_toolkit(tmp_path / "cuda", "nvidia"))
    monkeypatch.setenv("COMPILED", os.devnull)
    write("pyproject.toml", PROJECT)
    write("requirements.txt", "plain\n")
    write("train.py", "import plain\n")
    write("cluster.toml", cli("detect").stdout)
    shutil.copy(ROOT / "tests/cases/founding-2-nvcc110-ampere/input.txt", "train.log")
    cli("lock", "-r", "pyproject.toml", "--python", PYTHON)
    commit_all()
    run("git", "branch", "-M", "main")
    (tmp_path / "team").mkdir()
    venv = Venv(tmp_path / "venv")
    monkeypatch.setenv("PATH", str(venv.python.parent), prepend=":")
    places = {
        "/opt/venv/bin/python|EXE": str(venv.python),
        "/shared/me/train": ".",
        "/shared/dsenv-builds": str(tmp_path / "team"),
        "/scratch/me/train|/opt/env": str(tmp_path / "scratch"),
        "https://packages.example.org": f"{serve().url}/private",
        r"\[?NAME\]?": "plain",
        "COMMAND": "true",
        "FLAGS": "--gpu h100",
        "dsenv pack": "dsenv pack --no-dsenv",  # dsenv's own requirements are on no tiny registry
        "tar -xOf .*": "true",
        "dsenv-bundled/": "",
        "add flash-attn": "add flask",  # its wheel is on a release host
        "jupyter lab": "true",
        # What has to be so beforehand:
        "^(?=dsenv doctor --lock)": "rm env.lock && ",
        "^(?=dsenv pack.* --built)": "rm -rf .dsenv && dsenv create && ",
        "^(?=dsenv rollback)": "dsenv sync && dsenv add other && ",
        "^(?=dsenv verify)": f"dsenv create && dsenv create -p {tmp_path}/scratch && ",
        "^(?=dsenv (?:create|why).* --env (\\w+))": r"dsenv lock --env \1 --gpu a100 && ",
    }

    def follow(command):
        for pattern, place in places.items():
            command = re.sub(pattern, place, command)
        if setting := re.fullmatch(r"export (\w+)=(\S+)", command):
            monkeypatch.setenv(*setting.groups())
        result = run("bash", "-c", command, input="", status=None)
        is_finding = re.search("dsenv doctor|check --gpu", command) and result.returncode == 1
        return "" if result.returncode == 0 or is_finding else f"{command}: {result.stdout}{result.stderr}"

    return follow


@pytest.mark.journey
class TestThePages:
    @pytest.mark.parametrize(
        "page",
        [page for page in PAGES if page not in REAL_PAGES and blocks(page, "sh|console")],
        ids=lambda page: page.name,
    )
    def test_each_command_of_a_block(self, page, follow):
        for block in blocks(page, "sh|console"):
            run("git", "checkout", ".")
            for command, shown in commands_of(block):
                if not NOT_HERE.search(command) and not command.startswith("make "):
                    failure = follow(command)
                    assert not failure or "error[" in shown, failure
                    written = re.search(r" -o (\S+)", command)
                    assert failure or not written or Path(written[1]).stat().st_size

    def test_each_command_in_a_sentence(self, follow):
        commands = dict.fromkeys(command for page in PAGES for command in commands_in_sentences(page))
        only_a_name = re.compile(r"dsenv (add|remove|run|diff|attach|solve -o|pack --built)$")
        to_run = [line for line in commands if not NOT_HERE.search(line) and not only_a_name.match(line)]
        failures = [follow("git checkout .") or follow(line) for line in to_run]
        assert len(to_run) > 30 and not any(failures), "".join(failures)

    def test_the_python_api(self, workstation, host, capsys):
        stand_in_smi(host / "bin", [("NVIDIA H100 80GB HBM3", "9.0")], "580.95.05")
        exec(blocks("reference/api.md", "python")[0].replace('"3.12"', repr(PYTHON)), {})
        assert "transformers" in [file.name for file in dsenv.read_lock("env.lock").pypi]
        assert "False none" in capsys.readouterr().out  # the tiny DeepSpeed builds no op


@pytest.mark.parametrize("page", ["how-to/project.md", "reference/table.md"])
def test_a_refusal_reads_as_the_page_shows_it(mirror, page):
    command, *shown = blocks(page, "console")[0].splitlines()
    said = cli(*shlex.split(command)[2:], status=1).stderr
    assert [part for line in shown for part in line.split("...") if part.strip() not in said] == [], said


def test_the_table_rows_of_the_manual_are_read():
    overlay = write("mine.toml", blocks("how-to/new-hardware.md", "toml")[0])
    assert "10.7" in str(dsenv.target("R100", table=overlay).machines[0].gpus[0].capability)
