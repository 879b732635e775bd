"""What the user says of a cluster, and what is needed to reach its nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dsenv.errors import InputError
from dsenv.util import process


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Give `slurm` or `hostfile`."""

    slurm: str = ""  # a partition, or several with commas between
    hostfile: str | Path = ""  # in DeepSpeed's format
    nodelist: str = ""  # only these nodes
    launcher_args: tuple[str, ...] = ()  # for srun or ssh
    timeout: float = 120  # seconds for a node to answer, its time in the queue included

    def __post_init__(self) -> None:
        if bool(self.slurm) == bool(self.hostfile):
            raise InputError("bad-target", "Name a cluster with either --slurm or --hostfile.")

    def launcher(self) -> Launcher:
        from dsenv.cluster.slurm import Slurm
        from dsenv.cluster.ssh import Ssh

        return Slurm(self) if self.slurm else Ssh(self)


class Launcher(Protocol):
    @property
    def nodes(self) -> Mapping[str, str]:
        """Each node's name, and why it cannot be asked; "" if it can."""

    def promises_gpu(self, node: str, *, has_smi: bool) -> bool:
        """Whether finding no GPU there means that something is wrong."""

    def run(self, node: str, script: str, seconds: float, *, compiles: bool = False) -> process.Result:
        """Run a shell script there. stdout is the script's, and stderr the launcher's own."""


def whole(script: str) -> str:
    """For `sh -s`: it is read to the end before it starts, so that no command eats the rest."""
    return f"{{\n{script}\n}} </dev/null 2>&1\n"
