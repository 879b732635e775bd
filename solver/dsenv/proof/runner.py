"""Where a proof runs: on this machine, or on a node of a cluster."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from dsenv.machine import readers
from dsenv.machine.host import has_device_files
from dsenv.util import process
from dsenv.util.files import cache_dir


class Runner(Protocol):
    @property
    def name(self) -> str:
        """The node's name. It is empty for this machine."""

    @property
    def may_have_gpu(self) -> bool:
        """If this is false, torch need not be imported only to learn that there is no GPU."""

    @property
    def must_have_gpu(self) -> bool:
        """Whether the driver shows one to this user, so that it is a fault if CUDA finds none."""

    def run(self, command: Sequence[str], stdin: str, seconds: float) -> process.ProcessResult:
        """Run the command in a scratch folder, with stderr merged into stdout."""


@dataclass(frozen=True)
class LocalRunner:
    scratch: Path
    env: Mapping[str, str] = field(default_factory=dict)  # added to this process's own
    name = ""

    @property
    def must_have_gpu(self) -> bool:
        """The driver's files also list the GPUs that a job or a container is not given, so they do not count."""
        return bool(readers.from_nvml([]) or readers.from_smi([]))

    @property
    def may_have_gpu(self) -> bool:
        return has_device_files()

    def run(self, command: Sequence[str], stdin: str, seconds: float) -> process.ProcessResult:
        env = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"} | dict(self.env)
        return process.run(command, env=env, cwd=self.scratch, stdin=stdin, merge=True, timeout=seconds)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder from which a library can be loaded. Hardened machines mount /tmp noexec."""
    parent = None
    if os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC:
        parent = cache_dir()
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="dsenv-", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)
