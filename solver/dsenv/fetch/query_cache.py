"""Answers that are slow to get, kept for a while. Losing one costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsenv.fetch.site import Site
from dsenv.util.files import cache_dir

TRUSTED_SECONDS = 600  # as long as PyPI itself lets its pages be cached
FOR_GOOD = math.inf
_LAYOUT = 1  # raise it when what is kept for some question changes


def trusted_for(site: Site) -> float:
    return FOR_GOOD if site.offline else 0 if site.refresh else TRUSTED_SECONDS


def _path(question: object) -> Path:
    return cache_dir() / "answers" / hashlib.sha256(repr((_LAYOUT, question)).encode()).hexdigest()


def recall(question: object, seconds: float) -> Any:
    """None unless it was answered in the last `seconds`."""
    with contextlib.suppress(OSError, ValueError):
        if abs(time.time() - _path(question).stat().st_mtime) < seconds:
            return json.loads(_path(question).read_bytes())
    return None


def remember(question: object, answer: Any) -> None:
    """For this user only, as an address may hold a token."""
    path = _path(question)
    draft = path.with_name(f"draft-{os.urandom(8).hex()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(0o600)
        draft.write_text(json.dumps(answer))
        draft.replace(path)


def remembered(question: object, seconds: float, ask: Callable[[], Any]) -> Any:
    if (answer := recall(question, seconds)) is None:
        remember(question, answer := ask())
    return answer
