"""The commands `create`, `verify` and `run`."""

from __future__ import annotations

import os
import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dsenv.cli import options, render
from dsenv.cli.machines import cluster_options
from dsenv.cli.terminal import Terminal, print_json, say
from dsenv.util.log import log

if TYPE_CHECKING:
    from dsenv.cluster.model import Cluster
    from dsenv.fetch.site import Site
    from dsenv.smoke.report import Report


def _show(report: Report, as_json: bool) -> int:
    if as_json:
        print_json(report.to_json())
    else:
        click.echo("\n".join(render.report_lines(report)))
    return 1 if report.failed else 0


@click.command()
@options.lock
@options.prefix
@click.option("--from", "bundle", type=click.Path(), metavar="BUNDLE", help="Install what `dsenv pack` wrote, offline.")
@click.option("--smoke/--no-smoke", default=True, help="Run the smoke build (the default), or prove nothing.")
@options.ignore_gpu
@options.cuda_home_here
@options.site
@options.table
@options.as_json
def create(
    lock: str,
    prefix: str,
    bundle: str | None,
    smoke: bool,
    ignore_gpu: bool,
    cuda_home: str | None,
    site: Site,
    table: str | None,
    as_json: bool,
) -> int:
    """Install LOCK (default env.lock), and prove it with the smoke build.

    \b
    Examples:
      dsenv create
      dsenv create envs/h100.lock -p /scratch/me/train
      dsenv create --from env.bundle
    """
    from dsenv import api

    report = api.create(
        lock,
        prefix,
        bundle=bundle,
        smoke=smoke,
        ignore_gpu=ignore_gpu,
        cuda_home=cuda_home,
        table=table,
        site=site,
        progress=Terminal(),
    )
    status = _show(report, as_json)
    where = "" if prefix == api.DEFAULT_PREFIX else f" -p {shlex.quote(prefix)}"
    if report.packages_failed:
        which = "" if lock == api.DEFAULT_LOCK else f" {shlex.quote(lock)}"
        place = " where the lock was solved" if bundle else ""
        say(
            "hint",
            f"Run `dsenv fix{which}{where}`{place}. It searches for releases that work, and moves no pin of yours.",
        )
        say("hint", "If you never import a package that fails, solve with --skip-import NAME.")
    elif not report.failed:
        say("hint", f"Use it with `dsenv run{where} -- python train.py`, or `source {Path(prefix, 'bin/activate')}`.")
    return status


@click.command()
@options.prefix
@click.option("--gpu", multiple=True, metavar="GPU", help="Build for this GPU instead of the lock's. Repeatable.")
@options.ignore_gpu
@cluster_options
@options.table
@options.as_json
def verify(
    prefix: str, gpu: tuple[str, ...], ignore_gpu: bool, cluster: Cluster | None, table: str | None, as_json: bool
) -> int:
    """Run the smoke build again from an empty cache, and compare the packages with the lock.

    \b
    Examples, on a GPU node and on a login node:
      dsenv verify -p /scratch/me/train
      dsenv verify -p /scratch/me/train --slurm gpu
    """
    from dsenv import api
    from dsenv.errors import SurroundingsError

    if not cluster:
        return _show(api.verify(prefix, gpu=gpu, ignore_gpu=ignore_gpu, table=table, progress=Terminal()), as_json)
    if gpu or ignore_gpu:
        raise click.UsageError("Each node is tested for its own GPUs, so --gpu and --ignore-gpu do not apply.")
    report = api.verify_cluster(cluster, prefix, table=table, progress=Terminal())
    if as_json:
        print_json(report.to_json())
    else:
        click.echo("\n".join(render.cluster_lines(report)))
    if report.failed:
        return 1
    return 0 if report.passed else SurroundingsError.exit_status


@click.command(context_settings={"allow_interspersed_args": False})
@options.prefix
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(prefix: str, command: tuple[str, ...]) -> None:
    """Run COMMAND in the environment. Signals and the exit status are its own.

    \b
    Example:
      dsenv run -- deepspeed train.py --deepspeed ds.json
    """
    from dsenv.install.generations import Generations

    environment = Generations.at(prefix).require_current()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    words = [*environment.launcher(), *command]
    log.debug("run: %s", shlex.join(words))
    os.execv(words[0], words)
