"""What the user says of a cluster."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from dsenv.cluster.launcher import Launcher
from dsenv.cluster.slurm import Slurm
from dsenv.cluster.ssh import Ssh
from dsenv.errors import InputError
from dsenv.model.arguments import tidy_fields


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The nodes to ask. Give either `slurm` or `hostfile`."""

    slurm: str = ""  # a partition, or several with commas between
    hostfile: str | Path = ""  # in DeepSpeed's format
    nodelist: str = ""  # only these nodes
    launcher_args: tuple[str, ...] = ()  # for srun or ssh
    timeout: float = 120  # seconds for a node to answer, its time in the queue included

    def __post_init__(self) -> None:
        tidy_fields(self)
        if bool(self.slurm) == bool(self.hostfile):
            raise InputError("bad-target", "Name a cluster with either --slurm or --hostfile.")

    def launcher(self) -> Launcher:
        if self.slurm:
            return Slurm(self.slurm, self.nodelist, self.launcher_args, self.timeout)
        return Ssh(Path(self.hostfile), self.nodelist, self.launcher_args, self.timeout)
