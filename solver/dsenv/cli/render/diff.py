"""The difference between two locks, as text and as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsenv.cli.render.text import columns

if TYPE_CHECKING:
    from dsenv.lock.diff import ChangedEntry, Difference

_MOST_ROWS_UNFOLDED = 12
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&@#!$]|:(?=/|\w+:)|(?<=www)\.")


def text_lines(difference: Difference) -> Iterator[str]:
    for headline in difference.headlines:
        yield f"! {one_line(headline)}"
    for title, changes in difference.sections.items():
        yield f"{title}:"
        yield from columns([[one_line(cell) for cell in _row(change)] for change in changes])


def _row(change: ChangedEntry) -> tuple[str, str, str]:
    if not change.old:
        return "+", change.name, change.new
    if not change.new:
        return "-", change.name, change.old
    return "~", change.name, f"{change.old} -> {change.new}"


def markdown_lines(difference: Difference) -> Iterator[str]:
    for headline in difference.headlines:
        yield f"- **{_escaped(headline)}**"
    for title, changes in difference.sections.items():
        table = [f"| {title} | before | after |", "|---|---|---|"]
        table += [
            f"| {_escaped(change.name)} | {_escaped(change.old)} | {_escaped(change.new)} |" for change in changes
        ]
        if len(changes) > _MOST_ROWS_UNFOLDED:
            table = [f"<details><summary>{title}: {len(changes)} changes</summary>", "", *table, "", "</details>"]
        yield ""
        yield from table


def one_line(text: str) -> str:
    """Spell out each character that could start a line, hide or reorder text, or steer the terminal."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )


def _escaped(text: str) -> str:
    """Keep a lock's words from becoming links, images, mentions, tags or table cells."""
    return _MARKDOWN_SYNTAX.sub(lambda found: f"&#{ord(found[0])};", one_line(text))
