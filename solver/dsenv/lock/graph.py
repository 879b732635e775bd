"""Follow what a lock's packages need of each other."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packaging.utils import canonicalize_name

from dsenv.lock.model import Lock


def name_in(link: str) -> str:
    """Return the package that a requirement or a conda spec on a package's line is about."""
    return re.split(r"[^\w.+-]", link, maxsplit=1)[0]


def with_needs(lock: Lock, names: Iterable[str]) -> set[str]:
    """Return these Python packages, and all that they need, directly or not."""
    needs = {package.name: package.links.needs for package in lock.python_packages}
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            waiting += [canonicalize_name(name_in(need)) for need in needs.get(name, ())]
    return found
