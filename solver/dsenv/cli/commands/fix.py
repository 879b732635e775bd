"""The command `fix`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from dsenv.cli import options
from dsenv.cli.help import Command
from dsenv.cli.render import text as render
from dsenv.cli.render.solved import change_lines
from dsenv.cli.terminal import Terminal, print_json, printable

if TYPE_CHECKING:
    from dsenv.fetch.site import Site
    from dsenv.repair.fix import Repair


class _WithCommand(Command):
    """What follows `--` is the user's command, and never the lock."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(context, args[:at])
        context.params["command"] = args[at + 1 :]
        return rest

    def collect_usage_pieces(self, context: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(context), "[-- COMMAND]"]


@click.command(cls=_WithCommand)
@options.lock
@options.prefix
@options.env
@click.option("--dry-run", is_flag=True, help="Search and prove, print the changes, and write nothing.")
@click.option(
    "--minutes",
    type=click.FloatRange(min=0, min_open=True),
    default=20,
    show_default=True,
    metavar="N",
    help="Start no trial after this long.",
)
@options.ignore_gpu
@options.cuda_home_here
@options.site
@options.table
@options.as_json
def fix(
    lock: str,
    prefix: str,
    env: str | None,
    dry_run: bool,
    minutes: float,
    ignore_gpu: bool,
    cuda_home: str | None,
    site: Site,
    table: str | None,
    as_json: bool,
    command: list[str],
) -> int:
    """Search for releases with which a failing proof passes.

    The smallest change is written to LOCK (default env.lock). A COMMAND of yours must then pass too. Your own pins
    never move. If no change is found, the lock and the environment stay as they are.

    \b
    Examples:
      dsenv fix
      dsenv fix -- python train.py --max_steps 2
      dsenv fix envs/h100.lock -p /scratch/me/train --dry-run
    """
    from dsenv import api

    repair = api.fix(
        lock,
        prefix,
        env=env,
        command=command,
        dry_run=dry_run,
        minutes=minutes,
        ignore_gpu=ignore_gpu,
        cuda_home=cuda_home,
        table=table,
        site=site,
        progress=Terminal(),
    )
    if as_json:
        print_json(repair.to_json())
    else:
        click.echo("\n".join(_success_lines(repair, lock, table, dry_run) if repair.passed else _failure_lines(repair)))
    return 0 if repair.passed else 1


def _success_lines(repair: Repair, lock: str, table: str | None, dry_run: bool) -> Iterator[str]:
    from dsenv.table.load import load_table

    assert repair.report
    yield from render.report_lines(repair.report)
    if repair.lock is repair.before:
        yield f"{lock} passes as it is, so there is nothing to fix."
        return
    yield f"Tried: {'; '.join(repair.tried)}."
    yield from change_lines({"": repair.before}, {"": repair.lock}, load_table(table))
    yield "This change passes. Nothing was written." if dry_run else f"{lock} and the environment now have this change."


def _failure_lines(repair: Repair) -> Iterator[str]:
    if repair.report and repair.report.failed_output:
        yield from render.report_lines(repair.report)
    summary, _, error = printable(repair.obstacle).partition("\n")
    yield summary
    if error:
        yield f"  | {error}"
    if repair.tried:
        yield f"Tried: {'; '.join(repair.tried)}."
    if repair.pins:
        pins = " and ".join(repair.pins)
        yield f"dsenv never moves your own {pins}, which may be the obstacle. Loosen that, and solve again."
    yield "The lock and the environment are as they were."
