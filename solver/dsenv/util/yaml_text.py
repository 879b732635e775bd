"""Parse YAML that someone else wrote: every scalar stays a string, and the size is bounded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from dsenv.errors import InputError
from dsenv.util.schema import Element

MAX_DEPTH = 32
MAX_VALUES = 500_000  # with aliases expanded
_Loader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class TextOnLine(str):
    """A scalar that remembers its line."""

    line = 0


def parse_yaml(text: str, origin: str, code: str) -> Element:
    """Return the one document in `text`, or raise an InputError with `code` that names `origin` and the line.

    The document is built from the parser's events, so that 3.10 stays "3.10" and each limit is checked in time.
    """
    builder = _Builder(origin, code)
    try:
        for event in yaml.parse(text, Loader=_Loader):
            builder.take(event)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", "a control character")
        builder.refuse(mark.line + 1 if mark else 1, f"is not valid YAML: {problem}")
    documents = [document for document in builder.open[0].values if document is not None]
    if len(documents) > 1:
        builder.refuse(1, "holds more than one YAML document")
    return Element(documents[0] if documents else None, origin, code)


@dataclass
class _Collection:
    """A list or mapping whose end has not been read yet. A mapping's keys and values alternate in `values`."""

    anchor: str | None
    count_at_start: int
    values: list[object] = field(default_factory=list)


class _Builder:
    def __init__(self, origin: str, code: str) -> None:
        self.origin = origin
        self.code = code
        self.open = [_Collection(None, 0)]  # the first one holds the documents
        self.anchors: dict[str, tuple[object, int]] = {}  # the value, and how many values it holds
        self.count = 0

    def refuse(self, line: int, problem: str) -> NoReturn:
        raise InputError(self.code, f"{self.origin}:{line}: {problem}.")

    def take(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            self._add(_scalar(event, line), event.anchor, self.count, line)
        elif isinstance(event, yaml.CollectionStartEvent):
            self.open.append(_Collection(event.anchor, self.count))
            if len(self.open) > MAX_DEPTH:
                self.refuse(line, f"is nested more than {MAX_DEPTH} deep")
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = self.open.pop()
            is_mapping = isinstance(event, yaml.MappingEndEvent)
            value = self._mapping(ended.values, line) if is_mapping else ended.values
            self._add(value, ended.anchor, ended.count_at_start, line)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                self.refuse(line, "uses an alias that is not defined")
            aliased, size = self.anchors[event.anchor]
            self.count += size
            self._add(aliased, None, self.count, line)

    def _add(self, value: object, anchor: str | None, count_at_start: int, line: int) -> None:
        self.count += 1
        if self.count > MAX_VALUES:
            self.refuse(line, f"holds more than {MAX_VALUES} values once its aliases are expanded")
        if anchor:
            self.anchors[anchor] = (value, self.count - count_at_start)
        self.open[-1].values.append(value)

    def _mapping(self, keys_and_values: list[object], line: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if not isinstance(key, TextOnLine):
                self.refuse(line, "has a key that is not text")
            if key in mapping:
                self.refuse(key.line, f"repeats the key {key!r}")
            mapping[key] = value
        return mapping


def _scalar(event: yaml.ScalarEvent, line: int) -> TextOnLine | None:
    if not event.style and event.value in ("", "~", "null"):
        return None
    text = TextOnLine(event.value)
    text.line = line
    return text
