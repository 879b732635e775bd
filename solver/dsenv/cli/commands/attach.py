"""The commands `attach` and `detach`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

import click

from dsenv.cli import options
from dsenv.cli.help import Command
from dsenv.cli.machines import TargetOptions, target_options
from dsenv.cli.render import text as render
from dsenv.cli.terminal import Terminal, print_json, say

if TYPE_CHECKING:
    from dsenv.fetch.site import Site

_python = click.option("--python", metavar="EXE", default="python", help="The environment's Python (the one on PATH).")


@click.command(cls=Command)
@_python
@click.option("-p", "--prefix", metavar="DIR", help="Put the toolchain here, and not into the environment's folder.")
@options.smoke
@target_options
@options.site
@options.table
@options.as_json
def attach(
    python: str, prefix: str | None, smoke: bool, target: TargetOptions, site: Site, table: str | None, as_json: bool
) -> int:
    """Give your venv or conda environment an nvcc and a g++ that fit.

    DeepSpeed's ops are then built there, as a proof. No package is touched.

    \b
    Examples:
      dsenv attach --python ~/miniconda3/envs/train/bin/python
      dsenv attach --python .venv/bin/python --gpu h100
    """
    from dsenv import api

    machines = target.resolve(table)
    report = api.attach(python, machines, prefix=prefix, smoke=smoke, table=table, site=site, progress=Terminal())
    if as_json:
        print_json(report.to_json())
    else:
        click.echo("\n".join(render.report_lines(report)))
    if not report.failed:
        undo = shlex.join(["dsenv", "detach", "--python", python])
        say("hint", f"Start that Python as before, and restart any notebook's kernel. `{undo}` takes it back.")
    return int(report.failed)


@click.command(cls=Command)
@_python
@options.as_json
def detach(python: str, as_json: bool) -> None:
    """Take away what `attach` gave an environment.

    \b
    Example:
      dsenv detach --python .venv/bin/python
    """
    from dsenv import api

    folder = api.detach(python)
    if as_json:
        print_json({"removed": str(folder) if folder else None})
    else:
        click.echo(f"Removed {folder}. The environment is as it was." if folder else "Nothing is attached there.")
