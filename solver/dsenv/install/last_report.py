"""Keep the report of the last proof that passed. It holds while the environment's fingerprint does.

A file that cannot be read only costs another proof, so it has no format number.
"""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

from dsenv.errors import SurroundingsError
from dsenv.install.environment import Environment
from dsenv.lock.model import Lock
from dsenv.proof.report import Report, Step
from dsenv.util.files import write_atomically


def save(environment: Environment, circumstances: dict[str, str], report: Report) -> None:
    """`circumstances` stands for everything but the environment's files that the result depends on."""
    saved = {
        "circumstances": circumstances,
        "log": str(report.log),
        "level": report.level,
        "not_proven": report.not_proven,
        "steps": [asdict(step) for step in report.steps],
        "results": report.results,
    }
    with contextlib.suppress(SurroundingsError):
        write_atomically(environment.last_report, json.dumps(saved))


def load(environment: Environment, circumstances: dict[str, str], lock: Lock) -> Report | None:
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
