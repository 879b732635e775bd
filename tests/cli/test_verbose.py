"""`-v` logs each subprocess, request and decision on stderr."""

import logging
import re

import pytest

import dsenv
from dsenv.cli.group import dsenv as group
from tests.conftest import point_at
from tests.support.commands import cli
from tests.support.registry import PYTHON

SOLVE = ("solve", "--gpu", "4090", "--python", PYTHON, "plain")


def logged(result, kind):
    return "\n".join(re.findall(rf"(?m)^\[ *[\d.]+s\] {kind}: (.*)", result.stderr))


@pytest.mark.parametrize("command", [*group.commands, "cache prune"])
def test_every_command_takes_it(command):
    assert "-v, --verbose" in cli(*command.split(), "--help").stdout


def test_it_shows_subprocesses_requests_and_decisions_and_changes_nothing_else(mirror):
    verbose, quiet = cli(*SOLVE, "-v"), cli(*SOLVE)
    assert verbose.stdout == quiet.stdout and "decided" not in quiet.stderr
    assert "pip compile" in logged(verbose, "run")
    assert f"{mirror.url}/pypi/simple/plain/" in logged(verbose, "request")
    assert f"{mirror.url}/conda/conda-forge" in logged(verbose, "request")
    assert "has machine code for 8.9" in logged(verbose, "decided")


def test_it_works_before_the_command_too_and_is_not_taken_from_a_program_to_run(create):
    create()
    result = cli("-v", "run", "sh", "-c", 'echo "$1"', "sh", "-v")
    assert result.stdout == "-v\n" and "bin/activate" in logged(result, "run")


def test_credentials_are_masked_for_the_command_line_and_for_a_programs_own_handler(serve, monkeypatch, caplog):
    url = serve().url
    point_at(monkeypatch, url.replace("://", "://me:hunter2@"))
    solved = cli(*SOLVE, "-o", "env.lock", "-v")
    with caplog.at_level(logging.DEBUG, "dsenv"):
        dsenv.create(smoke=False)
    for said in (solved.stderr, caplog.text):
        assert url.replace("://", "://***@") in said and "hunter2" not in said
