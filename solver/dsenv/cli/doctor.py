"""doctor."""

from __future__ import annotations

import getpass
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dsenv.cli import options, render
from dsenv.cli.machines import TargetOptions, target_options
from dsenv.cli.terminal import Terminal, print_json, printable

if TYPE_CHECKING:
    from dsenv.doctor.diagnosis import Diagnosis
    from dsenv.fetch.site import Site


def _text(diagnosis: Diagnosis) -> Iterator[str]:
    for finding in diagnosis.findings:
        yield from (*render.finding_lines(finding), "")
    if not any(finding.severity != "note" for finding in diagnosis.findings):
        yield "No fault of the toolchain was found."
    if diagnosis.known:
        yield "Known:"
        yield from render.columns([(name, printable(value)) for name, value in diagnosis.known.items()])


def _anonymous(text: str) -> str:
    text = text.replace(str(Path.home()) + "/", "~/") if len(Path.home().parts) > 1 else text
    names = {*re.findall(r"/(?:home\d*|Users|users|u|scratch)/([\w.@-]+)", text), getpass.getuser()} - {"root", "user"}
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.-]){re.escape(name)}(?=[/@\s'\"]|$)", "USER", text)
    key = r"(?:token|secret|passw(?:or)?d|api[_-]?key|access[_-]?key|authorization)[\w-]{0,20}"
    text = re.sub(rf"(?i)({key}[\"']?\s*[=:, ]\s*[\"']?(?:(?:bearer|basic) )?)[^\s\"',]+", r"\1***", text)
    return re.sub(r"\b(?:hf_|ghp_|github_pat_|sk-)[\w-]{16,}", "***", text)


def _markdown(diagnosis: Diagnosis) -> str:
    """Everything from the log stands in one fenced block, which it cannot close."""
    body = _anonymous(click.unstyle("\n".join(_text(diagnosis))))
    fence = "`" * max(3, 1 + max(map(len, re.findall(r"`+", body)), default=0))
    cause = f"`{diagnosis.findings[0].code}`" if diagnosis.has_error else "no fault found"
    return f"### dsenv doctor: {cause}\n\n{fence}text\n{body}\n{fence}"


@click.command()
@click.argument("file", required=False, type=click.Path(allow_dash=True))
@click.option("--python", metavar="EXE", help="Examine this Python's environment. The default is the `python` on PATH.")
@click.option("--build", is_flag=True, help="Also run the smoke build there, in a temporary cache.")
@click.option("--lock", type=click.Path(dir_okay=False, path_type=Path), help="Write a lock for a working twin of it.")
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
    """Name the root cause in a log (FILE, or - for stdin), or in a live environment. It changes nothing.

    \b
    Examples:
      python train.py 2>&1 | dsenv doctor -
      dsenv doctor --python ~/miniconda3/envs/train/bin/python --lock env.lock
    """
    from dsenv import api

    progress = Terminal()
    if lock:
        from dsenv.lock.write import write_lock
        from dsenv.resolve.previous_lock import read_previous_lock

        read_previous_lock(lock, progress)  # refuses to overwrite what is no lock
    diagnosis = api.doctor(
        sys.stdin.buffer if file == "-" else file,
        python=python,
        target=target.resolve(table) if target.given else None,
        build=build,
        table=table,
        progress=progress,
    )
    if as_json:
        print_json(diagnosis.to_json())
    else:
        click.echo(_markdown(diagnosis) if markdown else "\n".join(_text(diagnosis)))
    if lock:
        twin = api.twin(diagnosis, base=lock.resolve().parent, table=table, site=site, progress=progress)
        write_lock(twin, lock)
        click.echo(f"Wrote {lock}: {twin.stack}. Prove it with `dsenv create {lock}`.", err=True)
    return int(diagnosis.has_error)
