"""Make a request's paths relative to another folder. A lock's paths start at the lock."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from dsenv.fetch.urls import local_path
from dsenv.inputs.typed import is_address
from dsenv.model.request import Request

_REQUIREMENT = re.compile(
    r"(?P<name>(?:[A-Za-z0-9][\w.-]*\s*(?:\[[^\]]*\])?\s*@\s*)?)(?P<address>.*?)(?P<rest>(?:\[[^\]/]*\])?(?:\s+;.*)?)",
    re.DOTALL,
)


def rebased(request: Request, old: Path, new: Path) -> Request:
    """Return the same request with its paths relative to `new` instead of `old`."""
    return replace(
        request,
        files=tuple(_path(name, old, new) for name in request.files),
        constraint_files=tuple(_path(name, old, new) for name in request.constraint_files),
        ds_configs=tuple(_path(name, old, new) for name in request.ds_configs),
        entries=tuple(_path(name, old, new) for name in request.entries),
        notes=tuple(_path(name, old, new) for name in request.notes),
        find_links=tuple(_place(text, old, new) for text in request.find_links),
        requirements=tuple(_requirement(text, old, new, editable=False) for text in request.requirements),
        overrides=tuple(_requirement(text, old, new, editable=False) for text in request.overrides),
        editables=tuple(_requirement(text, old, new, editable=True) for text in request.editables),
    )


def _path(path: str | Path, old: Path, new: Path) -> str:
    return os.path.relpath(old / os.path.expanduser(path), new)


def _place(text: str, old: Path, new: Path) -> str:
    path = local_path(text) if "://" in text else text
    return _path(path, old, new) if path and not text.startswith("${") else text


def _requirement(text: str, old: Path, new: Path, *, editable: bool) -> str:
    parts = _REQUIREMENT.fullmatch(text.strip())
    assert parts  # the pattern matches any text
    path = _local_address(parts["address"], editable=editable)
    if not path:
        return text
    relative = _path(path, old, new)
    if not relative.startswith("."):
        relative = f"./{relative}"
    return parts["name"] + relative + parts["rest"]


def _local_address(address: str, *, editable: bool) -> str | Path | None:
    if path := local_path(address):
        return path
    if "://" in address or address.startswith(("git+", "${")):
        return None
    return address if editable or is_address(address) else None
