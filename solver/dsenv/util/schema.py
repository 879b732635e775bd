"""Typed access to parsed TOML, YAML and JSON, with the path of the key in every error."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from dsenv.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    """One value of a document. A missing key gives a node whose value is None."""

    value: object
    origin: str
    code: str
    path: str = ""

    def fail(self, problem: str, hint: str = "") -> NoReturn:
        where = f"{self.origin}: {self.path}" if self.path else self.origin
        raise InputError(self.code, f"{where}: {problem}.", hint)

    def _expect(self, kind: type[T], words: str) -> T:
        if self.value is None:
            self.fail("is missing")
        if not isinstance(self.value, kind) or (kind is int and isinstance(self.value, bool)):
            self.fail(f"must be {words}, not {str(self.value)[:60]!r}")
        return self.value

    def _child(self, key: str, value: object) -> Node:
        step = key if re.fullmatch(r"[\w-]+", key) else f'"{key}"'
        return Node(value, self.origin, self.code, f"{self.path}.{step}" if self.path else step)

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> Node:
        return self._child(key, self._expect(dict, "a mapping").get(key) if self else None)

    def __iter__(self) -> Iterator[Node]:
        """The entries of a list; none if it is missing."""
        for position, value in enumerate(self._expect(list, "a list") if self else ()):
            yield Node(value, self.origin, self.code, f"{self.path}[{position}]")

    def items(self) -> list[tuple[Node, Node]]:
        """The keys and values of a mapping, both as nodes; none if it is missing."""
        pairs = self._expect(dict, "a mapping").items() if self else ()
        return [(self._child(str(key), key), self._child(str(key), value)) for key, value in pairs]

    def only(self, *known: str) -> Node:
        """Refuse other keys: a misspelt one would otherwise be ignored."""
        for key, _ in self.items():
            if key.value not in known:
                key.fail("is not a known key", f"Known here: {', '.join(known)}.")
        return self

    def text(self, default: str | None = None) -> str:
        if not self and default is not None:
            return default
        return str(self._expect(str, "a string in quotes"))

    def texts(self) -> tuple[str, ...]:
        return tuple(entry.text() for entry in self)

    def integer(self) -> int:
        if isinstance(self.value, str) and re.fullmatch(r"[0-9]{1,18}", self.value):  # YAML scalars stay strings
            return int(self.value)
        return self._expect(int, "a whole number")

    def flag(self, default: bool = False) -> bool:
        if self.value in ("true", "false"):
            return self.value == "true"
        return self._expect(bool, "true or false") if self else default

    def choice(self, choices: Collection[str]) -> str:
        if self.text() not in choices:
            self.fail(f"{self.value!r} is not one of {', '.join(choices)}")
        return self.text()

    def matching(self, pattern: str, words: str) -> str:
        if not re.fullmatch(pattern, self.text(), re.ASCII):
            self.fail(f"{self.text()[:80]!r} is not {words}")
        return self.text()

    def parse(self, parser: Callable[[str], T]) -> T:
        """Apply a parser that raises ValueError."""
        try:
            return parser(self.text())
        except ValueError as error:
            self.fail(str(error).splitlines()[0].rstrip("."))

    def maybe(self, parser: Callable[[str], T]) -> T | None:
        return self.parse(parser) if self else None

    def words(self, parser: Callable[[str], T]) -> tuple[T, ...]:
        """A string of space-separated values."""
        return self.parse(lambda text: tuple(map(parser, text.split()))) if self else ()

    def check_format(self, newest: int) -> int:
        """The document's `format`, refused if a later dsenv wrote it."""
        found = self["format"].integer()
        if found > newest:
            raise InputError(
                "newer-format",
                f"{self.origin} has format {found}, and this dsenv reads formats up to {newest}.",
                "Upgrade dsenv.",
            )
        if found < 1:
            self["format"].fail("must be 1 or more")
        return found
