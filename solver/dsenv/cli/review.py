"""The commands `check`, `diff` and `export`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dsenv.cli import options, render_diff
from dsenv.cli.machines import TargetOptions, target_options
from dsenv.cli.terminal import Terminal, print_json, printable, say
from dsenv.export import FORMATS

if TYPE_CHECKING:
    from dsenv.fetch.site import Site


@click.command()
@options.lock
@target_options
@options.table
@options.as_json
def check(lock: str, target: TargetOptions, table: str | None, as_json: bool) -> int:
    """Is LOCK whole, in step with its inputs, and consistent with the table? Offline.

    With a target, it must also fit those machines. Without one, no GPU is looked for.

    \b
    Examples:
      dsenv check
      dsenv check envs/train.lock --gpu auto
    """
    from dsenv import api
    from dsenv.lock.read import read_lock

    machines = target.resolve(table, read_lock(lock).target) if target.given else None
    problems = api.check(lock, machines, table=table)
    if as_json:
        print_json({"ok": not problems, "problems": [asdict(problem) for problem in problems]})
    elif problems:
        click.echo("\n".join(f"{problem.code}: {printable(problem.message)}" for problem in problems))
        advice = "Solve again, naming every machine that it must fit" if machines else "Solve again"
        say("hint", f"{advice}: dsenv solve -o {lock}")
    else:
        ending = ", and fits." if machines else "."
        click.echo(f"{lock} is whole, in step with its inputs and consistent with the table{ending}")
    return int(bool(problems))


@click.command()
@click.argument("old", type=click.Path())
@click.argument("new", type=click.Path())
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@options.table
@options.as_json
def diff(old: str, new: str, markdown: bool, table: str | None, as_json: bool) -> None:
    """Show what changed from the lock OLD to NEW, most important first.

    \b
    Example:
      dsenv diff <(git show main:env.lock) env.lock --markdown
    """
    from dsenv.lock.diff import compare
    from dsenv.lock.read import read_lock
    from dsenv.table.load import load_table

    difference = compare(read_lock(old), read_lock(new), load_table(table))
    if as_json:
        print_json({"changed": bool(difference)} | asdict(difference))
        return
    lines = render_diff.markdown_lines(difference) if markdown else render_diff.text_lines(difference)
    click.echo(printable("\n".join(lines).lstrip("\n")) or "No changes.")


@click.command()
@options.lock
@click.option("-f", "--format", "name", type=click.Choice(list(FORMATS)), required=True)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here, not to stdout.")
@options.site
def export(lock: str, name: str, output: Path | None, site: Site) -> None:
    """Write LOCK in another tool's format, with this site's addresses and no credentials.

    \b
    Examples:
      dsenv export --format conda-lock -o conda-lock.yml
      dsenv export --format dockerfile -o Dockerfile
    """
    from dsenv import api
    from dsenv.util.files import write_atomically

    if output and output.resolve() == Path(lock).resolve():
        raise click.UsageError(f"-o {output} would overwrite the lock itself.")
    text = api.export(lock, name, site=site, progress=Terminal())
    if output:
        write_atomically(output, text)
    else:
        click.echo(text, nl=False)
