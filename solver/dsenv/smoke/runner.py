"""Where a smoke build runs: on this machine, or on a node of a cluster."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from dsenv.machine.host import DEVICE_FILES, system_path
from dsenv.util import process
from dsenv.util.files import cache_dir


class Place(Protocol):
    @property
    def name(self) -> str:
        """Empty for this machine."""

    @property
    def may_have_gpu(self) -> bool:
        """Saves importing torch only to learn that there is none."""

    @property
    def must_have_gpu(self) -> bool:
        """Whether it is a failure if torch then finds none. A login node may hide its own."""

    def run(self, command: Sequence[str], stdin: str, seconds: float) -> process.Result:
        """Run it in a scratch folder, with stderr merged into stdout."""


@dataclass(frozen=True)
class Here:
    scratch: Path
    env: Mapping[str, str] = field(default_factory=dict)
    name = ""
    must_have_gpu = False

    @property
    def may_have_gpu(self) -> bool:
        return any(system_path(path).exists() for path in DEVICE_FILES)

    def run(self, command: Sequence[str], stdin: str, seconds: float) -> process.Result:
        env = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"} | dict(self.env)
        return process.run(command, env=env, cwd=self.scratch, stdin=stdin, merge=True, timeout=seconds)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """One from which a library can be loaded: hardened machines mount /tmp noexec."""
    noexec = os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC
    if noexec:
        cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix="dsenv-", dir=cache_dir() if noexec else None, ignore_cleanup_errors=True
    ) as name:
        yield Path(name)


@contextmanager
def here() -> Iterator[Here]:
    with scratch_folder() as scratch:
        yield Here(scratch)
