"""`python -m tools.upkeep`, run from the root of a checkout."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path

import click

from dsenv.cli.errors import run_guarded
from dsenv.cli.terminal import Terminal
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site
from dsenv.metadata.releases import ReleaseReader
from dsenv.table.load import FILES, load_table, parse_table, read_data
from dsenv.util.files import write_atomically
from tools.upkeep.arithmetic import run_sweep
from tools.upkeep.matrix import run_matrix
from tools.upkeep.page import builds_page
from tools.upkeep.refresh import refresh as refresh_table

_PATH = click.Path(path_type=Path)


@click.group()
def upkeep() -> None:
    """Keep the table true."""


@upkeep.command()
@click.option("--table", type=_PATH, default="data/compat.toml", show_default=True)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if anything would change.")
@click.option("--only-new", is_flag=True, help="Read only the releases that the table lacks.")
def refresh(table: Path, check: bool, only_new: bool) -> int:
    """Read torch, DeepSpeed, nvcc and the extensions from the registries into the table, and print the diff."""
    diff = refresh_table(
        table, ReleaseReader(DownloadCache(load_site())), Terminal(), write=not check, only_new=only_new
    )
    click.echo(diff, nl=False)
    click.echo("Review the diff, then run `make matrix`." if diff else "The table is current.", err=True)
    return int(check and bool(diff))


@upkeep.command()
@click.argument("names", nargs=-1)
@click.option("--data", type=_PATH, default="data", show_default=True)
@click.option("--page", type=_PATH, default="docs/reference/builds.md", show_default=True)
@click.option("--work", type=_PATH, default="build/matrix", show_default=True, help="Needs about 25 GB.")
@click.option("--since", type=click.DateTime(["%Y-%m-%d"]), help="Also build again what was recorded before this day.")
def matrix(names: tuple[str, ...], data: Path, page: Path, work: Path, since: datetime | None) -> int:
    """Build the entries of matrix.toml that have no result yet, or those that match the patterns NAMES."""
    table = parse_table({key: rows for name in FILES for key, rows in read_data(data / name).items()}, "compat.toml")
    try:
        return int(bool(run_matrix(data, table, work.resolve(), names, Terminal(), f"{since:%F}" if since else "")))
    finally:
        write_atomically(page, builds_page(read_data(data / "builds.toml")))


@upkeep.command()
@click.argument("releases", nargs=-1)
@click.option("--file", type=_PATH, default="tools/upkeep/arithmetic.toml", show_default=True)
@click.option("--work", type=_PATH, default="build/arithmetic", show_default=True, help="Needs about 20 GB.")
def arithmetic(releases: tuple[str, ...], file: Path, work: Path) -> None:
    """Compare with plain PyTorch each DeepSpeed that has no result yet, or those that match the patterns RELEASES."""
    run_sweep(file, load_table(), work.resolve(), releases, Terminal())


run_guarded(upkeep, "python -m tools.upkeep")
