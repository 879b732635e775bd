"""requirements.txt, `pip freeze` and `pip list`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from dsenv.project.collected import Collected, Place, expand_variables
from dsenv.project.requirement import read_requirement

# Reads another file: its path, where it was named, and whether it holds constraints.
Include = Callable[[Path, Place, bool], None]

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_NOT_HONOURED = {
    "--find-links": "a lock names indexes only. Name the wheel by its path or URL",
    "--no-index": "a lock takes its packages from indexes",
    "--no-binary": "a wheel is taken wherever there is one",
    "--only-binary": "a wheel is taken wherever there is one, and an sdist elsewhere",
    "--prefer-binary": "the newest fitting release is taken, with a Python for which it has wheels",
    "--pre": "a pre-release is taken only where a requirement names one",
    "--trusted-host": "certificates are always checked; pass --cert",
    "--require-hashes": "the lock has its own hashes",
    "--use-feature": "it is pip's own",
    "--index-strategy": "a package comes from the first index that has it",
    "--no-build-isolation": "packages that need torch are built in the environment anyway",
    "--no-deps": "dependencies are always resolved",
}


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    pending, start = "", 0
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        start = start if pending else number
        if line.endswith("\\"):
            pending += line[:-1] + " "
        elif joined := (pending + line).strip():
            yield start, joined
            pending = ""


def read_pip_text(text: str, start: Place, into: Collected, include: Include, *, constraints: bool = False) -> None:
    is_table = bool(re.match(r"\s*Package\s+Version.*\n-+ -+", text, re.IGNORECASE))
    hashes = None
    for position, (number, line) in enumerate(_logical_lines(text)):
        place = replace(start, line=start.line or number)
        if is_table:
            if position >= 2 and not line.startswith("[notice]"):
                read_pip_line("==".join(line.split()[:2]), place, into, include, constraints=constraints)
            continue
        hashes = hashes or ("--hash" in line and place)
        read_pip_line(re.sub(r"\s--hash[= ]\s*\S+", "", line), place, into, include, constraints=constraints)
    if hashes:
        into.warn(hashes, "--hash options are not compared; the lock records its own hash for every file")


def read_pip_line(line: str, place: Place, into: Collected, include: Include, *, constraints: bool = False) -> None:
    if line.startswith("-"):
        _read_option(line, place, into, include, constraints)
        return
    requirement, *options = re.split(r"\s+(?=--[a-z]|-[fi]\s)", line)
    for option in options:  # "torch --index-url ..." is pip's command line, but people write it in files
        if option.startswith(("--config-setting", "--global-option", "--install-option")):
            into.warn(place, f"{option.split()[0].partition('=')[0]} is not honoured: builds take no options")
        else:
            _read_option(option, place, into, include, constraints)
    if re.fullmatch(r"pkg[-_]resources==0\.0\.0", requirement, re.IGNORECASE):
        into.warn(place, "pkg-resources 0.0.0 is left out: Debian's pip lists it, but no index has it")
    elif item := read_requirement(requirement, place, into):
        (into.constraints if constraints else into.requirements).append(item)


def _read_option(line: str, place: Place, into: Collected, include: Include, constraints: bool) -> None:
    found = re.fullmatch(r"(--[\w-]+|-[A-Za-z])[=\s]*(.*)", line)
    name = _SHORT.get(found[1].lower(), found[1].lower()) if found else line
    value, *more = re.split(r"\s+(?=--[a-z])", found[2], maxsplit=1) if found else [""]
    if value.startswith("--"):
        value, more = "", [found[2] if found else ""]
    value = value.strip("\"'")
    if name in (*_SHORT.values(), "--extra-index-url") and not value:
        place.fail(f"{name} needs a value")
    if name in ("--requirement", "--constraint"):
        if "://" in value:
            place.fail(
                f"{name} {value} is not a local file", "Download it into the project, so that `dsenv check` can see it."
            )
        include(place.folder / expand_variables(value).replace("\\", "/"), place, constraints or name == "--constraint")
    elif name == "--editable":
        if item := read_requirement(value, place, into, editable=True):
            into.requirements.append(item)
    elif name in ("--index-url", "--extra-index-url", "--find-links") and into.torch_index(value, place):
        pass
    elif name == "--index-url":
        into.main_index = into.private_index(value)
    elif name == "--extra-index-url":
        into.indexes.setdefault(into.private_index(value), place)
    elif name in _NOT_HONOURED:
        into.warn(place, f"{name} is not honoured: {_NOT_HONOURED[name]}")
    else:
        place.fail(f"{name} is not an option of requirements files")
    if more:
        _read_option(more[0], place, into, include, constraints)
