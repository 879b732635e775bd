"""The GitHub Action, run step by step as a runner would, and judged by actionlint."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from packaging.version import Version

import dsenv
from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site
from tests.support.commands import ROOT, run, write

pytestmark = pytest.mark.journey

STEPS = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
GIT = ("git", "-c", "user.name=a", "-c", "user.email=a@example.org")


def commit():
    run(*GIT, "add", ".")
    run(*GIT, "commit", "--allow-empty", "-m", "a")
    return run("git", "rev-parse", "HEAD").stdout.strip()


def run_step(step, temp, status=0, **inputs):
    """Run a step in the current folder, and return the job's summary."""
    summary = write(temp / "summary.md", "")
    variables = {"RUNNER_TEMP": str(temp), "GITHUB_ACTION_PATH": str(ROOT), "GITHUB_STEP_SUMMARY": str(summary)}
    inputs = {"lock": "env.lock", "online": "false", "base": ""} | inputs
    variables |= {name: inputs[re.search(r"inputs\.(\w+)", value)[1]] for name, value in step.get("env", {}).items()}
    run("bash", "-eo", "pipefail", "-c", step["run"], env=variables, status=status)
    return summary.read_text()


def test_it_checks_a_pull_request_and_shows_the_diff(solve, tmp_path, monkeypatch):
    temp = write(
        tmp_path / "runner/dsenv/bin/dsenv", f'#!/bin/sh\nexec {sys.executable} -m dsenv "$@"\n', True
    ).parents[2]
    run("git", "init")
    without_lock = commit()
    dsenv.write_lock(solve("plain==1.0"), "env.lock")
    base, lock = commit(), solve("plain")
    dsenv.write_lock(lock, "env.lock")
    commit()
    run("git", "clone", "--depth=1", Path.cwd().as_uri(), tmp_path / "checkout")
    monkeypatch.chdir(tmp_path / "checkout")
    summary = run_step(STEPS[1], temp, base=base, online="true")
    assert "check passed" in summary and "registries confirm" in summary and "| plain | 1.0 | 2.0 |" in summary
    assert "The lock is new" in run_step(STEPS[1], temp, base=without_lock)
    assert "not known" in run_step(STEPS[1], temp, status=3, base="1" * 40)
    dsenv.write_lock(replace(lock, pypi=tuple(file for file in lock.pypi if file.name != "tqdm")), "env.lock")
    summary = run_step(STEPS[1], temp, status=1, base=base)
    assert "check failed" in summary and "deepspeed needs tqdm" in summary and "| tqdm | 30.0 |  |" in summary


@pytest.mark.peers
@pytest.mark.registries
def test_it_installs_itself_and_actionlint_accepts_it_with_the_manuals_workflow(tmp_path, monkeypatch):
    tools = tmp_path / "tools"
    install_from_conda_forge(
        DownloadCache(load_site()), "linux-64", ["actionlint", "shellcheck"], Version("2.28"), tools
    )
    monkeypatch.setenv("PATH", str(tools / "bin"), prepend=":")
    monkeypatch.chdir(write(tmp_path / "repository/venv.py", "raise SystemExit('the pull request was run')").parent)
    run("git", "init")
    shutil.copy(ROOT / "action.yml", write("dsenv/action.yml", ""))
    workflow = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/how-to/review.md").read_text(), re.DOTALL)[1]
    workflow = re.sub(r"uses: \S+/dsenv@\S+", "uses: ./dsenv", workflow)
    write(".github/workflows/lock.yml", workflow)
    run("actionlint")
    run("shellcheck", ROOT / "tools/review.sh")
    write(".github/workflows/lock.yml", workflow.replace("online:", "on-line:"))
    assert 'input "on-line" is not defined' in run("actionlint", status=1).stdout
    shutil.copy(ROOT / "envs/h100-580.lock", "env.lock")
    run_step(STEPS[0], tmp_path)
    assert "check passed" in run_step(STEPS[1], tmp_path, online="true")
