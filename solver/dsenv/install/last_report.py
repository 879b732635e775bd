"""Keep the report of a smoke build that passed, for as long as neither the environment nor the machine changes.

A file that cannot be read only costs another smoke build, so it has no format number.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path

from dsenv.errors import SurroundingsError
from dsenv.install.environment import Environment
from dsenv.lock.model import Lock
from dsenv.smoke.report import Report, Step
from dsenv.util.files import text_digest, write_atomically


def save(environment: Environment, circumstances: str, report: Report) -> None:
    """`circumstances` stands for everything outside the environment that the result depends on."""
    saved = {
        "circumstances": circumstances,
        "files": _fingerprint(environment),
        "log": str(report.log),
        "level": report.level,
        "not_proven": report.not_proven,
        "steps": [asdict(step) for step in report.steps],
    }
    with contextlib.suppress(SurroundingsError):
        write_atomically(environment.last_report, json.dumps(saved))


def load(environment: Environment, circumstances: str, lock: Lock) -> Report | None:
    """Return the saved report if the circumstances and the environment's files are as they were."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(environment.last_report.read_text())
        if saved["circumstances"] == circumstances and saved["files"] == _fingerprint(environment):
            return Report(
                prefix=environment.prefix,
                stack=lock.stack,
                steps=tuple(Step(**step) for step in saved["steps"]),
                level=saved["level"],
                not_proven=tuple(saved["not_proven"]),
                log=Path(saved["log"]),
                repeated=True,
            )
    return None


def _fingerprint(environment: Environment) -> str:
    """Hash every file's name, size, mode and time. Only `verify` reads their contents."""
    changing = {str(path) for path in (environment.extensions, environment.kept_ops, environment.last_report)}
    return text_digest("\n".join(sorted(_describe_files(str(environment.prefix), changing))))


def _describe_files(folder: str, skipped: Collection[str]) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name == "__pycache__" or entry.path in skipped:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _describe_files(entry.path, skipped)
            else:
                stat = entry.stat(follow_symlinks=False)
                yield f"{entry.path} {stat.st_size} {stat.st_mode} {stat.st_mtime_ns}"
