"""Take one project through `solve`, `create` and, if need be, `fix`, as a user does. Then get a second opinion."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

import dsenv

_DSENV = (sys.executable, "-m", "dsenv")
_WITHOUT_NETWORK = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
_SECOND_OPINION = Path(__file__).with_name("second_opinion.py")


def try_project(project: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the project's record. Its environment is removed afterwards."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "requirements.txt").write_text("\n".join(project["requirements"].split()) + "\n")
    outcome: dict[str, Any] = {"date": time.strftime("%Y-%m-%d"), "second-opinion": ""}
    solved = _run(folder, *_DSENV, "solve", "--gpu", project["gpu"], "-r", "requirements.txt", "-o", "env.lock")
    if solved.returncode:
        return outcome | {"result": "not solved", "error": _error_line(solved.stderr)}
    try:
        outcome |= _create_or_fix(folder)
        if outcome["result"] != "failed":
            outcome["second-opinion"] = _second_opinion(folder, project["requirements"].split())
    finally:
        shutil.rmtree(folder / ".dsenv", ignore_errors=True)
    stack = dsenv.read_lock(folder / "env.lock").stack
    return outcome | {
        "torch": stack.torch,
        "deepspeed": stack.deepspeed,
        "by-rules": [added.requirement for added in stack.added if added.by == "rule"],
        "by-fix": [added.requirement for added in stack.added if added.by == "fix"],
    }


def _create_or_fix(folder: Path) -> dict[str, Any]:
    created = _run(folder, *_DSENV, "create", "--json")
    if created.returncode == 0:
        return {"result": "at once", **_extent(json.loads(created.stdout))}
    error = json.loads(created.stdout).get("error") if created.stdout.startswith('{\n  "passed"') else ""
    start = time.monotonic()
    fixed = _run(folder, *_DSENV, "fix", "--json")
    record = {
        "error": _without_folders(error or _error_line(created.stderr)),
        "fix-seconds": round(time.monotonic() - start),
    }
    if fixed.returncode:
        return {"result": "failed", **record}
    return {"result": "after fix", **record, **_extent(json.loads(fixed.stdout)["report"])}


def _extent(report: dict[str, Any]) -> dict[str, Any]:
    """Say what the proof trained, and what it had to skip."""
    trained = [step for step in report["steps"] if step["name"].startswith("training") and step["status"] == "passed"]
    return {
        "trained": [
            f"{step['name'].removeprefix('training with ')} ({step['detail'].partition(';')[0]})" for step in trained
        ],
        "skipped": [
            step["name"]
            for step in report["steps"]
            if step["status"] == "skipped" and step["name"].startswith(("import", "training"))
        ],
    }


def _second_opinion(folder: Path, requirements: list[str]) -> str:
    names = dict.fromkeys(Requirement(text).name for text in requirements)
    ended = _run(folder, *_WITHOUT_NETWORK, *_DSENV, "run", "--", "python", str(_SECOND_OPINION), *names)
    verdicts = re.findall(r"(?m)^verdict: (.*)", ended.stdout)
    if ended.returncode or not verdicts:
        return _without_folders(f"failed: {(verdicts or ended.stderr.splitlines() or [''])[-1]}")
    return str(verdicts[-1])


def _run(folder: Path, *command: str) -> subprocess.CompletedProcess[str]:
    start = time.monotonic()
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    with (folder / "log").open("a") as log:
        log.write(f"$ {' '.join(command)}  # {time.monotonic() - start:.0f} s\n{ended.stderr}{ended.stdout}\n")
    return ended


def _error_line(stderr: str) -> str:
    return " ".join(stderr[max(stderr.find("error["), 0) :].partition("\nhint:")[0].split())


def _without_folders(text: str) -> str:
    return re.sub(r"\S+://\S+|(?<![\w.:/])/(?:[^\s/'\"]+/)+", "", text)[:200]
