"""Read the requirements in setup.py and setup.cfg. Neither is run."""

from __future__ import annotations

import configparser
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from packaging.utils import canonicalize_name

from dsenv.inputs.declarations import Declarations, Include, Location
from dsenv.inputs.requirement import read_requirement
from dsenv.metadata.setup_py import FromFile, Unknown, setup_arguments
from dsenv.model.requirements import parse_requirement

_INSTALL_IT = "List them in a requirements file, or install the project itself: -e FOLDER."


@dataclass
class SetupReader:
    text: str
    start: Location
    declared: Declarations
    include: Include

    def read_py(self, extras: Collection[str]) -> list[str]:
        """Add the requirements, with those of `extras`. Return the extras that the file has."""
        try:
            arguments = setup_arguments(self.text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            replace(self.start, line=getattr(error, "lineno", 0) or 0).fail("is not valid Python")
        if arguments is None:
            self.start.fail("does not plainly call setup(), so its requirements cannot be read", _INSTALL_IT)
        if not {"install_requires", "extras_require"} & arguments.keys():
            self.start.fail("lists no requirements", "If they are in setup.cfg or pyproject.toml, name that file.")
        return self._read(arguments, extras)

    def read_cfg(self, extras: Collection[str]) -> list[str]:
        """Do as `read_py` does."""
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(self.text)
        except configparser.Error as error:
            self.start.fail(f"is not a valid setup.cfg: {error.message.splitlines()[0].rstrip('.')}")
        sections = {name: {key.replace("-", "_"): text for key, text in parser[name].items()} for name in parser}
        options, listed = sections.get("options", {}), sections.get("options.extras_require", {})
        if "install_requires" not in options and not listed:
            self.start.fail("lists no requirements", "If they are in setup.py or pyproject.toml, name that file.")
        arguments = {
            "name": sections.get("metadata", {}).get("name"),
            "python_requires": options.get("python_requires"),
            "install_requires": _cfg_list(options.get("install_requires", "")),
            "extras_require": {name: _cfg_list(text) for name, text in listed.items()},
        }
        return self._read(arguments, extras)

    def _read(self, arguments: dict[str, Any], extras: Collection[str]) -> list[str]:
        if isinstance(python := arguments.get("python_requires"), str):
            self.declared.version_ranges["python"].append(python)
        listed = arguments.get("extras_require") or {}
        if not isinstance(listed, dict):
            listed = self._refuse(listed) if extras else {}
        # A key is EXTRA, EXTRA:MARKER or :MARKER.
        lists = [("", "", arguments.get("install_requires"))]
        for key, entries in listed.items():
            extra, _, marker = str(key).partition(":")
            lists.append((canonicalize_name(extra), marker, entries))
        chosen = ["", *map(canonicalize_name, extras)]
        for wanted in chosen:  # it grows where the project names its own extras
            for _, marker, entries in (entry for entry in lists if entry[0] == wanted):
                of_itself = self._add(entries, marker, canonicalize_name(str(arguments.get("name"))))
                chosen += [extra for extra in of_itself if extra not in chosen]
        return [extra for extra, _, _ in lists if extra]

    def _add(self, entries: Any, marker: str, own_name: str) -> list[str]:
        """Add a list's requirements. Return the extras of the project itself that it names."""
        own_extras: list[str] = []
        for entry in self._flattened(entries):
            if isinstance(entry, FromFile):
                self.include(self.start.folder / entry.name, replace(self.start, line=entry.line), False)
                continue
            line = self.text.count("\n", 0, self.text.find(entry)) + 1 if entry in self.text else 0
            text = f"{entry} ; {marker}" if marker and ";" not in entry else entry
            found = read_requirement(text, replace(self.start, line=line), self.declared)
            if found.name == own_name:
                own_extras += sorted(map(canonicalize_name, parse_requirement(found.text).extras))
            else:
                self.declared.requirements.append(found)
        return own_extras

    def _flattened(self, entries: Any) -> Iterator[str | FromFile]:
        for entry in entries if isinstance(entries, list) else [entries or ""]:
            if isinstance(entry, FromFile):
                yield entry
            elif isinstance(entry, str):
                yield from filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in entry.splitlines()))
            else:
                self._refuse(entry)

    def _refuse(self, value: Any) -> Any:
        line = value.line if isinstance(value, Unknown) else 0
        replace(self.start, line=line).fail("its requirements are computed, and dsenv does not run it", _INSTALL_IT)


def _cfg_list(text: str) -> list[str | FromFile]:
    if text.strip().startswith("file:"):
        return [FromFile(name.strip(), 0) for name in text.strip().removeprefix("file:").split(",")]
    return [text] if "\n" in text else list(re.split(r";(?!\s*(?:python_|sys_|platform_|os_))", text))
