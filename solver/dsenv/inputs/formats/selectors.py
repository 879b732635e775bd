"""Judge the selectors in an environment.yml: conda-lock's `# [linux64]`, and mamba's `sel(linux):`."""

from __future__ import annotations

import re
from dataclasses import replace

from dsenv.inputs.declarations import Location

_TRUE_ON = {
    "linux-64": ("linux", "unix", "linux64", "x86", "x86_64"),
    "linux-aarch64": ("linux", "unix", "aarch64", "arm64"),
}
_NAMES = {
    *_TRUE_ON["linux-64"],
    *_TRUE_ON["linux-aarch64"],
    "win",
    "win32",
    "win64",
    "osx",
    "osx64",
    "ppc64le",
    "s390x",
}
_COMMENT = re.compile(r"\s*-\s.*\s#.*\[([\w\s()]+)\]\s*")
_KEY = re.compile(r"(\s*-\s+)sel\((\w+)\):\s*(.*)")


def for_platform(text: str, platform: str, start: Location) -> str:
    """Return the text with the entries for other platforms blanked, so that all lines keep their numbers."""
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        selector = ""
        if key := _KEY.fullmatch(line):
            selector, line = key[2], key[1] + key[3]
        elif comment := _COMMENT.fullmatch(line):
            selector = comment[1]
        words = set(re.findall(r"\w+", selector)) - {"and", "or", "not"}
        is_selector = words and words <= _NAMES  # any other bracket is a mere comment
        lines.append("" if is_selector and not _holds(selector, platform, replace(start, line=number)) else line)
    return "\n".join(lines)


def _holds(selector: str, platform: str, location: Location) -> bool:
    import ast

    def value(node: ast.expr) -> bool:
        if isinstance(node, ast.Name):
            return node.id in _TRUE_ON[platform]
        if isinstance(node, ast.UnaryOp):
            return not value(node.operand)
        if isinstance(node, ast.BoolOp):
            return (all if isinstance(node.op, ast.And) else any)(map(value, node.values))
        raise SyntaxError

    try:
        return value(ast.parse(selector.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        location.fail(f"[{selector[:80]}] is not a selector such as [linux and not aarch64]")
