"""The commands `create`, `verify` and `rollback`."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from dsenv.cli import options
from dsenv.cli.help import Command
from dsenv.cli.machines import cluster_options
from dsenv.cli.render import solved as render_solved
from dsenv.cli.render import text as render
from dsenv.cli.terminal import Terminal, print_json, say, warn

if TYPE_CHECKING:
    from dsenv.cluster.model import Cluster
    from dsenv.fetch.site import Site
    from dsenv.proof.report import Report


def _show(report: Report, as_json: bool) -> int:
    if as_json:
        print_json(report.to_json())
    else:
        click.echo("\n".join(render.report_lines(report)))
    return 1 if report.failed else 0


@click.command(cls=Command)
@options.lock
@options.prefix
@click.option("--from", "bundle", type=click.Path(), metavar="BUNDLE", help="Install what `dsenv pack` wrote, offline.")
@options.env
@options.smoke
@options.ignore_gpu
@options.cuda_home_here
@click.option(
    "--layer",
    type=click.Choice(["packages", "code"]),
    help="For a container recipe: install all but the local folders, or then add those.",
)
@options.site
@options.table
@options.as_json
def create(
    lock: str,
    prefix: str,
    bundle: str | None,
    env: str | None,
    smoke: bool,
    ignore_gpu: bool,
    cuda_home: str | None,
    layer: str | None,
    site: Site,
    table: str | None,
    as_json: bool,
) -> int:
    """Install a lock, and prove the environment.

    LOCK is env.lock unless you name another. The proof runs your scripts' imports. Of an environment that is there,
    only the difference is touched.

    \b
    Examples:
      dsenv create
      dsenv create envs/h100.lock -p /scratch/me/train
      dsenv create --from env.bundle
    """
    from dsenv import api
    from dsenv.install.generations.folder import Generations

    report = api.create(
        api.DEFAULT_LOCK if bundle and not options.is_given("lock") else lock,
        prefix,
        env=env,
        bundle=bundle,
        smoke=smoke,
        ignore_gpu=ignore_gpu,
        cuda_home=cuda_home,
        layer=layer,
        table=table,
        site=site,
        progress=Terminal(),
    )
    status = _show(report, as_json)
    if not bundle and not layer:
        options.remember_prefix(lock, Generations.at(prefix))
    if report.packages_failed:
        place = " where the lock was solved" if bundle else ""
        fix = options.command("fix", lock, prefix, report.env)
        say("hint", f"Run `{fix}`{place}. It searches for releases that work, and moves no pin of yours.")
        if any(step.status == "failed" and step.name.startswith("import ") for step in report.steps):
            say("hint", "If you never import a package that fails, solve with --skip-import NAME.")
    elif not report.failed and not report.repeated:
        run, shell = options.command("run", None, prefix), options.command("shell", None, prefix)
        say("hint", f"Use it with `{run} -- COMMAND`, or `{shell}`.")
    return status


@click.command(cls=Command)
@options.prefix
@click.option("--gpu", multiple=True, metavar="GPU", help="Build for this GPU instead of the lock's. Repeatable.")
@options.ignore_gpu
@cluster_options
@click.option("--only-job", is_flag=True, help="On a cluster, run only the short job across the nodes.")
@options.table
@options.as_json
def verify(
    prefix: str,
    gpu: tuple[str, ...],
    ignore_gpu: bool,
    cluster: Cluster | None,
    only_job: bool,
    table: str | None,
    as_json: bool,
) -> int:
    """Run the whole proof again, here or on a cluster's nodes.

    It compiles the ops from nothing, and compares the packages with the lock.

    \b
    Examples, on a GPU node and on a login node:
      dsenv verify -p /scratch/me/train
      dsenv verify -p /scratch/me/train --slurm gpu
    """
    from dsenv import api
    from dsenv.errors import SurroundingsError

    if only_job and not cluster:
        raise click.UsageError("--only-job goes with --slurm or --hostfile.")
    if not cluster:
        return _show(api.verify(prefix, gpu=gpu, ignore_gpu=ignore_gpu, table=table, progress=Terminal()), as_json)
    if gpu or ignore_gpu:
        raise click.UsageError("Each node is tested for its own GPUs, so --gpu and --ignore-gpu do not apply.")
    report = api.verify_cluster(cluster, prefix, only_job=only_job, table=table, progress=Terminal())
    if as_json:
        print_json(report.to_json())
    else:
        click.echo("\n".join(render.cluster_lines(report)))
    if report.failed:
        return 1
    return 0 if report.passed else SurroundingsError.exit_status


@click.command(cls=Command)
@options.prefix
@options.as_json
def rollback(prefix: str, as_json: bool) -> None:
    """Undo the last change in your files, the lock and the environment.

    A second rollback undoes the first.

    \b
    Example:
      dsenv rollback
    """
    from dsenv.install.generations.folder import Generations
    from dsenv.lock.diff import compare
    from dsenv.table.load import load_table
    from dsenv.workspace.history import History
    from dsenv.workspace.sync import why_behind

    generations, table = Generations.at(prefix), load_table(os.environ.get("DSENV_TABLE"))
    undone = History(generations).roll_back(Terminal())
    files = list(map(os.path.relpath, undone.files))
    if as_json:
        print_json(asdict(compare(undone.left, undone.restored, table)) | {"files": files})
    else:
        click.echo("\n".join(render_solved.change_lines({"": undone.left}, {"": undone.restored}, table)))
        click.echo(f"As before the last change: {', '.join((*files, prefix))}.")
    if behind := why_behind(generations, table):
        warn(f"{behind} dsenv did not make that edit. Undo it, or the next `dsenv run` follows it again.")
