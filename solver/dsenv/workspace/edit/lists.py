"""Lists of requirements that can be edited, each in its own file's spelling, with comments and order kept."""

from __future__ import annotations

import difflib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli
import tomlkit
from packaging.utils import canonicalize_name
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array

from dsenv.errors import InputError
from dsenv.inputs.formats.poetry import pip_requirement
from dsenv.inputs.formats.requirements_file import OPTIONS_START, logical_lines
from dsenv.inputs.manifest import ENVIRONMENTS
from dsenv.inputs.typed import TypedRequirement
from dsenv.model.requirements import parse_requirement
from dsenv.util.schema import Element
from dsenv.workspace.edit.drafts import Drafts

_TOML_COMMENT = re.compile(r"""(?:[^"'#]|"[^"]*"|'[^']*')*?(\s*#.*)""")


class EditableList(ABC):
    path: Path  # of its file

    @property
    def folder(self) -> Path:
        """Where its paths start."""
        return self.path.resolve().parent

    @property
    def label(self) -> str:
        """What a message calls it."""
        return shown(self.path)

    @property
    def key(self) -> str:
        """The key of the manifest that it is, if it is one."""
        return ""

    @property
    def environment(self) -> str:
        """The one environment whose key it is. It is "" for what all of them take."""
        return ""

    @abstractmethod
    def entries(self) -> list[str]: ...

    @abstractmethod
    def change(self, at: int, text: str | None) -> None:
        """Replace the entry at this position, or remove it if `text` is None. One past the end appends."""


@dataclass(frozen=True)
class RequirementsFile(EditableList):
    drafts: Drafts
    path: Path

    def entries(self) -> list[str]:
        return [text for text, _ in self._logical_lines()]

    def change(self, at: int, text: str | None) -> None:
        lines = self.drafts.read(self.path).split("\n")
        found = self._logical_lines()
        if at == len(found):
            end = max((number + 1 for number, line in enumerate(lines) if line.strip()), default=0)
            lines[end:] = [text or "", *(lines[end:] or [""])]
        elif text is None:
            span = found[at][1]
            del lines[span.start : span.stop + _count_notes(lines[span.stop :])]
        else:  # its hashes, options and comment stay
            old, span = found[at]
            words = r"(?:\s|\\\n)+".join(map(re.escape, old.split()))
            written, count = re.subn(words, lambda _: text, "\n".join(lines[span.start : span.stop]), count=1)
            if not count:
                raise InputError(
                    "bad-input", f"{self.label}:{span.start + 1} has an invisible character.", "Retype it."
                )
            lines[span.start : span.stop] = written.split("\n")
        self.drafts.write(self.path, "\n".join(lines))

    def _logical_lines(self) -> list[tuple[str, range]]:
        """Return each line that is not blank, without its comment and hashes, with the lines that it spans."""
        lines = logical_lines(self.drafts.read(self.path))
        return [(OPTIONS_START.split(text)[0], span) for span, text in lines]


def _count_notes(below: list[str]) -> int:
    """Return how many lines are pip-compile's note on what needs the package above. Other comments are the user's."""
    note = re.match(r"[ \t]+# via.*\n?(?:[ \t]+#   \S.*\n?)*", "\n".join(below))
    return len(note[0].splitlines()) if note else 0


@dataclass(frozen=True)
class TomlList(EditableList):
    """An array in a TOML file. It is made when the first entry is added."""

    drafts: Drafts
    path: Path
    keys: tuple[str, ...]

    @property
    def label(self) -> str:
        if self.keys == ("project", "dependencies"):
            return shown(self.path)
        return f"{'.'.join(self.keys)} in {shown(self.path)}"

    @property
    def key(self) -> str:
        return "" if self.keys[0] in ("project", "dependency-groups") else self.keys[-1]

    @property
    def environment(self) -> str:
        return self.keys[-2] if self.keys[-3:-2] == (ENVIRONMENTS,) else ""

    def entries(self) -> list[str]:
        value: Any = parse_document(self.drafts, self.path).unwrap()
        for key in self.keys:
            value = value.get(_as_spelt(value, key), []) if isinstance(value, dict) else []
        # An entry that is no text, such as {include-group = ...}, keeps its place.
        return [entry if isinstance(entry, str) else "" for entry in (value if isinstance(value, list) else [value])]

    def change(self, at: int, text: str | None) -> None:
        if text and ";" in text and "'" not in text:
            text = text.replace('"', "'")  # in a marker, which then needs no backslashes
        expected = self.entries()
        expected[at : at + 1] = [] if text is None else [text]
        with editing(self.drafts, self.path, self.keys[:-1]) as table:
            key = _as_spelt(table, self.keys[-1])
            array = table.get(key)
            if not isinstance(array, Array) or (not array and "#" not in array.as_string()):
                table[key] = tomlkit.item(expected).multiline(not self.key)
            elif text is None:
                del array[at]
            elif at < len(array):
                array[at] = text
            else:
                array.append(text)
        if self.entries() != expected:
            raise _cannot_edit(self.path, self.keys)


