"""The commands `sync`, `run` and `shell`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsenv.cli import options
from dsenv.cli.commands import solving
from dsenv.cli.commands.project import (
    announcing,
    fix_command,
    open_project,
    outcome_lines,
    project_options,
    show_outcome,
)
from dsenv.cli.help import Command
from dsenv.cli.terminal import print_lines, print_warnings, say, warn
from dsenv.errors import DsenvError, InputError
from dsenv.inputs.root import LOCK
from dsenv.util.log import log

if TYPE_CHECKING:
    from dsenv.install.environment import Environment
    from dsenv.workspace.change import Project

_sync_first = click.option(
    "--sync/--no-sync", default=True, help="First bring the lock and the environment up to date (the default)."
)


@click.command(cls=Command)
@click.option("--locked", is_flag=True, help="Fail if the lock is behind the project's files, and never write it.")
@project_options
def sync(locked: bool, as_json: bool, **place: Any) -> int:
    """Lock if need be, and bring the environment up to date.

    A project without a lock or a manifest is read as `solve` reads it, and locked for this machine's GPU.

    \b
    Examples:
      dsenv sync
      dsenv sync -p /scratch/me/train
    """
    project = announcing(open_project(**place, installs=False), on_stderr=as_json)
    if not locked and not project.exists:
        solving.lock_for_this_machine(project)
    project = announcing(open_project(**place), on_stderr=as_json)
    outcome = project.sync(may_solve=not locked)
    status = show_outcome(project, outcome, as_json=as_json)
    if outcome.report and outcome.report.packages_failed:
        lock = shlex.join(["dsenv", "solve", "-o", str(project.lock_file)])
        first = "" if outcome.before == outcome.locks else f"{lock} && "
        say("hint", f"To search for releases that work: {first}{fix_command(project, outcome.report)}")
    return status


@click.command(cls=Command, context_settings={"allow_interspersed_args": False})
@options.prefix
@_sync_first
@options.env
@options.smoke
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **how: Any) -> int:
    """Run a command in the environment, after a sync.

    Signals and the exit status are the command's own.

    \b
    Examples:
      dsenv run -- deepspeed train.py --deepspeed ds.json
      dsenv run --no-sync -- pytest
    """
    from dsenv.install.launch import start

    if environment := _environment_in_step(**how):
        log.debug("run: %s", shlex.join([*environment.launcher(), *command]))
        start(str(environment.prefix), list(command))
    return 1


@click.command(cls=Command)
@options.prefix
@_sync_first
@options.env
@options.smoke
def shell(**how: Any) -> int:
    """Open your shell in the environment, after a sync.

    `exit` leaves it. In bash, zsh and sh, it follows each later change of the environment.

    \b
    Example:
      dsenv shell
    """
    from dsenv.install.shells import start_shell

    if environment := _environment_in_step(**how):
        start_shell(environment)
    return 1


def _environment_in_step(prefix: str, sync: bool, env: str | None, smoke: bool) -> Environment | None:
    """Return the environment to start something in, or None if its sync has failed."""
    from dsenv.install.generations.folder import Generations
    from dsenv.install.generations.migrate import recover
    from dsenv.install.place import require_in_place
    from dsenv.install.state import read_origin
    from dsenv.lock.check.manifest import manifest_of
    from dsenv.lock.choose import DEFAULT
    from dsenv.table.load import load_table
    from dsenv.workspace.sync import note_on, why_behind

    generations, table = Generations.at(prefix), os.environ.get("DSENV_TABLE")
    lock = Path(options.in_project(LOCK))
    is_project = not options.is_given("prefix") and (lock.exists() or manifest_of(lock))
    recover(generations.whole)
    if sync and not generations.current and (is_project or options.is_given("sync")):
        behind = "There is no environment yet."
    else:
        origin = read_origin(generations.require_current())
        behind = why_behind(generations, load_table(table))
        if env and (not origin or (origin.env or DEFAULT) != env):
            behind = f"{prefix} does not hold the environment {env}."
            if not sync:
                raise InputError("unknown-env", behind, "Leave --no-sync out, to switch to it.")
    if behind and sync:
        say("note", behind)
        if not _sync(open_project(str(lock), prefix, env, table=table, smoke=smoke)):
            return None
        generations = Generations.at(prefix)
        why_behind(generations, load_table(table))  # which remembers that all is in step now
    elif behind:
        require_in_place(generations)
        warn(behind)
    environment = generations.require_current()
    if note := note_on(environment):
        say("note", note)
    print_warnings()
    return environment


def _sync(project: Project) -> bool:
    """Bring the lock and the environment up to date, and return whether that has passed."""
    as_it_is = "To run in the environment as it is, pass --no-sync." if project.generations.current else ""
    try:
        outcome = announcing(project, on_stderr=True).sync()
    except DsenvError as error:
        error.hint = f"{error.hint} {as_it_is}".strip()
        raise
    print_lines(outcome_lines(outcome), on_stderr=True)
    if outcome.report and outcome.report.failed:
        if as_it_is:
            say("hint", as_it_is)
        return False
    return True
