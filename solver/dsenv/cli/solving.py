"""The commands `detect`, `plan` and `solve`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from dsenv.cli import options, render
from dsenv.cli.machines import TargetOptions, cluster_options, target_options
from dsenv.cli.render_builds import build_lines
from dsenv.cli.terminal import Terminal, print_json, say

if TYPE_CHECKING:
    from dsenv.cluster.model import Cluster
    from dsenv.fetch.site import Site
    from dsenv.model.request import Request


@click.command()
@cluster_options
@options.table
@options.as_json
def detect(cluster: Cluster | None, table: str | None, as_json: bool) -> None:
    """Print this machine's profile, or a cluster's, as TOML.

    \b
    Examples:
      dsenv detect > gpu.toml
      dsenv detect --slurm gpu > cluster.toml
      dsenv solve --machine cluster.toml -o env.lock
    """
    from dsenv import api
    from dsenv.machine.detect import detect_machine
    from dsenv.model.profile import dump_profile, profile_data
    from dsenv.table.load import load_table

    notes: list[str] = []
    survey = api.survey(cluster, table=table, progress=Terminal()) if cluster else None
    machines = survey.machines if survey else (detect_machine(load_table(table), notes),)
    if not any(machine.gpus for machine in machines):
        where = "on any node" if survey else f"({'; '.join(notes)})"
        say("warning", f"No NVIDIA GPU was found {where}. This profile gives an environment without GPU ops.")
    if not as_json:
        click.echo(dump_profile(machines), nl=False)
    elif survey:
        print_json(profile_data(machines) | {"unreached": survey.unreached})
    else:
        print_json(profile_data(machines))


@click.command()
@target_options
@options.request
@options.site
@options.table
@options.as_json
def plan(target: TargetOptions, request: Request, site: Site, table: str | None, as_json: bool) -> None:
    """Show the stack that fits, and why nothing newer does.

    \b
    Examples:
      dsenv plan
      dsenv plan --gpu "RTX 4090" --driver 535 "torch==2.4.*"
      dsenv plan --gpu v100 --gpu h100 --json
    """
    from dsenv import api
    from dsenv.table.load import load_table

    progress = Terminal()
    request = api.searching_named_indexes(request, site)
    found = api.plan(target.resolve(table), request, table=table, site=site, progress=progress)
    for warning in found.warnings:
        progress.warn(warning)
    if as_json:
        print_json(found.to_json())
    else:
        click.echo("\n".join(render.plan_lines(found, load_table(table))))


@click.command()
@target_options
@options.request
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the lock here, not to stdout."
)
@click.option("-U", "--upgrade", is_flag=True, help="Keep no pin of the lock at -o.")
@click.option(
    "-P", "--upgrade-package", "packages", metavar="NAME", multiple=True, help="Let this package move. Repeatable."
)
@options.site
@options.table
def solve(
    target: TargetOptions,
    request: Request,
    output: Path | None,
    upgrade: bool,
    packages: tuple[str, ...],
    site: Site,
    table: str | None,
) -> None:
    """Pick the stack, and pin every conda and PyPI package in a lock.

    Over an existing lock, -o keeps every pin that still fits, and its target and inputs unless you give new ones.

    \b
    Examples:
      dsenv solve --gpu auto > env.lock
      dsenv solve --gpu h100 --driver 580.95.05 -r requirements.txt -o env.lock
      dsenv solve -o env.lock --upgrade-package transformers
    """
    from dsenv import api
    from dsenv.lock.model import planned_builds
    from dsenv.lock.write import dump_lock, write_lock
    from dsenv.table.load import load_table

    if output and not output.absolute().parent.is_dir():
        raise click.UsageError(f"The folder of -o {output} does not exist.")
    lock = api.solve_for_file(
        output,
        lambda previous: target.resolve(table, previous),
        request,
        upgrade_all=upgrade,
        upgrade=packages,
        table=table,
        site=site,
        progress=Terminal(),
    )
    native = {package.name: package.links.native for package in lock.python_packages if package.links.native}
    builds = build_lines(load_table(table), lock.stack, planned_builds(lock), native)
    click.echo("\n".join((*render.stack_lines(lock.stack), *builds)), err=True)
    if output:
        write_lock(lock, output)
    else:
        click.echo(dump_lock(lock), nl=False)
    click.echo(f"Locked {len(lock.conda)} conda and {len(lock.python_packages)} PyPI packages.", err=True)
