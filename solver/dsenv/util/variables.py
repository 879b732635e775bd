"""Read environment variables: numbers, and those that users' files refer to."""

from __future__ import annotations

import os
import re

from dsenv.errors import InputError
from dsenv.masking import hide

VARIABLE = r"\$\{([A-Z0-9_]+)\}"  # pip's spelling


def expand_variables(text: str) -> str:
    """Replace each ${NAME} as pip does, and keep its value out of messages. One that is not set stays as written."""
    for name in re.findall(VARIABLE, text):
        hide(os.environ.get(name, ""), f"${{{name}}}")
    return re.sub(VARIABLE, lambda found: os.environ.get(found[1], found[0]), text)


def number_in(name: str, default: float, unit: str, least: float = 0) -> float:
    """Return the number in a variable, or `default` if it is empty. Refuse anything else."""
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6})?", text) or float(text) < least:
        limit = f", {least:g} or more" if least else ""
        raise InputError("bad-settings", f"{name} must be a plain number of {unit}{limit}, not {text!r}.")
    return float(text)
