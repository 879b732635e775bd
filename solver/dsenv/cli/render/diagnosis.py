"""The doctor's diagnosis as text, and as Markdown for an issue."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from dsenv.cli.render.text import columns, finding_lines
from dsenv.cli.terminal import printable

if TYPE_CHECKING:
    from dsenv.diagnose.diagnosis import Diagnosis

_HOME_FOLDER = re.compile(r"/(?:home\d*|Users|users|u|scratch)/([\w.@-]+)")
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|api[_-]?key|access[_-]?key|authorization)[\w-]{0,20}"
_NAMED_SECRET = re.compile(rf"(?i)({_SECRET_NAME}[\"']?\s*[=:, ]\s*[\"']?(?:(?:bearer|basic) )?)[^\s\"',]+")
_KNOWN_TOKEN = re.compile(r"\b(?:hf_|ghp_|github_pat_|sk-)[\w-]{16,}")


def text_lines(diagnosis: Diagnosis) -> Iterator[str]:
    for finding in diagnosis.findings:
        yield from finding_lines(finding)
        yield ""
    if not _has_faults(diagnosis):
        yield "No fault of the toolchain was found."
    if diagnosis.known:
        yield "Known:"
        yield from columns([(name, printable(value)) for name, value in diagnosis.known.items()])


def _has_faults(diagnosis: Diagnosis) -> bool:
    return any(finding.severity != "note" for finding in diagnosis.findings)


def markdown(diagnosis: Diagnosis) -> str:
    """Return the report without user names or credentials, in one fenced block that the log's own text cannot close."""
    body = _without_secrets(_without_user_names(click.unstyle("\n".join(text_lines(diagnosis)))))
    longest_run = max(map(len, re.findall(r"`+", body)), default=0)
    fence = "`" * max(3, longest_run + 1)
    cause = f"`{diagnosis.findings[0].code}`" if _has_faults(diagnosis) else "no fault found"
    return f"### dsenv doctor: {cause}\n\n{fence}text\n{body}\n{fence}"


def _without_user_names(text: str) -> str:
    home = os.path.expanduser("~")
    if home != "/":
        text = text.replace(f"{home}/", "~/")
    names = set(_HOME_FOLDER.findall(text))
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    names -= {"root", "user"}
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.-]){re.escape(name)}(?=[/@\s'\"]|$)", "USER", text)
    return text


def _without_secrets(text: str) -> str:
    return _KNOWN_TOKEN.sub("***", _NAMED_SECRET.sub(r"\1***", text))
