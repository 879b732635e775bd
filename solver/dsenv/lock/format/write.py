"""Write a lock as YAML that reads well in a pull request: one line for each package."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from dsenv.lock.format import schema
from dsenv.lock.format.old_formats import held_back_of_format_2
from dsenv.lock.format.sharing import merged_text
from dsenv.lock.model import CondaFile, Lock, Locks, PypiFile
from dsenv.model.hold import HeldBack
from dsenv.model.parts import PARTS
from dsenv.model.profile import machine_to_data
from dsenv.stack.model import Added

# A word, or a hash that no YAML reader takes for a number.
_PLAIN = re.compile(r"[A-Za-z_][\w.+/-]*|(?!0b|\d+(e\d+)?$)[0-9a-f]{40,64}", re.ASCII)
_RESERVED = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")


def dump_locks(locks: Locks) -> str:
    """Return the text of a file with all these environments."""
    if "" in locks:
        return dump_lock(locks[""])
    return merged_text({name: dump_lock(lock) for name, lock in locks.items()})


def dump_lock(lock: Lock) -> str:
    """Return the text of one environment's lock. The same lock always gives the same bytes."""
    paragraphs = [
        [schema.HEADER, f"format: {lock.format}"],
        _machines(lock),
        _block(
            "inputs",
            _values(lock.request, schema.INPUT_KEYS) | _values(lock, ["imports"]) | {"digest": lock.inputs_digest},
        ),
        _stack(lock),
        _added(lock),
        _block("faults", dict(lock.faults)),
        _block("held_back", {held.package: _held_back(lock, held) for held in lock.held_back}),
        _conda(lock),
        ["pypi:", *_pypi_files(lock.pypi, "  ")],
        _direct(lock),
        _build(lock),
        ["end: true"],
    ]
    texts = ["\n".join(lines) for lines in paragraphs]
    return "\n\n".join(text for text in texts if text) + "\n"


def _values(thing: object, keys: Iterable[str]) -> dict[str, object]:
    """Return those of the attributes `keys` that are not empty."""
    return {key: getattr(thing, key) for key in keys if getattr(thing, key)}


def _machines(lock: Lock) -> Iterator[str]:
    yield "machines:"
    for machine in lock.target.machines:
        yield f"  - {_inline(machine_to_data(machine))}"


def _stack(lock: Lock) -> Iterator[str]:
    values = _values(lock.stack, schema.STACK_KEYS) | {"min_glibc": lock.min_glibc}
    reasons = lock.stack.reasons
    if lock.format > 1:  # these stand under `added`
        values.pop("constraints", None)
        reasons = {key: reason for key, reason in reasons.items() if key in PARTS}
    yield from _block("stack", values)
    yield from _block("reasons", reasons, "  ")


def _added(lock: Lock) -> Iterator[str]:
    if lock.format > 1 and lock.stack.added:
        yield "# Requirements that dsenv added, by a rule or by `dsenv fix`."
        yield from _block("added", {added.requirement: _one_added(added) for added in lock.stack.added})


def _one_added(added: Added) -> dict[str, object]:
    values = _values(added, schema.ADDED_KEYS)
    if added.cause == "rule":
        del values["cause"]
    return values


def _held_back(lock: Lock, held: HeldBack) -> object:
    return _values(held, schema.HELD_BACK_KEYS) if lock.format > 2 else held_back_of_format_2(held, lock.target)


def _line(file: CondaFile | PypiFile) -> object:
    """Return what follows a file's name: its hash, with its links if it has any."""
    links = _values(file.links, schema.LINK_KEYS)
    return {"sha256": file.sha256, **links} if links else file.sha256


def _conda(lock: Lock) -> Iterator[str]:
    yield "conda:"
    ordered = sorted(lock.conda, key=lambda file: (file.channel, file.subdir, file.name))
    for folder, files in groupby(ordered, lambda file: f"{file.channel}/{file.subdir}"):
        yield from _block(folder, {file.file: _line(file) for file in files}, "  ")


def _pypi_files(files: Iterable[PypiFile], indent: str) -> Iterator[str]:
    ordered = sorted(files, key=lambda file: (file.index, file.name))
    for index, of_index in groupby(ordered, lambda file: file.index):
        yield from _block(index, {file.file: _line(file) for file in of_index}, indent)


def _direct(lock: Lock) -> Iterator[str]:
    entries = {
        package.name: _values(package, schema.DIRECT_KEYS) | _values(package.links, schema.LINK_KEYS)
        for package in lock.direct
    }
    return _block("direct", entries)


def _build(lock: Lock) -> Iterator[str]:
    yield "# Tools that build the packages that have no wheel. They are not installed in the environment."
    yield "build:"
    for recipe in lock.recipes:
        yield f"  {_scalar(recipe.package)}:"
        yield from (f"    {key}: {_inline(value)}" for key, value in _values(recipe, schema.BUILD_KEYS).items())
        yield "    tools:"
        yield from _pypi_files(recipe.tools, "      ")


def _block(title: str, entries: Mapping[str, object], indent: str = "") -> Iterator[str]:
    """Yield a mapping with one line for each entry that is not empty. Without any, yield nothing."""
    if any(entries.values()):
        yield f"{indent}{_scalar(title)}:"
    for key, value in entries.items():
        if value:
            yield f"{indent}  {_scalar(key)}: {_inline(value)}"


def _inline(value: object) -> str:
    """Return a value in YAML's one-line style."""
    if isinstance(value, Mapping):
        pairs = [f"{_scalar(key)}: {_inline(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, str):
        return _scalar(value)
    return json.dumps(value)


def _scalar(text: str) -> str:
    """Return the text bare where every YAML reader takes it as this string, and else in quotes."""
    if _PLAIN.fullmatch(text) and text.lower() not in _RESERVED:
        return text
    return '"' + "".join(map(_escaped, text)) + '"'


def _escaped(character: str) -> str:
    if ord(character) >= 0x10000:  # JSON would write a surrogate pair, which YAML does not join
        return f"\\U{ord(character):08x}"
    return json.dumps(character)[1:-1]
