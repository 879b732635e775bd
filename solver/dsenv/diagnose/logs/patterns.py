"""Regular expressions that are looked up by the words of a line, and compiled only when a line holds their word."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Generic, TypeVar

from dsenv.util.log_lines import Line, words_of

T = TypeVar("T")
_compiled = cache(re.compile)
_UNKNOWN = "~"  # stands for text that varies, which makes the word around it unusable
_INNERMOST_GROUP = re.compile(r"\((?:\?[:!=]|\?P<\w+>)?([^()]*)\)(\??)")


class Patterns(Generic[T]):
    """Patterns, each with a value."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self.entries = list(entries)
        self.word_sets = [whole_words(pattern) for pattern, _ in self.entries]
        self._positions: dict[bytes, list[int]] = defaultdict(list)  # by the pattern's longest word
        for position, words in enumerate(self.word_sets):
            self._positions[max(sorted(words), key=len, default=b"")].append(position)

    def matches(self, line: Line) -> Iterator[tuple[T, re.Match[str]]]:
        """Yield the value and the match of each pattern that matches, in order. One without a word is always tried."""
        positions = [position for word in (b"", *line.words) for position in self._positions.get(word, ())]
        for position in sorted(positions):
            pattern, value = self.entries[position]
            if found := _compiled(pattern).search(line.folded):
                yield value, found


def whole_words(pattern: str) -> frozenset[bytes]:
    """Return the whole words that every match of `pattern` holds."""
    *pieces, ending = re.split(r"[^a-z0-9+~:]|(?<=:)", _literal_text(pattern))
    words = [piece for piece in pieces if piece.strip(":0123456789") and _UNKNOWN not in piece]
    if not words and _UNKNOWN not in ending:  # a pattern may end inside a word, so that is only a last resort
        words = [ending]
    return frozenset(words_of(" ".join(words)).split())


def _literal_text(pattern: str) -> str:
    """Return the pattern with everything that can vary replaced by _UNKNOWN."""
    text = re.sub(r"\\[+]", "\0", pattern)  # a literal plus, set aside
    text = re.sub(r"\\[^\w]", " ", text)  # escaped punctuation ends a word, as it does in a line
    text = re.sub(r"\\d(?:[+*]|\{[\d,]+\})?", "", text)  # digits are dropped from a line's words
    text = re.sub(r"\[[^\]]*\]|\\\w|\.", _UNKNOWN, text)
    while _INNERMOST_GROUP.search(text):
        text = _INNERMOST_GROUP.sub(_without_group, text)
    text = re.sub(r".(?:[?*]|\{[\d,]+\})|[+]", _UNKNOWN, text)
    return text.replace("\0", "+")


def _without_group(group: re.Match[str]) -> str:
    """A group whose every choice starts or ends with a space leaves the neighbouring word whole."""
    choices = group[1].split("|")
    is_optional = bool(group[2])
    starts_a_word = group.string[group.start() - 1] in " ^"
    before = " " if not is_optional and all(choice.startswith(" ") for choice in choices) else ""
    after = " " if starts_a_word and all(choice.endswith(" ") for choice in choices) else ""
    return before + _UNKNOWN + after
