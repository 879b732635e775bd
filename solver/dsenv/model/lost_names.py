"""How Python says that a module lacks a name, or that a function does not take an argument."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dsenv.model.project import Use

NAME = re.compile(r"cannot import name '(\w+)' from '([\w.]+)'(?: \(([^)]*)\))?")
MODULE = re.compile(r"No module named '?([\w.]+)'?(;.*not a package)?")
OF_MODULE = re.compile(r"(?<!initialized )module '?([\w.]+)'? has no attribute '?(\w+)")
KEYWORD = re.compile(r"([\w.<>]{1,120})\(\) got an unexpected keyword argument '(\w+)'")
_UNUSED_FLAG = re.compile(r"not used by the HfArgumentParser: \['(?:--)?(\w+)")


def uses_in(error: str, modules: Sequence[str]) -> list[Use]:
    """Return what the error says is lacking. It does not tell a callee's module, so each of `modules` may be that."""
    if found := NAME.search(error):
        return [Use(f"{found[2]}.{found[1]}")]
    if found := OF_MODULE.search(error):
        return [Use(f"{found[1]}.{found[2]}")]
    if (found := MODULE.search(error)) and "." in found[1]:
        return [Use(found[1])]
    if found := KEYWORD.search(error):
        return [Use(f"{module}.{found[1].partition('.')[0]}", found[2]) for module in modules]
    if found := _UNUSED_FLAG.search(error):
        return [Use("transformers.TrainingArguments", found[1])]
    return []
