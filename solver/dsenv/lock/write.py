"""Write a lock as YAML that reads well in a pull request: one line for each package."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from dsenv.lock.model import FORMAT, Lock, PypiFile
from dsenv.model.profile import machine_to_data
from dsenv.util.files import write_atomically

HEADER = "# Written by `dsenv solve`. Install it with `dsenv create`; change it by solving again."
LAST_LINE = "end: true"


def _scalar(text: str) -> str:
    """Plain where every YAML reader takes it as this string; otherwise in quotes."""
    plain = re.fullmatch(r"[A-Za-z_][\w.+/-]*|(?!0b|\d+(e\d+)?$)[0-9a-f]{40,64}", text, re.ASCII)
    reserved = text.lower() in ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
    if plain and not reserved:
        return text
    return (
        '"' + "".join(json.dumps(char)[1:-1] if ord(char) < 0x10000 else f"\\U{ord(char):08x}" for char in text) + '"'
    )


def _flow(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_scalar(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return _scalar(value) if isinstance(value, str) else json.dumps(value)


def _block(title: str, entries: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    present = {key: value for key, value in entries.items() if value}
    if present:
        yield f"{indent}{_scalar(title)}:"
        yield from (f"{indent}  {_scalar(key)}: {_flow(value)}" for key, value in present.items())


def _pypi(files: Iterable[PypiFile], indent: str) -> Iterator[str]:
    for index, group in groupby(sorted(files, key=lambda file: (file.index, file.name)), lambda file: file.index):
        yield from _block(index, {file.file: file.sha256 for file in group}, indent)


def _lines(lock: Lock) -> Iterator[str]:
    yield from (HEADER, f"format: {FORMAT}", "", "machines:")
    yield from (f"  - {_flow(machine_to_data(machine))}" for machine in lock.target.machines)
    yield ""
    yield from _block("inputs", asdict(lock.request) | {"digest": lock.inputs_digest})
    stack: dict[str, Any] = asdict(lock.stack) | {"min_glibc": lock.min_glibc}
    reasons = stack.pop("reasons")
    yield ""
    yield from _block("stack", stack)
    yield from _block("reasons", reasons, "  ")
    yield from ("", "conda:")
    ordered = sorted(lock.conda, key=lambda file: (file.channel, file.subdir, file.name))
    for place, files in groupby(ordered, lambda file: f"{file.channel}/{file.subdir}"):
        yield from _block(place, {file.file: file.sha256 for file in files}, "  ")
    yield from ("", "pypi:")
    yield from _pypi(lock.pypi, "  ")
    yield ""
    places = {
        entry.name: {key: value for key, value in asdict(entry).items() if value and key != "name"}
        for entry in lock.direct
    }
    yield from _block("direct", places)
    yield from ("", "# Tools that build the packages that have no wheel. They are not installed in the environment.")
    yield "build:"
    for recipe in lock.recipes:
        yield f"  {_scalar(recipe.package)}:"
        if recipe.with_environment:
            yield "    with_environment: true"
        yield "    tools:"
        yield from _pypi(recipe.tools, "      ")
    yield from ("", LAST_LINE)


def dump_lock(lock: Lock) -> str:
    """The same lock always gives the same bytes."""
    return re.sub(r"\n{3,}", "\n\n", "\n".join(_lines(lock))) + "\n"


def write_lock(lock: Lock, path: str | Path) -> None:
    """Replace the file at `path` whole, or leave it as it was."""
    write_atomically(Path(path), dump_lock(lock))
