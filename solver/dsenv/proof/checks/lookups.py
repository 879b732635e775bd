"""Note every module and package that a process looks for, whether or not it is there.

transformers and its like behave differently as soon as some optional package is installed. What a check never looked
for cannot change its result.
"""

from __future__ import annotations

import sys
from typing import Any, Iterator


class Lookups:
    """A finder for sys.meta_path that finds nothing."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def names(self) -> list[str]:
        """Return the top-level modules and the packages that were looked for so far."""
        return sorted(self._names | {str(name).partition(".")[0] for name in list(sys.modules)})

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self._names.add(name.partition(".")[0])

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        if getattr(context, "name", None):
            self._names.add(context.name)
        return iter(())
