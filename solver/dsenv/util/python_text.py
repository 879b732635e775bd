"""Parse Python code without running it."""

from __future__ import annotations

import ast
import threading
import warnings

_ONE_AT_A_TIME = threading.Lock()  # Python 3.11 fails at random if two threads parse


def parse_python(source: str | bytes) -> ast.Module:
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as of an invalid escape
        return ast.parse(source)
