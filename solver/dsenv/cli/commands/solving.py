"""The commands `detect`, `plan`, `solve` and `lock`."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsenv.cli import options, redirect
from dsenv.cli.help import Command
from dsenv.cli.machines import TargetOptions, cluster_options, target_options
from dsenv.cli.render import solved as render_solved
from dsenv.cli.render import text as render
from dsenv.cli.terminal import Terminal, print_json, print_lines, print_to_stderr, printable, warn
from dsenv.errors import DsenvError
from dsenv.inputs.root import LOCK

if TYPE_CHECKING:
    from dsenv.cluster.model import Cluster
    from dsenv.context import Context
    from dsenv.fetch.site import Site
    from dsenv.model.request import Request
    from dsenv.workspace.change import Project
    from dsenv.workspace.environment_requests import Flags


@click.command(cls=Command)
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
        warn(f"No NVIDIA GPU was found {where}. This profile gives an environment without GPU ops.")
    if not as_json:
        click.echo(dump_profile(machines), nl=False)
    elif survey:
        print_json(profile_data(machines) | {"unreached": survey.unreached})
    else:
        print_json(profile_data(machines))


_no_manifest = click.option("--no-manifest", is_flag=True, help="Leave the project's manifest out.")


_no_project = click.option("--no-project", is_flag=True, help="The stack alone, even in a project's folder.")


def reading_project(context: Context, flags: Flags, base: Path) -> Flags:
    """Return the flags with the inputs of the project in this folder, and say which those are."""
    from dsenv.workspace.discovery import with_project

    flags, lines = with_project(context, flags, base)
    for line in lines:
        print_to_stderr(printable(line))
    return flags


def flags_of(
    target: TargetOptions, request: Request, site: Site, env: str | None, table: str | None, base: Path
) -> Flags:
    """Return what the options say, with their paths starting at `base`."""
    from dsenv.inputs.rebase import rebased
    from dsenv.workspace.environment_requests import Flags

    request = rebased(replace(request, find_links=site.find_links), Path.cwd(), base)
    return Flags(request, partial(target.resolve, table) if target.given else None, target.names_machines, env)


@click.command(cls=Command)
@target_options
@options.request
@options.env
@_no_manifest
@_no_project
@options.site
@options.table
@options.as_json
def plan(
    target: TargetOptions,
    request: Request,
    env: str | None,
    no_manifest: bool,
    no_project: bool,
    site: Site,
    table: str | None,
    as_json: bool,
) -> None:
    """Show the stack that fits, and why nothing newer does.

    \b
    Examples:
      dsenv plan
      dsenv plan --gpu "RTX 4090" --driver 535 "torch==2.4.*"
      dsenv plan --gpu v100 --gpu h100 --json
    """
    from dsenv.context import Context
    from dsenv.resolve.solve import plan_stack
    from dsenv.table.load import load_table
    from dsenv.workspace.solving import manifest_for, requests_for

    context = Context(load_table(table), Terminal(), site)
    manifest = None if no_manifest or no_project else manifest_for(None, request.files)
    flags = flags_of(target, request, site, env, table, Path.cwd())
    if not manifest and not no_project:
        flags = reading_project(context, flags, Path.cwd())
    env_requests = requests_for(context, {}, manifest, flags, Path.cwd())
    plans = {
        name: plan_stack(context, env_request.target, env_request.request) for name, env_request in env_requests.items()
    }
    for found in plans.values():
        for warning in found.warnings:
            context.progress.warn(warning)
    if as_json:
        by_name = {name: found.to_json() for name, found in plans.items()}
        print_json({"environments": by_name} if len(plans) > 1 else by_name.popitem()[1])
        return
    for name, found in plans.items():
        heading = [f"[{name}]"] if len(plans) > 1 else []
        click.echo("\n".join((*heading, *render.plan_lines(found, context.table))))


@click.command(cls=Command)
@target_options
@options.request
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the lock here, not to stdout."
)
@click.option("-U", "--upgrade", is_flag=True, help="Keep no pin of the earlier lock.")
@click.option(
    "-P", "--upgrade-package", "packages", metavar="NAME", multiple=True, help="Let this package move. Repeatable."
)
@click.option("--change-source", metavar="NAME", multiple=True, help=options.CHANGE_SOURCE)
@click.option("--replace-inputs", is_flag=True, help="Drop the inputs of the earlier lock that are not named again.")
@click.option("--dry-run", is_flag=True, help="Print what would change in the lock, and write nothing.")
@options.env
@_no_manifest
@_no_project
@options.site
@options.table
def solve(
    target: TargetOptions,
    request: Request,
    output: Path | None,
    upgrade: bool,
    packages: tuple[str, ...],
    change_source: tuple[str, ...],
    replace_inputs: bool,
    dry_run: bool,
    env: str | None,
    no_manifest: bool,
    no_project: bool,
    site: Site,
    table: str | None,
) -> None:
    """Pick what fits the GPU and the project, and print it as a lock.

    With no inputs, it reads the project in this folder: its requirements, its code and its authors' notes.

    Over an existing lock, by -o or by >, it keeps every pin that still fits. Its target stays unless you give another,
    and the packages and files that you name are added to its inputs. An upgrade writes the project's env.lock, as
    does a solve without a target or inputs in a project with a manifest.

    \b
    Examples:
      dsenv solve --gpu auto > env.lock
      dsenv solve --gpu h100 --driver 580.95.05 -r requirements.txt -o env.lock
      dsenv solve -o env.lock --upgrade-package transformers
    """
    from dsenv.context import Context
    from dsenv.lock.file import LockFile
    from dsenv.lock.format.write import dump_locks
    from dsenv.model.request import Request
    from dsenv.resolve.environments import Upgrade
    from dsenv.table.load import load_table
    from dsenv.util.files import write_atomically
    from dsenv.workspace.solving import base_of, manifest_for, solve_for_file

    if output and not output.absolute().parent.is_dir():
        raise click.UsageError(f"The folder of -o {output} does not exist.")
    redirected = redirect.redirected_lock()
    prints_lock = not output and not dry_run
    output = output or (redirected if prints_lock else None)
    manifest = None if no_manifest or no_project else manifest_for(output, request.files)
    is_bare = manifest and not target.given and request == Request()
    is_scratch = prints_lock and redirected and not redirected.stat().st_size
    is_upgrade = (upgrade or packages) and not manifest and Path(options.in_project(LOCK)).exists()
    is_of_project = (is_bare and (not redirected or is_scratch)) or (is_upgrade and not redirected)
    if (dry_run and not output) or (prints_lock and is_of_project):
        output = Path(options.in_project(LOCK))
        prints_lock = prints_lock and redirect.is_redirected_to_file()
    if upgrade or packages:  # the newest release may be only minutes old
        site = replace(site, refresh=True)
    context = Context(load_table(table), Terminal(), site)
    flags = replace(flags_of(target, request, site, env, table, base_of(output)), replaces_inputs=replace_inputs)
    file = LockFile(output, context.progress) if output else None
    before = file.locks() if file else {}
    if no_project and before and not replace_inputs:
        context.progress.warn("The lock's own inputs stay. To drop those too, add --replace-inputs.")
    if not no_project and not manifest and (not before or replace_inputs):
        flags = reading_project(context, flags, base_of(output))
    locks = solve_for_file(context, output, before, manifest, flags, Upgrade(upgrade, packages, change_source))
    is_stdout = bool(output and redirected and output.resolve() == redirected)
    shown = Path(os.path.relpath(output)) if output and is_stdout else output
    if file and not dry_run:
        file.write(locks, redirect.overwrite_stdout if is_stdout else write_atomically)
    if prints_lock and not is_stdout:
        click.echo(dump_locks(locks), nl=False)
    lines = render_solved.solved_lines(before, locks, context.table, lists_all=dry_run)
    print_lines(lines, on_stderr=not dry_run or is_stdout)
    click.echo("Nothing was written." if dry_run else render_solved.summary(locks, shown), err=True)


@click.command(cls=Command, params=[parameter for parameter in solve.params if parameter.name != "output"])
@click.pass_context
def lock(context: click.Context, /, **values: Any) -> None:
    """Do as `solve` does, and write the project's env.lock.

    \b
    Examples:
      dsenv lock --gpu h100 --driver 580.95.05
      dsenv lock --upgrade
    """
    context.invoke(solve, **values, output=Path(options.in_project(LOCK)))


def lock_for_this_machine(project: Project) -> None:
    """Write a project's first lock, from what its folder holds."""
    from dsenv.lock.file import LockFile
    from dsenv.resolve.environments import Upgrade
    from dsenv.workspace.environment_requests import Flags
    from dsenv.workspace.solving import base_of, solve_for_file

    context, path = project.context, project.lock_file
    file = LockFile(path, context.progress)
    try:
        flags = reading_project(context, Flags(env=project.env), base_of(path))
        locks = solve_for_file(context, path, file.locks(), None, flags, Upgrade())
    except DsenvError as error:
        error.hint = f"{error.hint} Such options go to `dsenv lock`.".strip() if "--" in error.hint else error.hint
        raise
    file.write(locks)
    project.announce({}, locks)
