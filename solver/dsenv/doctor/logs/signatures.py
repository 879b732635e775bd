"""`signatures.toml`, parsed. Patterns are compiled only when a line holds their word."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

from dsenv.doctor.logs.lines import Line, words_of
from dsenv.table.conditions import Condition, read_condition
from dsenv.table.load import read_data
from dsenv.util.files import data_file
from dsenv.util.schema import Element

T = TypeVar("T")
_compiled = cache(re.compile)


@dataclass(frozen=True, eq=False)
class Signature:
    code: str
    unless: str
    after: str
    unless_after: str
    last: bool
    weak: bool
    yields_to: str
    when: Condition


def whole_words(pattern: str) -> frozenset[bytes]:
    """The whole words that every match holds."""
    text = re.sub(r"\\[+]", "\0", pattern)
    text = re.sub(r"\\[^\w]", " ", text)  # escaped punctuation ends a word, as it does in a line
    text = re.sub(r"\\d(?:[+*]|\{[\d,]+\})?", "", text)  # digits are dropped from a line's words
    text = re.sub(r"\[[^\]]*\]|\\\w|\.", "~", text)
    # A group that ends in a space, or starts with one, leaves its neighbour whole.
    while (simpler := re.sub(r"\((?:\?[:!=]|\?P<\w+>)?([^()]*)\)(\??)", _group, text)) != text:
        text = simpler
    text = re.sub(r".(?:[?*]|\{[\d,]+\})|[+]", "~", text).replace("\0", "+")
    *words, ending = re.split(r"[^a-z0-9+~:]|(?<=:)", text)  # a pattern may end inside a word
    words = [word for word in words if word.strip(":0123456789") and "~" not in word] or [ending] * ("~" not in ending)
    return frozenset(words_of(" ".join(words)).split())


def _group(found: re.Match[str]) -> str:
    options = found[1].split("|")
    before = " " if all(option.startswith(" ") for option in options) and not found[2] else ""
    after = " " if all(option.endswith(" ") for option in options) and found.string[found.start() - 1] in " ^" else ""
    return f"{before}~{after}"


class Patterns(Generic[T]):
    """Patterns, each with a value, looked up by the words of a line."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self.words: list[frozenset[bytes]] = []
        self.by_word: dict[bytes, list[tuple[int, str, T]]] = defaultdict(list)
        for rank, (pattern, value) in enumerate(entries):
            self.words.append(whole_words(pattern))
            self.by_word[max(sorted(self.words[-1]), key=len, default=b"")].append((rank, pattern, value))

    def matches(self, line: Line) -> Iterator[tuple[T, re.Match[str]]]:
        """In the order of the file. A pattern without a word is tried on every line that is looked at."""
        entries = (entry for word in (b"", *line.words) for entry in self.by_word.get(word, ()))
        for _, pattern, value in sorted(entries, key=lambda entry: entry[0]):
            if found := _compiled(pattern).search(line.folded):
                yield value, found


@dataclass(frozen=True)
class Knowledge:
    signatures: Patterns[Signature]
    facts: Patterns[int]  # each pattern's rank
    codes: dict[str, tuple[str, str]]  # what it means, and its fix
    advice: re.Pattern[str]
    lone_words: str

    def wanted(self, more: str) -> list[frozenset[bytes]]:
        """A line is worth a look if it holds all the words of one of these sets."""
        lone = (frozenset([word]) for word in words_of(f"{self.lone_words} {more}").split())
        return [*filter(None, (*self.signatures.words, *self.facts.words)), *lone]


@cache
def knowledge() -> Knowledge:
    root = Element(read_data(data_file("signatures.toml")), "signatures.toml", "bad-table")
    entries = []
    for row in root["signature"]:
        row.only("code", "lines", "unless", "after", "unless-after", "last", "weak", "yields-to", "when")
        flags = row["last"].flag(), row["weak"].flag(), row["yields-to"].text("")
        signature = Signature(
            row["code"].text(),
            row["unless"].text(""),
            row["after"].text(""),
            row["unless-after"].text(""),
            *flags,
            read_condition(row["when"]),
        )
        entries += [(pattern, signature) for pattern in row["lines"].texts()]
    signatures = Patterns(entries)
    facts = Patterns((pattern, rank) for rank, pattern in enumerate(root["facts"]["lines"].texts()))
    return Knowledge(
        signatures,
        facts,
        {key.text(): (row["means"].text(), row["fix"].text()) for key, row in root["code"].items()},
        re.compile(root["facts"]["advice"].text()),
        root["facts"]["words"].text(),
    )
