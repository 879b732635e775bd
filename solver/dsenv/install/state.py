"""What dsenv notes about an environment: what it was made from, whether its files are unchanged, and its last proof.

A note that cannot be read only costs another proof, so none has a format number.
"""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from dsenv.errors import SurroundingsError
from dsenv.install.environment import Environment
from dsenv.lock.model import Lock
from dsenv.proof.report import Report, Step
from dsenv.util.files import MARKER, text_digest, walk, write_atomically


@dataclass(frozen=True)
class Origin:
    lock_file: str = ""  # an absolute path. It is empty for a bundle, and for a lock that was no file.
    env: str = ""  # which of the lock's environments
    ignore_gpu: bool = False
    cuda_home: str = ""
    lock_text: str = ""  # all of that file, as it was then


def write_origin(environment: Environment, origin: Origin) -> None:
    if read_origin(environment) != origin:
        _write(environment.origin, json.dumps(asdict(origin)))


def read_origin(environment: Environment) -> Origin | None:
    """Return None for an environment of format 1, which does not say."""
    try:
        return Origin(**json.loads(environment.origin.read_text()))
    except (OSError, ValueError, TypeError):
        return None


def note_files(environment: Environment) -> None:
    """Record the files as they are. They must be known to be the lock's."""
    _write(environment.fingerprint, _fingerprint(environment))


def is_unchanged(environment: Environment) -> bool:
    """Return whether the files are as they were noted. Only `verify` reads their contents."""
    try:
        return environment.fingerprint.read_text() == _fingerprint(environment)
    except (OSError, ValueError):
        return False


def _fingerprint(environment: Environment) -> str:
    """Sum up the files' names, sizes, modes and times."""
    skipped = set(map(str, (environment.prefix / MARKER, environment.kept_ops, *environment.changing)))
    lines = []
    for entry in walk(environment.prefix, lambda entry: entry.name == "__pycache__" or entry.path in skipped):
        if entry.is_dir(follow_symlinks=False):
            lines.append(entry.path)
        else:
            stat = entry.stat(follow_symlinks=False)
            lines.append(f"{entry.path} {stat.st_size} {stat.st_mode} {stat.st_mtime_ns}")
    return text_digest("\n".join(sorted(lines)))


def note_report(environment: Environment, circumstances: dict[str, str], report: Report) -> None:
    """`circumstances` stands for everything but the environment's files that the result depends on."""
    saved = {
        "circumstances": circumstances,
        "log": str(report.log),
        "level": report.level,
        "not_proven": report.not_proven,
        "steps": [asdict(step) for step in report.steps],
        "results": report.results,
    }
    _write(environment.last_report, json.dumps(saved))


def last_report(environment: Environment, circumstances: dict[str, str], lock: Lock) -> Report | None:
    """Return the saved report if these circumstances are as they were. The caller compares the fingerprint."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(environment.last_report.read_text())
        if all(saved["circumstances"][key] == value for key, value in circumstances.items()):
            return Report(
                prefix=environment.home,
                stack=lock.stack,
                steps=tuple(Step(**step) for step in saved["steps"]),
                level=saved["level"],
                not_proven=tuple(saved["not_proven"]),
                log=Path(saved["log"]),
                repeated=True,
                results=saved["results"],
            )
    return None


def forget_report(environment: Environment) -> None:
    with contextlib.suppress(OSError):  # it may be read-only
        environment.last_report.unlink(missing_ok=True)
        environment.fingerprint.unlink()


def _write(path: Path, text: str) -> None:
    with contextlib.suppress(SurroundingsError):
        write_atomically(path, text)