@dataclass(frozen=True)
class PoetryTable(EditableList):
    drafts: Drafts
    path: Path
    keys = ("tool", "poetry", "dependencies")

    def entries(self) -> list[str]:
        """Return each in pip's spelling. One with several alternatives is only its name."""
        texts = []
        for name, value in self._values().items():
            table = Element(value if isinstance(value, dict) else {"version": value}, self.label, "bad-input")
            texts.append(name if isinstance(value, list) or name == "python" else pip_requirement(name, table))
        return texts

    def _values(self) -> dict[str, Any]:
        return dict(parse_document(self.drafts, self.path).unwrap()["tool"]["poetry"]["dependencies"])

    def change(self, at: int, text: str | None) -> None:
        """Only the keys that differ are written."""
        names = list(self._values())
        if text is None:
            self._remove(names[at])
            return
        wanted = parse_requirement(text)
        name = names[at] if at < len(names) else wanted.name
        old = parse_requirement(self.entries()[at] if at < len(names) else name)
        changes: dict[str, Any] = {}
        if at == len(names) or (wanted.specifier, wanted.url) != (old.specifier, old.url):
            changes["version"] = str(wanted.specifier) or "*"
        if wanted.extras != old.extras:
            changes["extras"] = TypedRequirement.parse(text).extras
        if wanted.marker != old.marker:
            changes["markers"] = str(wanted.marker)
        with editing(self.drafts, self.path, self.keys) as table:
            if isinstance(table.get(name), list):
                raise InputError("bad-input", f"{self.label} has several entries for {name}.", "Edit the one you mean.")
            if not isinstance(table.get(name), dict) and changes.keys() == {"version"}:
                table[name] = changes["version"]
                return
            if not isinstance(table.get(name), dict):
                changes = {"version": str(table.get(name, "*"))} | changes
                table[name] = tomlkit.inline_table()
            for key in ("git", "branch", "tag", "rev", "url", "path", "develop", "subdirectory"):
                if old.url and not wanted.url:
                    table[name].pop(key, None)
            table[name].update(changes)

    def _remove(self, name: str) -> None:
        """Poetry refuses an extra that names a package that is not among the dependencies."""
        with editing(self.drafts, self.path, self.keys[:-1]) as poetry:
            del poetry["dependencies"][name]
            for listed in poetry.get("extras", {}).values():
                for entry in [entry for entry in listed if canonicalize_name(entry) == canonicalize_name(name)]:
                    listed.remove(entry)


@dataclass(frozen=True)
class PlainList(EditableList):
    """One of the inputs that a lock records, in a project that has no manifest."""

    values: list[str]
    name: str
    path: Path
    of_environment: str

    @property
    def label(self) -> str:
        return f"the inputs of {shown(self.path)}"

    @property
    def key(self) -> str:
        return self.name

    @property
    def environment(self) -> str:
        return self.of_environment

    def entries(self) -> list[str]:
        return list(self.values)

    def change(self, at: int, text: str | None) -> None:
        self.values[at : at + 1] = [] if text is None else [text]


def parse_document(drafts: Drafts, path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(drafts.read(path))
    except TOMLKitError as error:
        raise InputError("bad-input", f"{shown(path)} is not valid TOML: {error}.") from error


@contextmanager
def editing(drafts: Drafts, path: Path, keys: Sequence[str]) -> Iterator[Any]:
    """Yield the table under `keys`, which is made if need be, and then write the file's draft."""
    document = parse_document(drafts, path)
    table: Any = document
    for depth, key in enumerate(keys, 1):
        if key not in table:
            is_inline = isinstance(table, tomlkit.items.InlineTable)
            table[key] = tomlkit.inline_table() if is_inline else tomlkit.table(is_super_table=depth < len(keys))
        table = table[key]
        if not isinstance(table, dict):
            raise InputError("bad-input", f"{shown(path)}: {'.'.join(keys[:depth])} must be a table.")
    yield table
    text = _with_comments_of(drafts.read(path), _with_gaps_of(drafts.read(path), tomlkit.dumps(document)))
    try:
        is_faithful = tomli.loads(text) == document.unwrap()
    except tomli.TOMLDecodeError:
        is_faithful = False
    if not is_faithful:
        raise _cannot_edit(path, keys)
    drafts.write(path, text)


def _with_comments_of(old: str, new: str) -> str:
    """Put back what tomlkit takes along with an entry: comments on lines of their own, and on a line that stays."""
    before, after = old.split("\n"), new.split("\n")
    lines = []
    for kind, old_start, old_end, start, end in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        gone, written = before[old_start:old_end], after[start:end]
        if kind == "replace" and len(gone) == len(written) == 1 and not _TOML_COMMENT.fullmatch(written[0]):
            comment = _TOML_COMMENT.fullmatch(gone[0])
            lines.append(written[0] + (comment[1] if comment else ""))
        else:
            lines += [*written, *(line for line in gone if line.lstrip().startswith("#") and line not in written)]
    return "\n".join(lines)


def _cannot_edit(path: Path, keys: Sequence[str]) -> InputError:
    """tomlkit misplaces some additions to a table that is written in dotted keys."""
    message = f"dsenv cannot add to {'.'.join(keys)} as it is written in {shown(path)}. Nothing was changed."
    return InputError("bad-input", message, "Give each table a heading of its own, in place of dotted keys.")


def _with_gaps_of(old: str, new: str) -> str:
    """tomlkit puts a new table after the blank line that belonged to the next one. Give that one its line back."""
    for heading in re.findall(r"\n\n((?:#.*\n)*\[.*\]\n)", old):
        if f"\n\n{heading}" not in new:
            new = new.replace(f"\n{heading}", f"\n\n{heading}", 1)
    return new


def _as_spelt(table: dict[str, Any], key: str) -> str:
    """The group `my-dev` may be written `my_dev`."""
    return next((own for own in table if canonicalize_name(own) == canonicalize_name(key)), key)


def shown(path: Path) -> str:
    return os.path.relpath(path)
