"""Read what a project's authors installed: from install lines, and from dependency files that do not bind."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dsenv.errors import DsenvError, InputError
from dsenv.inputs.conda_specs import pypi_name
from dsenv.inputs.gather import gather
from dsenv.inputs.root import top_around
from dsenv.inputs.source.code import PACKAGE_FILES
from dsenv.inputs.source.shell import commands_in
from dsenv.metadata.source_package import read_source_package
from dsenv.model.project import Noted
from dsenv.model.request import Request
from dsenv.model.requirements import parse_declared
from dsenv.util.text import read_text

DEPENDENCY_FILE = re.compile(
    r"(?i)(.*/)?(pyproject\.toml|setup\.(py|cfg)|uv\.lock|[^/]*requirements?[^/]*(/[^/]+)?\.(txt|in)"
    r"|[^/]*(env|conda)[^/]*\.ya?ml)"
)
PYTHON_VERSION = ".python-version"
_INSTALL = re.compile(r"\b(pip3?|conda|mamba|micromamba|uv) +(-[\w-]+ +)*(install|create|venv|add)\b|^FROM python:")
_PYTHON = re.compile(r"(?:\bpython(?:==?|:)|--python[ =](?:python)?|-p )(3\.\d+)")
_STARTS_A_COMMAND = re.compile(r"pip|python|conda|mamba|^(uv|sudo|RUN)$|=|^\W")
_TAKES_A_VALUE = re.compile(r"-[cefinprt]|--(.*url|find-links|requirement|editable|name|channel|prefix|python|target)")


def read_notes(base: Path, names: Sequence[str]) -> tuple[Noted, ...]:
    """Return the requirements in these files. Of several ranges for one package, the first counts."""
    found: dict[str, Noted] = {}
    with_range = set()
    for name in names:
        path = base / name
        if not top_around(str(path), str(base)):
            raise InputError("bad-request", f"The file {name} of `notes` lies outside the project.")
        for text, line in _requirements_in(path):
            wanted = parse_declared(text)
            if wanted and not wanted.url and wanted.name not in with_range:
                place = os.path.relpath(path, base) + (f":{line}" if line else "")
                noted = Noted(wanted.name + re.sub(r"\+\w+", "", str(wanted.specifier)), place)
                if wanted.specifier:
                    with_range.add(wanted.name)
                    found[wanted.name] = noted
                found.setdefault(wanted.name, noted)
    return tuple(found.values())


def _requirements_in(path: Path) -> Iterator[tuple[str, int]]:
    """A note that is gone, or cannot be read, says nothing."""
    with suppress(DsenvError, OSError):
        if path.name == PYTHON_VERSION:
            yield from ((f"python=={series}.*", 0) for series in re.findall(r"3\.\d+", read_text(path, "note"))[:1])
        elif DEPENDENCY_FILE.fullmatch(path.as_posix()):
            yield from _of_dependency_file(path)
        else:
            for line, words in commands_in(read_text(path, "note"), _INSTALL):
                yield from ((text, line) for text in _of_command(words))


def _of_dependency_file(path: Path) -> Iterator[tuple[str, int]]:
    if path.name in PACKAGE_FILES:  # with all of its extras
        yield from ((text, 0) for text in read_source_package(path.parent).requires or ())
        return
    declared = gather(Request(files=(path.name,)), path.parent, "linux-64", {})
    for entry in declared.requirements:
        if not entry.unnamed and not entry.written:
            yield entry.text, entry.location.line
    for text in declared.version_ranges["python"]:
        yield from ((f"python=={series}.*", 0) for series in re.findall(r"^=*(3\.\d+)", text))


def _of_command(words: list[str]) -> Iterator[str]:
    for series in _PYTHON.findall(" ".join(words)):
        yield f"python=={series}.*"
    verbs = [at for at, word in enumerate(words) if word in ("install", "create", "add")]
    if not verbs:
        return
    is_prose = not _STARTS_A_COMMAND.search(words[0])  # there, a bare word may be any word
    is_conda = any("conda" in word or "mamba" in word for word in words[: verbs[0]])
    for before, word in zip(words[verbs[0] :], words[verbs[0] + 1 :], strict=False):
        word = re.sub(r" *([<>=~!,]+) *", r"\1", word).rstrip(".,")
        parts = re.fullmatch(r"([A-Za-z][\w.-]*)(\[[\w,-]+\])?([<>=~!][\w.*+,<>=!~]*)?", word)
        if not parts or _TAKES_A_VALUE.fullmatch(before) or parts[1] == "python" or (is_prose and not parts[3]):
            continue
        name, versions = parts[1], parts[3] or ""
        if is_conda:
            name, versions = pypi_name(name), re.sub(r"^=([\d.]*\d).*", r"==\1.*", versions)
        yield name + versions
