"""`python -m tools.projects`, run from the root of a checkout."""

from __future__ import annotations

import fnmatch
from pathlib import Path

import click
import tomli_w

from dsenv.cli.errors import run_guarded
from dsenv.table.load import FORMAT, read_data
from dsenv.util.files import write_atomically
from tools.projects.page import outcomes_page
from tools.projects.trial import try_project

_HERE = Path(__file__).parent
_PATH = click.Path(path_type=Path)
_HEADER = "# Written by `make projects` from real runs. Do not edit.\n"


@click.command()
@click.argument("names", nargs=-1)
@click.option("--page", type=_PATH, default="docs/reference/projects.md", show_default=True)
@click.option("--work", type=_PATH, default="build/projects", show_default=True, help="Keeps each lock and log.")
def projects(names: tuple[str, ...], page: Path, work: Path) -> int:
    """Try every project of projects.toml, or those that match the patterns NAMES. Exit with 1 after a false pass."""
    listed = read_data(_HERE / "projects.toml")["project"]
    passed_falsely = False
    for name, project in listed.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in names or ["*"]):
            continue
        click.echo(f"==== {name}", err=True)
        outcome = try_project(project, work.resolve() / name)
        click.echo(outcome, err=True)
        passed_falsely |= outcome["second-opinion"].startswith("failed")
        known = read_data(_HERE / "outcomes.toml").get("outcome", {}) | {name: outcome}
        outcomes = {name: known[name] for name in listed if name in known}
        write_atomically(_HERE / "outcomes.toml", _HEADER + tomli_w.dumps({"format": FORMAT, "outcome": outcomes}))
        write_atomically(page, outcomes_page(listed, outcomes))
    return int(passed_falsely)


run_guarded(projects, "python -m tools.projects")
