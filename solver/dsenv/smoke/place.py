"""Where a smoke build runs: on this machine, or on a node of a cluster."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from dsenv import process
from dsenv.machine.host import DEVICE_FILES, system_path


class Place(Protocol):
    @property
    def name(self) -> str:
        """Empty for this machine."""

    @property
    def may_have_gpu(self) -> bool:
        """Saves importing torch only to learn that there is none."""

    def run(self, command: Sequence[str], stdin: str, seconds: float) -> process.Result:
        """Run it in a scratch folder, with stderr merged into stdout."""


@dataclass(frozen=True)
class Here:
    scratch: Path
    env: Mapping[str, str] = field(default_factory=dict)
    name = ""

    @property
    def may_have_gpu(self) -> bool:
        return any(system_path(path).exists() for path in DEVICE_FILES)

    def run(self, command: Sequence[str], stdin: str, seconds: float) -> process.Result:
        env = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"} | dict(self.env)
        return process.run(command, env=env, cwd=self.scratch, stdin=stdin, merge=True, timeout=seconds)


@contextmanager
def here() -> Iterator[Here]:
    with tempfile.TemporaryDirectory(prefix="dsenv-smoke-", ignore_cleanup_errors=True) as scratch:
        yield Here(Path(scratch))
