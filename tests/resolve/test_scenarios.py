"""The cases in scenarios/*.toml. docs/internals.md describes their keys."""

import shlex
from pathlib import Path

import pytest

import dsenv
from dsenv.lock.model import locked_versions
from tests.conftest import point_at
from tests.support import scenario as scenarios
from tests.support.commands import cli, write
from tests.support.registry import PYTHON

KEYS = {"ask", "table", "versions", "without", "added", "held-back", "warnings", "refused", "never-said", "most-runs"}
ZERO_3 = '{"zero_optimization": {"stage": 3}}'  # no release is known to train wrongly with it, unless it is a late one


@pytest.mark.parametrize(("scenario", "case"), [pytest.param(*rest, id=name) for name, *rest in scenarios.cases()])
def test_case(scenario, case, registries, serve, tmp_path, monkeypatch):
    assert case.keys() <= KEYS
    packages = scenario.get("packages", {}), scenario.get("torch-index", {})
    point_at(monkeypatch, serve(scenarios.publish(tmp_path / "registries", registries[0], *packages)).url)
    write("table.toml", f"format = 1\n{scenario.get('table', '')}\n{case.get('table', '')}")
    if "zero3.json" in case["ask"]:
        write("zero3.json", ZERO_3)
    target = shlex.split(scenario.get("target", "--gpu a100 --driver 535"))
    arguments = [*target, "--python", PYTHON, *shlex.split(case["ask"]), "--table", "table.toml"]
    said = cli("-v", "solve", *arguments, "-o", "env.lock", status=1 if "refused" in case else 0).stderr
    if "refused" in case:
        told = said[said.index("error[") :]
        assert [part for part in case["refused"] if part not in told] == [], told
    else:
        told = check_lock(case, said)
        first = Path("env.lock").read_text()
        cli("solve", "--table", "table.toml", "-o", "env.lock")
        assert Path("env.lock").read_text() == first
    assert [part for part in case.get("never-said", ()) if part in told] == [], told
    assert 0 < said.count(" pip compile ") <= case.get("most-runs", 99)


def check_lock(case, said):
    """Return all that the user is told."""
    lock = dsenv.read_lock("env.lock")
    versions = locked_versions(lock)
    assert {name: versions.get(name) for name in case["versions"]} == case["versions"]
    assert not versions.keys() & set(case.get("without", ()))
    assert [added.requirement for added in lock.stack.added if added.because_of] == case.get("added", [])
    assert [f"{held.package}: {held}" for held in lock.held_back] == case.get("held-back", [])
    warnings = [line for line in said.splitlines() if line.startswith("warning")]
    assert len(warnings) == len(case.get("warnings", [])), warnings
    for warning, parts in zip(warnings, case.get("warnings", []), strict=True):
        assert [part for part in parts if part not in warning] == [], warning
    return "\n".join([*warnings, Path("env.lock").read_text()])
