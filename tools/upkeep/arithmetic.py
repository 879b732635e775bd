"""Compare every DeepSpeed's training with plain PyTorch's, on a CPU, and record where they differ."""

from __future__ import annotations

import fnmatch
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w
from packaging.version import Version

import dsenv
from dsenv.fetch.uv import run_uv
from dsenv.proof import checks
from dsenv.proof.checks.twin import TOLERANCE
from dsenv.table.load import read_data
from dsenv.table.model import Table
from dsenv.util import process
from dsenv.util.files import write_atomically
from dsenv.util.progress import Progress

RANKS = {"one-rank": 1, "two-ranks": 2}
_CASES = Path(__file__).with_name("arithmetic_cases.py")
FIRST_ON_CPU = Version("0.14.1")  # those before it need Intel's extension for torch
_FIRST_FOR_NEW_TORCH = Version("0.15")
_ENVIRONMENTS = {"old": ("torch==2.3.1", "numpy<2", "pydantic<2"), "new": ("torch==2.7.1",)}
_HEADING = "# Written by `make arithmetic`. docs/reference/wrong-results.md says how to read it.\n"
_SECONDS = 600


def run_sweep(file: Path, table: Table, work: Path, patterns: Sequence[str], progress: Progress) -> None:
    """Measure the releases that `file` lacks, or those that match `patterns`. It is written after each."""
    records = read_data(file)["release"] if file.exists() else {}
    for version in sorted((row.version for row in table.deepspeeds), reverse=True):
        is_named = any(fnmatch.fnmatch(str(version), pattern) for pattern in patterns)
        is_due = is_named if patterns else str(version) not in records
        if not is_due or version < FIRST_ON_CPU:
            continue
        with progress.step(f"Training with DeepSpeed {version}"):
            records[str(version)] = _measure(version, work, progress)
        ordered = dict(sorted(records.items(), key=lambda item: Version(item[0])))
        write_atomically(file, _HEADING + tomli_w.dumps({"format": 1, "release": ordered}))


def install_release(version: Version, python: Path, folder: Path) -> None:
    """Put one DeepSpeed into a folder, which can go in front of an environment's own packages."""
    result = run_uv("pip", "install", "-p", python, "--no-deps", "--target", folder, f"deepspeed=={version}")
    if not result.ok:
        raise dsenv.SurroundingsError("install-failed", result.tail())


def _measure(version: Version, work: Path, progress: Progress) -> dict[str, Any]:
    name = "new" if version >= _FIRST_FOR_NEW_TORCH else "old"
    python = work / name / "bin/python"
    if not python.exists():
        lock = dsenv.solve(dsenv.target("a100", driver="550"), dsenv.Request(requirements=_ENVIRONMENTS[name]))
        dsenv.create(lock, work / name, smoke=False, ignore_gpu=True, progress=progress)
    folder = work / f"deepspeed-{version}"
    if not folder.exists():
        install_release(version, python, folder)
    shutil.copytree(Path(checks.__file__).parent, folder / "checks", dirs_exist_ok=True)
    record: dict[str, Any] = {"torch": _ENVIRONMENTS[name][0].removeprefix("torch==")}
    for key, ranks in RANKS.items():
        ended = _train(python, folder, ranks)
        results = dict(_results_in(ended.stdout))
        if not isinstance(results.get("zero-1"), float):
            return record | {"cannot-train": _short(results.get("zero-1") or ended.why_it_failed())}
        if not ended.ok:
            raise dsenv.NoFitError("no-result", f"With DeepSpeed {version}, {ended.why_it_failed()}")
        record[key] = _summary(results)
    return record


def _train(python: Path, folder: Path, ranks: int) -> process.ProcessResult:
    variables = {"PYTHONPATH": str(folder), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["LOCAL_SIZE"] = str(ranks)  # as DeepSpeed's launcher sets it
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    ended = process.run([python, *launcher, _CASES], env=os.environ | variables, cwd=folder, timeout=_SECONDS)
    errors = re.findall(r"(?m)^\w*Error: .*", ended.stderr)
    return replace(ended, stderr=errors[0]) if errors else ended


def _results_in(output: str) -> Iterator[tuple[str, float | str]]:
    for line in re.findall(r"(?m)^result: (.*)", output):
        yield json.loads(line)


def _summary(results: dict[str, float | str]) -> dict[str, Any]:
    """Return the cases that went wrong or crashed, and in each precision the largest distance of the others."""
    summary: dict[str, Any] = {"right": {}, "wrong": {}, "crashes": {}}
    for case, result in results.items():
        precision = next((word for word in case.split() if word in TOLERANCE), "fp32")
        if isinstance(result, str):
            summary["crashes"][case] = _short(result)
        elif result <= TOLERANCE[precision]:
            summary["right"][precision] = max(float(f"{result:.1e}"), summary["right"].get(precision, 0.0))
        else:
            summary["wrong"][case] = round(result, 3)
    return {key: value for key, value in summary.items() if value}


def _short(error: object) -> str:
    return " ".join(str(error).split())[:80]
