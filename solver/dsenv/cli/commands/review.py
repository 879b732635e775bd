"""The commands `check`, `diff` and `export`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dsenv.cli import options
from dsenv.cli.help import Command
from dsenv.cli.machines import TargetOptions, target_options
from dsenv.cli.render import diff as render_diff
from dsenv.cli.render.diff import one_line
from dsenv.cli.terminal import Terminal, print_json, printable, say
from dsenv.exporters import FORMATS

if TYPE_CHECKING:
    from dsenv.fetch.site import Site
    from dsenv.lock.faults import KnownFault


@click.command(cls=Command)
@options.lock
@options.env
@target_options
@click.option("--online", is_flag=True, help="Also confirm each hash and dependency list with the registries.")
@options.site
@options.table
@options.as_json
def check(
    lock: str, env: str | None, target: TargetOptions, online: bool, site: Site, table: str | None, as_json: bool
) -> int:
    """Check that a lock is whole, and in step with its inputs.

    LOCK (default env.lock) must also be true to its files and to the table.

    With a target, it must also fit those machines. Without one, no GPU is looked for. Only --online uses the network.

    \b
    Examples:
      dsenv check
      dsenv check --online
      dsenv check envs/train.lock --gpu auto
    """
    from dsenv import api
    from dsenv.lock.check.manifest import command_to_add
    from dsenv.lock.format.read import read_lock

    own = read_lock(lock, env=env).target if target.given and not target.names_machines else None
    machines = target.resolve(table, own) if target.given else None
    problems = api.check(lock, machines, env=env, online=online, table=table, site=site, progress=Terminal())
    faults = _standing_faults(lock, env, table)
    if as_json:
        print_json({"ok": not problems, "problems": list(map(asdict, problems)), "faults": list(map(asdict, faults))})
        return int(bool(problems))
    for fault in faults:
        kind = "accepted" if fault.is_accepted else "known fault"
        click.echo(f"{kind}: {printable(one_line(fault.message))} (the rule {fault.rule})")
    if problems:
        click.echo("\n".join(f"{problem.code}: {printable(one_line(problem.message))}" for problem in problems))
        solve = shlex.join(["dsenv", "solve", "-o", lock])
        if all(problem.code == "unknown" for problem in problems):
            say("hint", "Upgrade dsenv, add the row with --table FILE, or have it read from the package with --online.")
        elif not machines or any(problem.code != "unfit" for problem in problems):
            say("hint", f"Solve again: {solve}")
        elif target.names_machines:
            say(
                "hint",
                f"Add an environment for these machines: {command_to_add(lock, 'other', shlex.join(target.words))}",
            )
        else:
            say("hint", f"Solve for that: {solve} {shlex.join([*(['--env', env] if env else []), *target.words])}")
    else:
        ending = ", and fits." if machines else "."
        click.echo(f"{lock} is whole, in step with its inputs and consistent with the table{ending}")
        if online:
            click.echo("The registries confirm its hashes and dependency lists.")
    return int(bool(problems))


def _standing_faults(lock: str, env: str | None, table: str | None) -> list[KnownFault]:
    """Return the known faults that `solve` lets through."""
    from dsenv.lock.faults import known_faults
    from dsenv.lock.format.read import read_locks
    from dsenv.table.load import load_table

    locks = [other for name, other in read_locks(lock).items() if env in (None, name)]
    faults = [fault for other in locks for fault in known_faults(other, Path(lock).resolve().parent, load_table(table))]
    return [fault for fault in dict.fromkeys(faults) if not fault.is_refused]


@click.command(cls=Command)
@click.argument("old", type=click.Path())
@click.argument("new", type=click.Path())
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@options.env
@options.table
@options.as_json
def diff(old: str, new: str, markdown: bool, env: str | None, table: str | None, as_json: bool) -> None:
    """Show what changed between two locks, most important first.

    \b
    Example:
      dsenv diff <(git show main:env.lock) env.lock --markdown
    """
    from dsenv.lock.diff import compare_all
    from dsenv.lock.format.read import named_lock, read_locks
    from dsenv.table.load import load_table

    before, after = read_locks(old), read_locks(new)
    if env:
        before = {"": before.get("") or named_lock(before, env, old)}
        after = {"": named_lock(after, env, new)}
    difference = compare_all(before, after, load_table(table))
    if as_json:
        print_json({"changed": bool(difference)} | asdict(difference))
        return
    lines = render_diff.markdown_lines(difference) if markdown else render_diff.text_lines(difference)
    click.echo("\n".join(lines).lstrip("\n") or "No changes.")


@click.command(cls=Command)
@options.lock
@options.env
@click.option("-f", "--format", "name", type=click.Choice(list(FORMATS)), required=True)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here, not to stdout.")
@click.option(
    "--include",
    metavar="PATH",
    multiple=True,
    type=click.Path(exists=True),
    help="A file or folder for the image that git does not track. Repeatable.",
)
@click.option("--base-image", metavar="IMAGE", default="", help="The image that a container recipe starts from.")
@options.site
def export(
    lock: str, env: str | None, name: str, output: Path | None, base_image: str, include: tuple[str, ...], site: Site
) -> None:
    """Write a lock in another tool's format, or as a container recipe.

    It gets this site's addresses, and no credentials.

    \b
    Examples:
      dsenv export --format conda-lock -o conda-lock.yml
      dsenv export --format dockerfile -o Dockerfile
    """
    from dsenv import api

    if output and output.resolve() == Path(lock).resolve():
        raise click.UsageError(f"-o {output} would overwrite the lock itself.")
    text = api.export(
        lock, name, env=env, output=output, base_image=base_image, include=include, site=site, progress=Terminal()
    )
    if not output:
        click.echo(text, nl=False)
