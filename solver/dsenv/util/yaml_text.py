"""Parse YAML that someone else wrote: every scalar stays a string, and size is bounded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import yaml

from dsenv.errors import InputError
from dsenv.util.schema import Node

MAX_DEPTH = 32
MAX_VALUES = 500_000  # with aliases expanded
_Loader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Text(str):
    """A scalar that remembers its line."""

    line = 0


def parse_yaml(text: str, origin: str, code: str) -> Node:
    """Built from parser events, so that 3.10 stays "3.10" and no limit is checked too late."""

    def refuse(line: int, problem: str) -> NoReturn:
        raise InputError(code, f"{origin}:{line}: {problem}.")

    stack: list[tuple[list[Any], Any, int]] = [([], None, 0)]  # values so far, opening event, count at its start
    anchors: dict[str, tuple[Any, int]] = {}
    count = 0
    value: Any
    try:
        events: Iterable[Any] = yaml.parse(text, Loader=_Loader)
        for event in events:
            line, opening, before = event.start_mark.line + 1, event, count
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(([], event, count))
                if len(stack) > MAX_DEPTH:
                    refuse(line, f"is nested more than {MAX_DEPTH} deep")
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                value, opening, before = stack.pop()
                value = _mapping(value, origin, code, line) if isinstance(event, yaml.MappingEndEvent) else value
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    refuse(line, "uses an alias that is not defined")
                value, size = anchors[event.anchor]
                count += size
            elif isinstance(event, yaml.ScalarEvent):
                value = _scalar(event, line)
            else:
                continue
            count += 1
            if count > MAX_VALUES:
                refuse(line, f"holds more than {MAX_VALUES} values once its aliases are expanded")
            if opening.anchor and not isinstance(event, yaml.AliasEvent):
                anchors[opening.anchor] = (value, count - before)
            stack[-1][0].append(value)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        refuse(mark.line + 1 if mark else 1, f"is not valid YAML: {getattr(error, 'problem', 'a control character')}")
    documents = [document for document in stack[0][0] if document is not None]
    if len(documents) > 1:
        refuse(1, "holds more than one YAML document")
    return Node(documents[0] if documents else None, origin, code)


def _scalar(event: yaml.ScalarEvent, line: int) -> Any:
    if not event.style and event.value in ("", "~", "null"):
        return None
    text = Text(event.value)
    text.line = line
    return text


def _mapping(flat: list[Any], origin: str, code: str, line: int) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        if not isinstance(key, Text):
            raise InputError(code, f"{origin}:{line}: has a key that is not text.")
        if key in mapping:
            raise InputError(code, f"{origin}:{key.line}: repeats the key {key!r}.")
        mapping[key] = value
    return mapping
