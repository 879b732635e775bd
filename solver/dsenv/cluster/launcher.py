"""What Slurm and ssh have in common: a list of nodes, and a way to run a script on one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from dsenv.util import process


class Launcher(Protocol):
    timeout: float  # seconds for a node to answer

    @property
    def nodes(self) -> Mapping[str, str]:
        """Each node's name, with the reason why it cannot be asked. That is "" if it can."""

    def promises_gpu(self, node: str, *, has_smi: bool) -> bool:
        """Return whether finding no GPU on the node means that something is wrong."""

    def run(self, node: str, script: str, seconds: float, *, compiles: bool = False) -> process.ProcessResult:
        """Run a shell script on the node. stdout is the script's, and stderr is the launcher's own."""


def as_one_command(script: str) -> str:
    """Wrap a script for `sh -s`, so that it is read to its end before it starts and no command eats the rest."""
    return f"{{\n{script}\n}} </dev/null 2>&1\n"
