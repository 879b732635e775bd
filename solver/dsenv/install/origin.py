"""Which lock file an environment was made from, and how. Commands that update it later do it in the same way."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass

from dsenv.errors import SurroundingsError
from dsenv.install.environment import Environment
from dsenv.util.files import write_atomically


@dataclass(frozen=True)
class Origin:
    lock_file: str = ""  # an absolute path. It is empty for a bundle, and for a lock that was no file.
    env: str = ""  # which of the lock's environments
    ignore_gpu: bool = False
    cuda_home: str = ""
    lock_text: str = ""  # all of that file, as it was then


def write_origin(environment: Environment, origin: Origin) -> None:
    if read_origin(environment) != origin:
        with contextlib.suppress(SurroundingsError):
            write_atomically(environment.origin, json.dumps(asdict(origin)))


def read_origin(environment: Environment) -> Origin | None:
    """Return None for an environment of format 1, which does not say."""
    try:
        return Origin(**json.loads(environment.origin.read_text()))
    except (OSError, ValueError, TypeError):
        return None
