"""The groups of options that several commands share. Each group arrives as one argument."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from dsenv.cluster.launcher import Cluster
    from dsenv.machine.profile import Target
    from dsenv.sources.site import Site
    from dsenv.stack.request import Request

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
prefix = click.option(
    "-p", "--prefix", default=".dsenv", show_default=True, type=click.Path(), help="The environment's folder."
)
lock = click.argument("lock", default="env.lock", type=click.Path())
table = click.option("--table", type=click.Path(), envvar="DSENV_TABLE", help="Your own rows, laid over the table.")
ignore_gpu = click.option(
    "--ignore-gpu", is_flag=True, help="Leave this machine's GPU out: the environment is for other nodes."
)


def _group(argument: str, build: Callable[..., Any], *parameters: click.Parameter) -> Decorator:
    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**values: Any) -> Any:
            own = {parameter.name: values.pop(parameter.name) for parameter in parameters if parameter.name}
            return command(**values, **{argument: build(**own)})

        gather.__click_params__ = [*getattr(command, "__click_params__", ()), *reversed(parameters)]  # type: ignore[attr-defined]
        return gather

    return decorate


def _option(*names: str, metavar: str, help: str, **settings: Any) -> click.Option:
    return click.Option(names, metavar=metavar, help=help, **settings)


def _cluster(
    slurm: str | None, hostfile: str | None, nodelist: str | None, launcher_args: str, node_timeout: float
) -> Cluster | None:
    if not slurm and not hostfile:
        if nodelist:
            raise click.UsageError("--nodelist goes with --slurm or --hostfile.")
        return None
    import shlex

    from dsenv.cluster.launcher import Cluster

    try:
        words = tuple(shlex.split(launcher_args))
    except ValueError as error:
        raise click.UsageError(f"--launcher-args: {error}.") from error
    return Cluster(
        slurm=slurm or "", hostfile=hostfile or "", nodelist=nodelist or "", launcher_args=words, timeout=node_timeout
    )


_CLUSTER = (
    _option("--slurm", metavar="PARTITION", help="The nodes of this Slurm partition, through srun."),
    _option("--hostfile", metavar="FILE", type=click.Path(), help="The hosts of this DeepSpeed hostfile, through ssh."),
    _option("--nodelist", metavar="NODE,NODE", help="Only these nodes."),
    _option(
        "--launcher-args",
        metavar="OPTIONS",
        default="",
        envvar="DSENV_LAUNCHER_ARGS",
        help='For srun or ssh: "--account=ml".',
    ),
    _option(
        "--node-timeout",
        metavar="SECONDS",
        default=120,
        type=click.FloatRange(1, 1e6),
        help="How long to wait for a node (120).",
    ),
)
cluster = _group("cluster", _cluster, *_CLUSTER)


@dataclass(frozen=True)
class TargetOptions:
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

    def resolve(self, table: str | None, earlier: Target | None = None) -> Target:
        """`earlier` stands in where no machine is named."""
        from dsenv import api
        from dsenv.cli.terminal import Terminal, say
        from dsenv.errors import InputError

        machines = earlier.machines if earlier and not self.names_machines else self.machines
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


target = _group(
    "target",
    _target,
    _option(
        "--gpu",
        metavar="GPU",
        multiple=True,
        shell_complete=_complete_gpu,
        help="auto (the default), none, a name (h100) or a capability (8.9). Repeatable.",
    ),
    _option("--driver", metavar="VERSION", help="The driver's version or branch."),
    _option(
        "--glibc", metavar="VERSION", help="The target's glibc. For a named GPU: 2.28, or this machine's if older."
    ),
    _option("--platform", metavar="PLATFORM", help="linux-64 or linux-aarch64."),
    _option(
        "--machine",
        "machines",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="A profile from `dsenv detect`. Repeatable.",
    ),
    *_CLUSTER,
)


def _request(**values: Any) -> Request:
    from dsenv.stack.request import Request

    values["ops"] = [name.strip() for entry in values["ops"] for name in entry.split(",") if name.strip()]
    values["cuda_home"] = values["cuda_home"] and os.path.abspath(values["cuda_home"])
    return Request(**{name: value for name, value in values.items() if value})


request = _group(
    "request",
    _request,
    click.Argument(["requirements"], nargs=-1),
    _option(
        "-r",
        "--requirement",
        "files",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="requirements.txt, environment.yml, pyproject.toml, conda-lock.yml, or a pip or conda listing.",
    ),
    _option(
        "-c",
        "--constraint",
        "constraint_files",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="A constraints file.",
    ),
    _option(
        "-e",
        "--editable",
        "editables",
        metavar="DIR",
        multiple=True,
        type=click.Path(),
        help="A folder to install in place.",
    ),
    _option("--extra", "extras", metavar="NAME", multiple=True, help="An extra of the pyproject.toml."),
    _option("--group", "groups", metavar="NAME", multiple=True, help="A dependency group of the pyproject.toml."),
    _option("--conda", metavar="SPEC", multiple=True, help="A further conda package."),
    _option("--channel", "channels", metavar="NAME", multiple=True, help="A further conda channel."),
    _option(
        "--exclude-newer", metavar="DATE", help="Use only PyPI releases up to this day, torch and DeepSpeed included."
    ),
    click.Option(
        ["--default-sources-only"], is_flag=True, help="Leave out, and name, what is not from PyPI or conda-forge."
    ),
    _option("--python", metavar="VERSION", help="The Python version, or a range."),
    _option(
        "--ops", metavar="OP,OP", multiple=True, help="DeepSpeed ops to provide for, besides cpu_adam and fused_adam."
    ),
    _option("--cuda", metavar="VERSION", help="The toolkit's version."),
    _option("--gxx", metavar="VERSION", help="The g++ major version."),
    _option(
        "--torch-index",
        metavar="pypi|pytorch",
        type=click.Choice(["pypi", "pytorch"]),
        help="Where torch must come from.",
    ),
    _option(
        "--cuda-channel",
        metavar="conda-forge|nvidia",
        type=click.Choice(["conda-forge", "nvidia"]),
        help="Where the toolkit must come from.",
    ),
    _option(
        "--cuda-home", metavar="DIR", type=click.Path(), help="Solve around this toolkit instead of installing one."
    ),
)


def _site(indexes: tuple[str, ...], channel_urls: tuple[str, ...], **values: Any) -> Site:
    from dsenv.sources.site import Site, named_urls

    for flag, entries in (("--index", indexes), ("--channel-url", channel_urls)):
        if any(not named_urls([entry]) for entry in entries):
            raise click.UsageError(f"{flag} takes NAME=URL: the lock holds the name, never the address.")
    if values["cert"]:
        values["cert"] = str(Path(values["cert"]).resolve())
    return Site(
        indexes=named_urls(indexes),
        channels=named_urls(channel_urls),
        **{key: value for key, value in values.items() if value},
    )


site = _group(
    "site",
    _site,
    _option("--index-url", metavar="URL", help="A mirror of PyPI."),
    _option("--torch-index-url", metavar="URL", help="A mirror of the PyTorch index: the folder above cu118/."),
    _option("--index", "indexes", metavar="NAME=URL", multiple=True, help="A private index. Repeatable."),
    _option("--channel-alias", metavar="URL", help="A mirror that holds every conda channel."),
    _option(
        "--channel-url",
        "channel_urls",
        metavar="NAME=URL",
        multiple=True,
        help="A mirror of one conda channel. Repeatable.",
    ),
    _option("--cert", metavar="FILE", type=click.Path(exists=True, dir_okay=False), help="A CA bundle."),
    _option("--proxy", metavar="URL", help="An HTTP proxy."),
    click.Option(["--offline"], is_flag=True, envvar="DSENV_OFFLINE", help="Use only what is cached."),
    click.Option(["--refresh"], is_flag=True, help="Ask again what the registries said in the last ten minutes."),
)
