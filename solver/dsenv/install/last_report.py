"""Remember a smoke build that passed, for as long as neither the environment nor the machine changes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from dsenv.errors import SurroundingsError
from dsenv.install.environment import Prefix
from dsenv.lock.model import Lock
from dsenv.smoke.report import Report, Step
from dsenv.util.files import write_atomically


def remember(prefix: Prefix, circumstances: str, report: Report) -> None:
    result = {"level": report.level, "not_proven": report.not_proven, "steps": [asdict(step) for step in report.steps]}
    state = {"circumstances": circumstances, "files": _fingerprint(prefix), "log": str(report.log)}
    with contextlib.suppress(SurroundingsError):
        write_atomically(prefix.proof, json.dumps(state | result))


def recall(prefix: Prefix, circumstances: str, lock: Lock) -> Report | None:
    """A record that cannot be read only costs another smoke build, so it has no format of its own."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(prefix.proof.read_text())
        if record["circumstances"] == circumstances and record["files"] == _fingerprint(prefix):
            return Report(
                prefix=prefix.root,
                stack=lock.stack,
                steps=tuple(Step(**step) for step in record["steps"]),
                level=record["level"],
                not_proven=tuple(record["not_proven"]),
                log=Path(record["log"]),
                repeated=True,
            )
    return None


def _fingerprint(prefix: Prefix) -> str:
    """Every file's name, size, mode and time. `verify` reads their contents."""
    changing = {str(path) for path in (prefix.own / "extensions", prefix.ops, prefix.proof)}

    def files(folder: str) -> Iterator[str]:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name == "__pycache__" or entry.path in changing:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    yield from files(entry.path)
                else:
                    stat = entry.stat(follow_symlinks=False)
                    yield f"{entry.path} {stat.st_size} {stat.st_mode} {stat.st_mtime_ns}"

    return hashlib.sha256(os.fsencode("\n".join(sorted(files(str(prefix.root)))))).hexdigest()
