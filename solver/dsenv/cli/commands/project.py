"""The commands `init`, `add` and `remove`."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsenv.cli import options
from dsenv.cli.commands.solving import flags_of, reading_project
from dsenv.cli.help import Command
from dsenv.cli.machines import TargetOptions, target_options
from dsenv.cli.render import solved as render_solved
from dsenv.cli.render import text as render
from dsenv.cli.terminal import Terminal, is_verbose, print_json, print_lines, printable, say
from dsenv.inputs.root import LOCK

if TYPE_CHECKING:
    from dsenv.fetch.site import Site
    from dsenv.lock.model import Locks
    from dsenv.model.request import Request
    from dsenv.proof.report import Report
    from dsenv.workspace.change import ChangeOutcome, Project
    from dsenv.workspace.edit.editor import Editor
    from dsenv.workspace.edit.project_lists import Section


@click.command(cls=Command)
@target_options
@options.request
@click.option("--env", metavar="NAME", help="Give the environment this name, or add it to the manifest.")
@options.site
@options.table
def init(target: TargetOptions, request: Request, env: str | None, site: Site, table: str | None) -> None:
    """Write the project's settings into a manifest that you can edit.

    That is [tool.dsenv] in pyproject.toml, or dsenv.toml. An env.lock that is here lends its inputs.

    \b
    Examples:
      dsenv init --gpu auto
      dsenv init --env cluster --machine cluster.toml --extra train
      dsenv init --env ci --gpu none --group test
    """
    from dsenv.context import Context
    from dsenv.inputs.root import find_root, manifest_files
    from dsenv.table.load import load_table
    from dsenv.workspace.init import NewManifest

    root = find_root()
    folder = Path(root) if env and manifest_files(root) else Path.cwd()
    if folder != Path(root):
        say("note", f"This starts a project of its own, inside the one at {root}.")
    flags = flags_of(target, replace(request, indexes=tuple(site.indexes)), site, env, table, folder)
    only_files = not replace(target, machines=()).given
    profiles = [os.path.relpath(name, folder) for name in target.machines] if only_files else []
    context = Context(load_table(table), Terminal(), site)
    if not manifest_files(str(folder)) and not (folder / LOCK).exists():
        flags = reading_project(context, flags, folder)
    written = NewManifest(context, folder, profiles).start(folder / LOCK, flags)
    click.echo(f"Wrote {' and '.join(map(os.path.relpath, written))}.", err=True)
    say("hint", "Add packages with `dsenv add NAME`. Or lock and install it as it is, with `dsenv sync`.")


@dataclass(frozen=True)
class _Options:
    """What `add` and `remove` share."""

    group: str | None
    extra: str | None
    conda: bool
    dry_run: bool
    sync: bool
    change_source: tuple[str, ...]

    def section(self) -> Section:
        from dsenv.workspace.edit.project_lists import Section

        if "" in (self.group, self.extra):
            raise click.UsageError("A group or an extra needs a name.")
        if sum(map(bool, (self.group, self.extra, self.conda))) > 1:
            raise click.UsageError("Only one of --group, --extra and --conda can be given.")
        return Section(self.group or "", self.extra or "")


_change_options = options.group(
    "how",
    _Options,
    options.option("--group", metavar="NAME", help="In this dependency group, or else in requirements-NAME.txt."),
    options.option("--extra", "--optional", "extra", metavar="NAME", help="In this extra of the pyproject.toml."),
    click.Option(["--conda"], is_flag=True, help="These are conda packages."),
    click.Option(["--dry-run"], is_flag=True, help="Print what would change, and write nothing."),
    click.Option(["--sync/--no-sync"], default=True, help="Update the environment (the default), or only the lock."),
    options.option("--change-source", metavar="NAME", multiple=True, help=options.CHANGE_SOURCE),
)


def project_options(command: options.Command) -> options.Command:
    shared = (options.lock_option, options.prefix, options.env, options.smoke, options.ignore_gpu, options.site)
    for decorate in reversed((*shared, options.table, options.as_json)):
        command = decorate(command)
    return command


def open_project(
    lock: str,
    prefix: str,
    env: str | None,
    site: Site | None = None,
    table: str | None = None,
    smoke: bool = True,
    ignore_gpu: bool = False,
    installs: bool = True,
) -> Project:
    from dsenv.context import Context
    from dsenv.install.generations.folder import Generations
    from dsenv.install.place import generations_to_change
    from dsenv.table.load import load_table
    from dsenv.workspace.change import Project

    context = Context(load_table(table), Terminal(), site)
    generations = generations_to_change(prefix, context.progress) if installs else Generations.at(prefix)
    return Project(context, options.lock_for(lock, prefix), generations, env, smoke, ignore_gpu)


@click.command(cls=Command)
@click.argument("requirements", nargs=-1, required=True)
@click.option("-e", "--editable", is_flag=True, help="These are folders to install in place.")
@_change_options
@project_options
def add(requirements: tuple[str, ...], editable: bool, how: _Options, as_json: bool, **place: Any) -> int:
    """Add packages to your file, the lock and the environment.

    On a failure, nothing changes.

    \b
    Examples:
      dsenv add "transformers>=4.50" peft
      dsenv add --group dev pytest
      dsenv add --conda ffmpeg
    """
    section = how.section()

    def edit(editor: Editor) -> None:
        for text in requirements:
            if how.conda:
                editor.add_conda(text)
            else:
                editor.add(text, section, editable=editable)

    return _change(place, edit, how, as_json)


@click.command(cls=Command)
@click.argument("names", nargs=-1, required=True)
@_change_options
@project_options
def remove(names: tuple[str, ...], how: _Options, as_json: bool, **place: Any) -> int:
    """Remove packages from your file, the lock and the environment.

    On a failure, nothing changes.

    \b
    Examples:
      dsenv remove peft
      dsenv remove --group dev pytest
    """
    section = how.section()

    def edit(editor: Editor) -> None:
        for name in dict.fromkeys(names):
            if how.conda:
                editor.remove_conda(name)
            else:
                editor.remove(name, section)

    return _change(place, edit, how, as_json)


def _change(place: dict[str, Any], edit: Callable[[Editor], None], how: _Options, as_json: bool) -> int:
    project = open_project(**place, installs=how.sync and not how.dry_run)
    project = announcing(project, on_stderr=as_json, dry_run=how.dry_run)
    outcome = project.change(edit, dry_run=how.dry_run, install=how.sync, moving=how.change_source)
    status = show_outcome(project, outcome, as_json=as_json, dry_run=how.dry_run)
    if outcome.report and outcome.report.packages_failed:
        again = shlex.join(["dsenv", *sys.argv[1:], "--no-sync"])
        say("hint", f"To search for releases that work: {again} && {fix_command(project, outcome.report)}")
    return status


def show_outcome(project: Project, outcome: ChangeOutcome, *, as_json: bool, dry_run: bool = False) -> int:
    """Print what a change came to, and return the exit status."""
    from dsenv.lock.diff import compare_all

    has_failed = bool(outcome.report and outcome.report.failed)
    if as_json:
        difference = compare_all(outcome.before or outcome.locks, outcome.locks, project.context.table)
        report = outcome.report.to_json() if outcome.report else None
        is_written = not has_failed and not dry_run and bool(outcome.notes or outcome.before != outcome.locks)
        print_json({"written": is_written, "edits": outcome.notes, **asdict(difference), "report": report})
    else:
        print_lines(outcome_lines(outcome, dry_run=dry_run))
    if outcome.report:
        options.remember_prefix(project.lock_file, project.generations)
    return int(has_failed)


def announcing(project: Project, *, on_stderr: bool, dry_run: bool = False) -> Project:
    """Return the project so that it prints what a solve changes, and what that will compile."""
    table = project.context.table

    def announce(before: Locks, locks: Locks) -> None:
        print_lines(render_solved.solved_lines(before, locks, table, lists_all=dry_run), on_stderr=on_stderr)

    return replace(project, announce=announce)


def outcome_lines(outcome: ChangeOutcome, *, dry_run: bool = False) -> Iterator[str]:
    report = outcome.report
    if report and report.repeated and not is_verbose():
        yield "The environment is up to date, and has passed its proof."
    elif report:
        yield from render.report_lines(report)
    if report and report.failed:
        is_of_files = outcome.notes or outcome.before != outcome.locks
        yield "Nothing was changed." if is_of_files else "The environment was left as it was."
    elif dry_run:
        yield from (f"Without --dry-run: {printable(note)}" for note in outcome.notes)
        yield "Nothing was written."
    else:
        yield from map(printable, outcome.notes)


def fix_command(project: Project, report: Report) -> str:
    return options.command("fix", str(project.lock_file), os.path.relpath(project.generations.named), report.env)
