"""Which settings of DeepSpeed's config load which op."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from dsenv.util.schema import Element

DsConfig = dict[str, Any]  # as DeepSpeed reads it. Its keys are DeepSpeed's business, so it has no type of its own.


@dataclass(frozen=True)
class Setting:
    when: Mapping[str, re.Pattern[str]]  # by dotted path
    op: str
    drop: str  # the dotted path to remove, to train without the op

    def is_in(self, config: DsConfig) -> bool:
        return has_settings(config, self.when)


def has_settings(config: DsConfig, patterns: Mapping[str, re.Pattern[str]]) -> bool:
    """Return whether the value at each dotted path matches, in lower case. A missing one is ""."""
    for path, pattern in patterns.items():
        value = value_at(config, path)
        if not pattern.fullmatch("" if value is None else str(value).lower()):
            return False
    return True


def value_at(config: DsConfig, path: str) -> Any:
    """Return the value at a dotted path, or None."""
    value: Any = config
    for key in filter(None, path.split(".")):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def read_setting(row: Element, ops: Collection[str]) -> Setting:
    row.only("when", "op", "drop")
    when = {path.text(): pattern.pattern() for path, pattern in row["when"].items()}
    return Setting(when, row["op"].choice(ops), row["drop"].text())
