"""Read requirements.txt, and the output of `pip freeze` and `pip list`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dsenv.inputs.declarations import Declarations, Include, Location, read_hashes
from dsenv.inputs.requirement import read_requirement
from dsenv.util.text import clean_text
from dsenv.util.variables import expand_variables

_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_OF_INTEGRITY_WITH_VALUE = ("--only-binary", "--no-binary", "--exclude-newer", "--uploaded-prior-to", "--prerelease")
_OF_INTEGRITY = ("--no-index", "--pre", "--require-hashes", *_OF_INTEGRITY_WITH_VALUE)
_NEED_A_VALUE = (*_LONG_NAMES.values(), "--extra-index-url", *_OF_INTEGRITY_WITH_VALUE)
_HASH = re.compile(r"\s--hash[= ]\s*(\S+)")
# What follows a requirement on its line. "torch --index-url ..." is pip's command line, but people write it in files.
OPTIONS_START = re.compile(r"\s+(?=--[a-z]|-[fi]\s)")
_NOT_HONOURED = {
    "--prefer-binary": "the newest fitting release is taken, with a Python for which it has wheels",
    "--trusted-host": "certificates are always checked; pass --cert",
    "--use-feature": "it is pip's own",
    "--index-strategy": "a package comes from the first index that has it",
    "--no-build-isolation": "packages that need torch are built in the environment anyway",
    "--no-deps": "dependencies are always resolved",
}


@dataclass
class PipReader:
    """Reads text in pip's format into `declared`. With `holds_constraints`, nothing in it is installed."""

    declared: Declarations
    include: Include
    holds_constraints: bool = False

    def read_text(self, text: str, start: Location) -> None:
        """Read a whole file. If `start` has a line, as an entry of environment.yml does, all is reported there."""
        lines = [(replace(start, line=start.line or span.start + 1), line) for span, line in logical_lines(text)]
        if re.match(r"\s*Package\s+Version.*\n-+ -+", text, re.IGNORECASE):
            self._read_pip_list(lines[2:])
            return
        for location, line in lines:
            self.read_line(line, location)

    def _read_pip_list(self, rows: list[tuple[Location, str]]) -> None:
        for location, row in rows:
            if not row.startswith("[notice]"):
                self.read_line("==".join(row.split()[:2]), location)

    def read_line(self, line: str, location: Location) -> None:
        hashes = read_hashes(_HASH.findall(line), location)
        line = _HASH.sub("", line)
        if line.startswith("-"):
            self._read_options(line, location)
            return
        requirement, *options = OPTIONS_START.split(line)
        for option in options:
            if option.startswith(("--config-setting", "--global-option", "--install-option")):
                name = option.split()[0].partition("=")[0]
                self.declared.warn(location, f"{name} is not honoured: builds take no options")
            else:
                self._read_options(option, location)
        if re.fullmatch(r"pkg[-_]resources==0\.0\.0", requirement, re.IGNORECASE):
            self.declared.warn(location, "pkg-resources 0.0.0 is left out: Debian's pip lists it, but no index has it")
        else:
            entries = self.declared.constraints if self.holds_constraints else self.declared.requirements
            entries.append(replace(read_requirement(requirement, location, self.declared), hashes=hashes))

    def _read_options(self, line: str, location: Location) -> None:
        for option in re.split(r"\s+(?=--[a-z])", line):
            found = re.fullmatch(r"(--[\w-]+|-[A-Za-z])[=\s]*(.*)", option)
            if not found:
                location.fail(f"{option} is not an option of requirements files")
            self._read_option(_whole_name(found[1].lower()), found[2].strip("\"'"), location)

    def _read_option(self, name: str, value: str, location: Location) -> None:
        declared = self.declared
        if name in _NEED_A_VALUE and not value:
            location.fail(f"{name} needs a value")
        if name in ("--index-url", "--extra-index-url", "--find-links") and declared.take_torch_index(value, location):
            return
        if name in ("--requirement", "--constraint"):
            if "://" in value:
                hint = "Download it into the project, so that `dsenv check` can see it."
                location.fail(f"{name} {value} is not a local file", hint)
            path = location.folder / expand_variables(value).replace("\\", "/")
            self.include(path, location, self.holds_constraints or name == "--constraint")
        elif name == "--editable":
            declared.requirements.append(read_requirement(value, location, declared, editable=True))
        elif name == "--index-url":
            declared.main_index = declared.add_index_url(value)
        elif name == "--extra-index-url":
            declared.search_index(value, location)
        elif name == "--find-links":
            declared.add_links(value, location)
        elif name in _OF_INTEGRITY:
            declared.set_integrity(name, value or "true", location)
        elif name in _NOT_HONOURED:
            declared.warn(location, f"{name} is not honoured: {_NOT_HONOURED[name]}")
        else:
            location.fail(f"{name} is not an option of requirements files")


def _whole_name(option: str) -> str:
    """As pip does, take the start of a long option for that option, if no other starts so."""
    fitting = [name for name in (*_NEED_A_VALUE, *_OF_INTEGRITY, *_NOT_HONOURED) if name.startswith(option)]
    return fitting[0] if len(set(fitting)) == 1 else _LONG_NAMES.get(option, option)


def logical_lines(text: str) -> Iterator[tuple[range, str]]:
    """Yield each line that is not blank, without its comment and joined with its continuation, after what it spans."""
    start, joined = 0, ""
    for number, raw in enumerate([*text.split("\n"), ""]):
        joined += re.sub(r"(^|\s)#.*", "", clean_text(raw)).strip()
        if joined.endswith("\\"):
            joined = f"{joined[:-1]} "
            continue
        if joined.strip():
            yield range(start, number + 1), joined.strip()
        start, joined = number + 1, ""
