"""`data/signatures.toml`, parsed. The head of that file explains the fields."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

from dsenv.doctor.logs.lines import words_of
from dsenv.doctor.logs.patterns import Patterns
from dsenv.table.conditions import Condition, read_condition
from dsenv.table.load import shipped_data
from dsenv.util.schema import Element

# The codes of signatures that name no cause.
SYMPTOM = "symptom"  # any failed build ends in such a line
OUT_OF_MEMORY = "unrelated"
OP_WAS_BUILT = "built"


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

    @property
    def names_a_cause(self) -> bool:
        return self.code not in (SYMPTOM, OUT_OF_MEMORY, OP_WAS_BUILT)


@dataclass(frozen=True)
class CodeDescription:
    means: str
    fix: str


@dataclass(frozen=True)
class KnownPatterns:
    signatures: Patterns[Signature]
    facts: Patterns[int]  # each pattern's rank
    codes: dict[str, CodeDescription]
    advice: re.Pattern[str]
    lone_words: str

    def word_sets(self, more_lone_words: str) -> list[frozenset[bytes]]:
        """Return sets of words. A line is worth a look if it holds all the words of one set."""
        of_patterns = [words for words in (*self.signatures.word_sets, *self.facts.word_sets) if words]
        return of_patterns + [frozenset([word]) for word in words_of(f"{self.lone_words} {more_lone_words}").split()]


@cache
def known_patterns() -> KnownPatterns:
    root = Element(shipped_data("signatures.toml"), "signatures.toml", "bad-table")
    signatures = []
    for row in root["signature"]:
        signature = _read_signature(row)
        signatures += [(pattern, signature) for pattern in row["lines"].texts()]
    return KnownPatterns(
        signatures=Patterns(signatures),
        facts=Patterns((pattern, rank) for rank, pattern in enumerate(root["facts"]["lines"].texts())),
        codes={
            key.text(): CodeDescription(row["means"].text(), row["fix"].text()) for key, row in root["code"].items()
        },
        advice=re.compile(root["facts"]["advice"].text()),
        lone_words=root["facts"]["words"].text(),
    )


def _read_signature(row: Element) -> Signature:
    row.only("code", "lines", "unless", "after", "unless-after", "last", "weak", "yields-to", "when")
    return Signature(
        code=row["code"].text(),
        unless=row["unless"].text(""),
        after=row["after"].text(""),
        unless_after=row["unless-after"].text(""),
        last=row["last"].flag(),
        weak=row["weak"].flag(),
        yields_to=row["yields-to"].text(""),
        when=read_condition(row["when"]),
    )
