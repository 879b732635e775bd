"""A requirement as the user typed it, in pieces. Nothing in it is expanded or put into canonical form."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from dsenv.fetch.urls import SDIST_ENDINGS

_EXTRAS = r"(?P<extras>\s*\[[^\]/]*\])?"
_FLAG = r"(?P<flag>(?:-e|--editable)[=\s]*)?"
_NAMED = re.compile(
    rf"{_FLAG}(?P<name>[A-Za-z0-9][\w.-]*){_EXTRAS}"
    r"(?:(?P<address>\s*@.*?)(?=\s+;|;\s|$)|(?P<range>[^;]*?))(?P<marker>\s*;.*)?",
    re.DOTALL,
)
_UNNAMED = re.compile(rf"{_FLAG}(?P<address>.*?){_EXTRAS}(?P<marker>(?:\s+;|;\s).*)?", re.DOTALL)
_ARCHIVE_ENDINGS = "|".join(map(re.escape, (".whl", *SDIST_ENDINGS)))
_PATH = re.compile(rf"[./~]|[\w.-]+[/\\]|[^<>=!~;\s]+({_ARCHIVE_ENDINGS})\b")


def is_address(text: str) -> bool:
    """Return whether a requirement starts with a URL or a path, and not with a name."""
    return bool(re.match(r"[\w+]+://|git\+|file:", text) or _PATH.match(text))


@dataclass(frozen=True)
class TypedRequirement:
    """Each piece has the spaces and signs before it, so that together they are the text."""

    flag: str = ""  # -e
    name: str = ""
    brackets: str = ""  # the extras
    range: str = ""
    address: str = ""
    marker: str = ""

    @classmethod
    def parse(cls, text: str) -> TypedRequirement:
        named = _NAMED.fullmatch(text)
        is_named = named and (named["address"] or not (named["flag"] or is_address(text)))
        found = named if is_named else _UNNAMED.fullmatch(text)
        assert found  # the second pattern matches any text
        pieces = found.groupdict("")
        return cls(brackets=pieces.pop("extras"), **pieces)

    def __str__(self) -> str:
        if not self.name:
            return self.flag + self.address + self.brackets + self.marker
        return self.flag + self.name + self.brackets + self.range + self.address + self.marker

    @property
    def key(self) -> str:
        return canonicalize_name(self.name)

    @property
    def extras(self) -> list[str]:
        return [canonicalize_name(name) for name in re.findall(r"[\w.-]+", self.brackets)]

    def with_extras(self, more: list[str]) -> TypedRequirement:
        missing = ",".join(name for name in more if name not in self.extras)
        if not missing:
            return self
        return replace(self, brackets=f"{self.brackets[:-1]},{missing}]" if self.extras else f"[{missing}]")
