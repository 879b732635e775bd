"""The command `doctor`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dsenv.cli import options
from dsenv.cli.help import Command
from dsenv.cli.machines import TargetOptions, target_options
from dsenv.cli.render import diagnosis as render_diagnosis
from dsenv.cli.terminal import Terminal, print_json
from dsenv.errors import InputError

if TYPE_CHECKING:
    from dsenv.fetch.site import Site


@click.command(cls=Command)
@click.argument("file", required=False, type=click.Path(allow_dash=True))
@click.option("--python", metavar="EXE", help="Examine this Python's environment. The default is the `python` on PATH.")
@click.option("--build", is_flag=True, help="Also build DeepSpeed's ops there, in a temporary cache.")
@click.option(
    "--lock", type=click.Path(dir_okay=False, path_type=Path), help="Write a new lock for a working replacement."
)
@click.option("--markdown", is_flag=True, help="Print a report for an issue, without user names or credentials.")
@target_options
@options.site
@options.table
@options.as_json
def doctor(
    file: str | None,
    python: str | None,
    build: bool,
    lock: Path | None,
    markdown: bool,
    target: TargetOptions,
    site: Site,
    table: str | None,
    as_json: bool,
) -> int:
    """Name the root cause in a log, or in any environment.

    FILE is the log, or - for stdin. The doctor changes nothing.

    \b
    Examples:
      python train.py 2>&1 | dsenv doctor -
      dsenv doctor --python ~/miniconda3/envs/train/bin/python --lock new.lock
    """
    from dsenv import api

    progress = Terminal()
    if lock:
        from dsenv.lock.file import LockFile

        file_for_lock = LockFile(lock, progress)
        if file_for_lock.text.strip():
            message = f"{lock} exists, and the doctor replaces no file."
            raise InputError("file-exists", message, "Give --lock a new name, and compare the two with `dsenv diff`.")
    diagnosis = api.doctor(
        sys.stdin.buffer if file == "-" else file,
        python=python,
        target=target.resolve(table) if target.given else None,
        build=build,
        table=table,
        site=site,
        progress=progress,
    )
    if as_json:
        print_json(diagnosis.to_json())
    elif markdown:
        click.echo(render_diagnosis.markdown(diagnosis))
    else:
        click.echo("\n".join(render_diagnosis.text_lines(diagnosis)))
    if lock:
        replacement = api.solve_remedy(diagnosis, base=lock.resolve().parent, table=table, site=site, progress=progress)
        file_for_lock.write({"": replacement})
        click.echo(f"Wrote {lock}: {replacement.stack}. Prove it with `dsenv create {lock}`.", err=True)
    return int(diagnosis.has_error)
