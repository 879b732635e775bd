"""Keep the results of slow queries for a while. Losing one costs only time."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from dsenv.masking import holds_token
from dsenv.util.files import cache_dir, text_digest, write_to_cache

TRUSTED_SECONDS = 600  # as long as PyPI itself lets its pages be cached
FOREVER = math.inf
_LAYOUT = 3  # raise it when what is kept for some query changes


class _Site(Protocol):
    @property
    def offline(self) -> bool: ...

    @property
    def refresh(self) -> bool: ...


def max_age(site: _Site) -> float:
    """Return for how many seconds this site trusts what a registry said."""
    if site.offline:
        return FOREVER
    return 0 if site.refresh else TRUSTED_SECONDS


def _path(query: object) -> Path:
    return cache_dir() / "answers" / text_digest(repr((_LAYOUT, query)))


def load(query: object, seconds: float) -> Any:
    """Return the result that was saved for `query` in the last `seconds`, or None."""
    with contextlib.suppress(OSError, ValueError):
        if abs(time.time() - _path(query).stat().st_mtime) < seconds:
            return json.loads(_path(query).read_bytes())
    return None


def save(query: object, result: object) -> None:
    """Save a result as JSON, unless an address in it holds a token. Only this user can read it."""
    text = json.dumps(result)
    if not holds_token(text):
        write_to_cache(_path(query), text.encode())


def cached(query: object, seconds: float, compute: Callable[[], object]) -> Any:
    """Return the saved result for `query`, or else compute and save it."""
    result = load(query, seconds)
    if result is None:
        result = compute()
        save(query, result)
    return result
