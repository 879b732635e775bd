"""Typed access to parsed TOML, YAML and JSON, with the path of the key in every error."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NoReturn, TypeVar, cast

from dsenv.errors import InputError

T = TypeVar("T")
Word = TypeVar("Word", bound=str)


@dataclass(frozen=True)
class Element:
    """One value of a document. A missing key gives an element whose value is None, and which is false.

    Each reading method returns the value in its type, or raises an InputError that names `origin` and `path`.
    """

    value: object
    origin: str
    code: str
    path: str = ""

    def fail(self, problem: str, hint: str = "") -> NoReturn:
        where = f"{self.origin}: {self.path}" if self.path else self.origin
        raise InputError(self.code, f"{where}: {problem}.", hint)

    def _expect(self, kind: type[T], description: str) -> T:
        if self.value is None:
            self.fail("is missing")
        if not isinstance(self.value, kind) or (kind is int and isinstance(self.value, bool)):
            self.fail(f"must be {description}, not {str(self.value)[:60]!r}")
        return self.value

    def _child(self, key: str, value: object) -> Element:
        step = key if re.fullmatch(r"[\w-]+", key) else f'"{key}"'
        path = f"{self.path}.{step}" if self.path else step
        return Element(value, self.origin, self.code, path)

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> Element:
        if not self:
            return self._child(key, None)
        return self._child(key, self._expect(dict, "a mapping").get(key))

    def __iter__(self) -> Iterator[Element]:
        """Yield the entries of a list. A missing list is empty."""
        if not self:
            return
        for position, value in enumerate(self._expect(list, "a list")):
            yield Element(value, self.origin, self.code, f"{self.path}[{position}]")

    def items(self) -> list[tuple[Element, Element]]:
        """Return the keys and values of a mapping, both as elements. A missing mapping is empty."""
        if not self:
            return []
        pairs = self._expect(dict, "a mapping").items()
        return [(self._child(str(key), key), self._child(str(key), value)) for key, value in pairs]

    def only(self, *known: str) -> Element:
        """Refuse any key but these, as a misspelt one would otherwise be ignored. Return the element itself."""
        for key, _ in self.items():
            if key.value not in known:
                key.fail("is not a known key", f"Known here: {', '.join(known)}.")
        return self

    def require(self) -> None:
        """Refuse a value that is missing, or is not a string."""
        self.text()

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

    def flag(self) -> bool:
        """Return the boolean. A missing one is false."""
        if not self:
            return False
        if self.value in ("true", "false"):
            return self.value == "true"
        return self._expect(bool, "true or false")

    def choice(self, choices: Collection[Word]) -> Word:
        text = self.text()
        if text not in choices:
            self.fail(f"{self.value!r} is not one of {', '.join(choices)}")
        return cast(Word, text)

    def matching(self, pattern: str, description: str, default: str | None = None) -> str:
        """Return the text, which must match `pattern` as a whole. `description` says in an error what was expected."""
        if not self and default is not None:
            return default
        if not re.fullmatch(pattern, self.text(), re.ASCII):
            self.fail(f"{self.text()[:80]!r} is not {description}")
        return self.text()

    def parse(self, parser: Callable[[str], T]) -> T:
        """Return what `parser` makes of the text. The parser raises ValueError to refuse it."""
        try:
            return parser(self.text())
        except ValueError as error:
            self.fail(str(error).splitlines()[0].rstrip("."))

    def maybe(self, parser: Callable[[str], T]) -> T | None:
        """Do as `parse` does, but return None for a missing value."""
        return self.parse(parser) if self else None

    def pattern(self) -> re.Pattern[str]:
        """Return the text as a regular expression."""
        try:
            return re.compile(self.text())
        except re.error as error:
            self.fail(f"is not a regular expression: {error}")

    def words(self, parser: Callable[[str], T]) -> tuple[T, ...]:
        """Parse each word of a string of space-separated values. A missing string has none."""
        if not self:
            return ()
        return self.parse(lambda text: tuple(map(parser, text.split())))

    def check_format(self, newest: int) -> int:
        """Return the document's `format` number, and refuse one that a later dsenv wrote."""
        found = self["format"].integer()
        if found > newest:
            message = f"{self.origin} has format {found}, and this dsenv reads formats up to {newest}."
            raise InputError("newer-format", message, "Upgrade dsenv.")
        if found < 1:
            self["format"].fail("must be 1 or more")
        return found
