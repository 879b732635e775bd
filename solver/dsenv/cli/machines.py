"""The options that name machines: a target, or a cluster."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from dsenv.cli.options import group, option

if TYPE_CHECKING:
    from dsenv.cluster.model import Cluster
    from dsenv.model.machine import Target


def _cluster(
    slurm: str | None, hostfile: str | None, nodelist: str | None, launcher_args: str, node_timeout: float
) -> Cluster | None:
    if not slurm and not hostfile:
        if nodelist:
            raise click.UsageError("--nodelist goes with --slurm or --hostfile.")
        return None
    from dsenv.cluster.model import Cluster

    try:
        words = tuple(shlex.split(launcher_args))
    except ValueError as error:
        raise click.UsageError(f"--launcher-args: {error}.") from error
    return Cluster(
        slurm=slurm or "", hostfile=hostfile or "", nodelist=nodelist or "", launcher_args=words, timeout=node_timeout
    )


_CLUSTER = (
    option("--slurm", metavar="PARTITION", help="The nodes of this Slurm partition, through srun."),
    option("--hostfile", metavar="FILE", type=click.Path(), help="The hosts of this DeepSpeed hostfile, through ssh."),
    option("--nodelist", metavar="NODE,NODE", help="Only these nodes."),
    option(
        "--launcher-args",
        metavar="OPTIONS",
        default="",
        envvar="DSENV_LAUNCHER_ARGS",
        help='For srun or ssh: "--account=ml".',
    ),
    option(
        "--node-timeout",
        metavar="SECONDS",
        default=120,
        type=click.FloatRange(1, 1e6),
        help="How long to wait for a node (120).",
    ),
)
cluster_options = group("cluster", _cluster, *_CLUSTER)


@dataclass(frozen=True)
class TargetOptions:
    """What the options say. Nothing is detected or asked until `resolve` is called."""

    gpu: tuple[str, ...]
    driver: str | None
    glibc: str | None
    platform: str | None
    machines: tuple[str, ...]
    cluster: Cluster | None

    @property
    def names_machines(self) -> bool:
        return bool(self.gpu or self.machines or self.cluster)

    @property
    def given(self) -> bool:
        return bool(self.names_machines or self.driver or self.glibc or self.platform)

    @property
    def words(self) -> list[str]:
        """The options, for a hint to repeat."""
        words = [word for name in self.gpu for word in ("--gpu", name)]
        words += [word for name in self.machines for word in ("--machine", name)]
        values = {"--driver": self.driver, "--glibc": self.glibc, "--platform": self.platform}
        if cluster := self.cluster:
            values |= {"--slurm": cluster.slurm, "--hostfile": str(cluster.hostfile), "--nodelist": cluster.nodelist}
            values["--launcher-args"] = shlex.join(cluster.launcher_args)
        return words + [word for flag, value in values.items() if value for word in (flag, value)]

    def resolve(self, table: str | None, previous: Target | None = None) -> Target:
        """Return the target. If the options name no machine, those of `previous` stand in."""
        from dsenv import api
        from dsenv.cli.terminal import Terminal, say
        from dsenv.errors import InputError

        machines = previous.machines if previous and not self.names_machines else self.machines
        nodes = api.survey(self.cluster, table=table, progress=Terminal()).machines if self.cluster else ()
        if nodes and not self.gpu and not machines and not any(node.gpus for node in nodes):
            hint = 'If jobs must ask for a GPU, pass --launcher-args "--gpus=1". For no GPU ops, add --gpu none.'
            raise InputError("no-gpu", "None of the nodes that answered shows an NVIDIA GPU.", hint)
        found = api.target(
            self.gpu,
            driver=self.driver,
            glibc=self.glibc,
            platform=self.platform,
            machines=(*machines, *nodes),
            table=table,
        )
        for assumption in found.assumptions:
            say("note", assumption)
        return found


def _complete_gpu(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from dsenv.table.load import load_table

    names = ["auto", "none", *(gpu.name.lower().replace(" ", "-") for gpu in load_table().models())]
    return [name for name in names if name.startswith(start.lower())]


def _target(**values: Any) -> TargetOptions:
    cluster = _cluster(*(values.pop(option.name or "") for option in _CLUSTER))
    return TargetOptions(**values, cluster=cluster)


target_options = group(
    "target",
    _target,
    option(
        "--gpu",
        metavar="GPU",
        multiple=True,
        shell_complete=_complete_gpu,
        help="auto (the default), none, a name (h100) or a capability (8.9). Repeatable.",
    ),
    option("--driver", metavar="VERSION", help="The driver's version or branch."),
    option("--glibc", metavar="VERSION", help="The target's glibc. For a named GPU: 2.28, or this machine's if older."),
    option("--platform", metavar="PLATFORM", help="linux-64 or linux-aarch64."),
    option(
        "--machine",
        "machines",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="A profile from `dsenv detect`. Repeatable.",
    ),
    *_CLUSTER,
)
