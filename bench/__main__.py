from __future__ import annotations

import os
import re
from pathlib import Path

import click

from bench import commands, creating, daily, proving, reading, solving
from bench.measure import table
from bench.setting import Setting
from dsenv.fetch.settings.load import load_site
from dsenv.util.threads import cores

PARTS = {
    "solve": solving.solve,
    "scale": solving.scale,
    "lists": daily.lists,
    "reading": reading.reading,
    "changes": daily.changes,
    "quick": commands.quick,
    "logs": commands.logs,
    "create": creating.create,
    "proof": proving.proof,
    "fix": proving.fix,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--runs", default=3, show_default=True, help="Runs of each slow measurement.")
# conda-lock finds no wheel for the CUDA libraries of recent torch releases.
@click.option("--pin", "pins", multiple=True, default=["torch==2.5.1"], show_default=True, help="Steers the stack.")
@click.option("--list", "lists", multiple=True, type=Path, help="A requirements file to solve cold, in `lists`.")
@click.option("--work", default="build/bench", show_default=True, type=click.Path(path_type=Path), help="Needs 50 GB.")
def main(parts: tuple[str, ...], runs: int, pins: tuple[str, ...], lists: tuple[Path, ...], work: Path) -> None:
    """Measure PARTS (default: all), and print the table of docs/reference/speed.md."""
    work.mkdir(parents=True, exist_ok=True)
    os.environ["DSENV_CACHE_DIR"] = str(work.resolve() / "cache")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # some images set it
    if cert := load_site().cert:  # micromamba would trust only its own bundle
        os.environ["MAMBA_SSL_VERIFY"] = cert
    setting = Setting(work.resolve(), pins, runs, lists)
    rows = [row for name in parts or PARTS for row in PARTS[name](setting)]
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    click.echo(f"{setting.stack}. {cores()} cores{f' of an {cpu[1]}' if cpu else ''}.")
    click.echo(f"{setting.versions()}.\n\n{table(rows)}")


main()
