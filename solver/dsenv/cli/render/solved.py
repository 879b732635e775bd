"""What a solve has found, and what it changes, as text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dsenv.cli.render import diff as render_diff
from dsenv.cli.render import text as render
from dsenv.cli.render.builds import build_lines, ops_line
from dsenv.cli.terminal import is_verbose, printable

if TYPE_CHECKING:
    from dsenv.lock.model import Locks
    from dsenv.table.model import Table


def solved_lines(before: Locks, locks: Locks, table: Table, *, lists_all: bool = False) -> Iterator[str]:
    """Tell of a first lock's stack, and of what changes in a later one. `lists_all` adds a first one's packages."""
    if not before or is_verbose():
        yield from _stack_lines(locks, table)
    if before or lists_all:
        yield from change_lines(before, locks, table)
    known = set() if is_verbose() else set(_build_lines(before, table))
    yield from (line for line in dict.fromkeys(_build_lines(locks, table)) if line not in known)


def _stack_lines(locks: Locks, table: Table) -> Iterator[str]:
    from dsenv.resolve.environments import differing
    from dsenv.util.text import short_list

    for name, lock in locks.items():
        if len(locks) > 1:
            yield f"[{name}]"
        if is_verbose():
            yield from render.stack_lines(lock.stack)
            yield ops_line(table, lock.stack)
        else:
            yield from render.brief_stack_lines(lock.stack)
    if apart := sorted(differing(locks.values()), key=lambda name: (name not in ("torch", "python"), name)):
        yield f"The environments differ in {short_list(apart)}. `dsenv why {apart[0]} --env NAME` tells why."


def _build_lines(locks: Locks, table: Table) -> Iterator[str]:
    from dsenv.lock.model import planned_builds

    for lock in locks.values():
        native = {package.name: package.links.native for package in lock.python_packages if package.links.native}
        yield from build_lines(table, planned_builds(lock), native)


def change_lines(before: Locks, locks: Locks, table: Table) -> Iterator[str]:
    """Yield what `dsenv diff` shows, without what merely follows from it. Without a lock before, all is new."""
    from dsenv.lock.choose import DEFAULT
    from dsenv.lock.diff import Difference, compare_all

    first = next(iter(locks.values()))
    empty = {name: replace(first, conda=(), pypi=(), direct=(), recipes=()) for name in locks}
    if "" in before and len(locks) > 1:
        before = {DEFAULT if DEFAULT in locks else next(iter(locks)): before[""]}
    added = [name for name in locks if name not in before] if before and locks.keys() & before.keys() else []
    difference = compare_all(before or empty, {name: locks[name] for name in locks if name not in added}, table)
    sections = {
        title: tuple(change for change in changes if change.name != "content of the files")
        for title, changes in difference.sections.items()
        if not title.endswith(("links", "details"))
    }
    headlines = (*(f"adds the environment {name}" for name in added), *difference.headlines)
    shown = Difference(headlines, {title: changes for title, changes in sections.items() if changes})
    yield from map(printable, render_diff.text_lines(shown))
    if not shown:
        yield "No package changes."


def summary(locks: Locks, output: Path | None) -> str:
    conda = {file for lock in locks.values() for file in lock.conda}
    pypi = {package for lock in locks.values() for package in lock.python_packages}
    environments = f" for {len(locks)} environments" if len(locks) > 1 else ""
    return f"Locked {len(conda)} conda and {len(pypi)} PyPI packages{environments}{f' in {output}' if output else ''}."
