"""The commands `pack` and `cache`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dsenv.cli import options
from dsenv.cli.help import Command
from dsenv.cli.render import text as render
from dsenv.cli.terminal import Terminal, print_json, say

if TYPE_CHECKING:
    from dsenv.fetch.cache import CacheEntry
    from dsenv.fetch.site import Site


@click.command(cls=Command)
@options.lock
@options.env
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The bundle to write.")
@click.option("--dsenv/--no-dsenv", "with_dsenv", default=True, help="Put in dsenv and a Python for it (the default).")
@click.option("--built", is_flag=True, help="Also put in the wheels and ops that `create` has compiled here.")
@click.option(
    "--allow-path",
    "allow_paths",
    metavar="DIR",
    multiple=True,
    type=click.Path(),
    help="Pack the lock's folders under DIR, although they lie outside the project. Repeatable.",
)
@options.site
@options.as_json
def pack(
    lock: str,
    env: str | None,
    output: Path,
    with_dsenv: bool,
    built: bool,
    allow_paths: tuple[str, ...],
    site: Site,
    as_json: bool,
) -> None:
    """Write one file that installs a lock where there is no network.

    The file's sha256 is printed.

    \b
    Example:
      dsenv pack -o env.bundle
    and on the other machine, which needs no Python:
      tar -xOf env.bundle dsenv.tar | tar -x
      dsenv-bundled/dsenv create --from env.bundle
    """
    from dsenv import api

    sha256 = api.pack(
        lock,
        output,
        env=env,
        with_dsenv=with_dsenv,
        built=built,
        allow_paths=allow_paths,
        site=site,
        progress=Terminal(),
    )
    if as_json:
        print_json({"bundle": str(output), "bytes": output.stat().st_size, "sha256": sha256})
    else:
        click.echo(f"{sha256}  {output}")
    program = f"tar -xOf {output.name} dsenv.tar | tar -x && dsenv-bundled/dsenv" if with_dsenv else "dsenv"
    say("hint", f"It has {_size(output.stat().st_size)}. On the other machine: {program} create --from {output.name}")


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _totals(entries: Sequence[CacheEntry]) -> dict[str, dict[str, int]]:
    from dsenv.fetch.cache import SECTIONS

    totals: dict[str, dict[str, int]] = {section: {"entries": 0, "bytes": 0, "shared": 0} for section in SECTIONS}
    for entry in entries:
        totals[entry.section]["entries"] += 1
        totals[entry.section]["bytes"] += entry.own
        totals[entry.section]["shared"] += entry.shared
    return totals


@click.group(invoke_without_command=True)
@options.as_json
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """Show what the cache holds, or prune it.

    \b
    Examples:
      dsenv cache
      dsenv cache prune --all --keep env.lock
    """
    if context.invoked_subcommand:
        return
    from dsenv.fetch.cache import entries
    from dsenv.util.files import cache_dir

    totals = _totals(entries())
    if as_json:
        print_json({"path": str(cache_dir()), "parts": totals})
        return
    rows = [("", "entries", "only here", "also in environments")]
    for section, sums in totals.items():
        rows.append((section, str(sums["entries"]), _size(sums["bytes"]), _size(sums["shared"])))
    click.echo(cache_dir())
    click.echo("\n".join(render.columns(rows)))


@cache.command()
@click.option(
    "--days", default=30.0, show_default=True, type=click.FloatRange(0), help="Remove what was not used for so long."
)
@click.option("--all", "everything", is_flag=True, help="Remove everything. Environments keep working.")
@click.option(
    "--keep", multiple=True, type=click.Path(), metavar="LOCK", help="Keep this lock's downloads. Repeatable."
)
@options.as_json
def prune(days: float, everything: bool, keep: tuple[str, ...], as_json: bool) -> None:
    """Remove what has not been used lately. It waits for a running create."""
    from dsenv.fetch.cache import prune
    from dsenv.fetch.git import cache_name
    from dsenv.lock.format.read import read_locks
    from dsenv.lock.locate import downloaded_files

    locks = [lock for path in keep for lock in read_locks(path).values()]
    kept = {file.sha256 for lock in locks for file in downloaded_files(lock)}
    kept |= {cache_name(entry.git) for lock in locks for entry in lock.direct if entry.git}
    gone = prune(None if everything else days, kept, Terminal())
    if as_json:
        print_json({"removed": _totals(gone)})
    else:
        click.echo(f"Removed {len(gone)} entries, which freed {_size(sum(entry.own for entry in gone))}.")
