"""Note an edit so that it can be undone, also after the user has changed other lines of the file."""

from __future__ import annotations

import difflib
from dataclasses import dataclass

from dsenv.util.files import text_digest


@dataclass(frozen=True)
class Hunk:
    """It holds only the lines that changed. Their neighbours may have a password in them."""

    at: int  # the line of the edited text at which it starts
    above: str  # a hash of the line before that
    old: list[str]
    new: list[str]


def hunks_between(old: str, new: str) -> list[Hunk]:
    before, after = old.split("\n"), new.split("\n")
    return [
        Hunk(start, _hash_above(after, start), before[old_start:old_end], after[start:end])
        for kind, old_start, old_end, start, end in difflib.SequenceMatcher(None, before, after, False).get_opcodes()
        if kind != "equal"
    ]


def undone(text: str, hunks: list[Hunk]) -> str | None:
    """Return the text without the edit, or None if the edited lines are no longer there."""
    lines = text.split("\n")
    for hunk in reversed(hunks):
        places = [at for at in range(len(lines) + 1) if lines[at : at + len(hunk.new)] == hunk.new]
        anchored = [at for at in places if _hash_above(lines, at) == hunk.above]
        if not anchored and len(places) != 1:
            return None
        at = min(anchored or places, key=lambda place: abs(place - hunk.at))
        lines[at : at + len(hunk.new)] = hunk.old
    return "\n".join(lines)


def _hash_above(lines: list[str], at: int) -> str:
    return text_digest(lines[at - 1])[:8] if at else ""
