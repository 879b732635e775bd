"""Read what a wheel's code takes from other packages as soon as it is imported. None of the code is run.

Only statements at the start of a line count. One inside a `try`, an `if` or a function may be optional.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from zipfile import ZipFile

from dsenv.metadata.wheel import main_modules
from dsenv.util.graph import reachable
from dsenv.util.python_text import parse_python

_NOT_CODE = re.compile("|".join(('""".*?"""', "'''.*?'''", "#[^\n]*")), re.DOTALL)
_IMPORT = re.compile(r"\n(from [\w.]+ import *\([^)]*\)|(?:from|import) (?:.*\\\n)*.*)")
_IMPORT_CALL = re.compile(r"""\n__import__\(["']([\w.]+)""")
_VENDORED = re.compile(r"(?:vendor|third_?party)\w*/(\w+)")  # a package puts such a folder on sys.path itself
_DECORATOR = re.compile(r"\n(?:    )?@(\w+\.[\w.]+)")


def names_used_on_import(wheel: ZipFile, package: str) -> list[str]:
    """Return the dotted names, such as `scipy.stats.norm`, that importing the package needs from outside the wheel."""
    files = {_module_of(path): path for path in wheel.namelist() if path.endswith(".py")}
    own = {module.partition(".")[0] for module in files}
    own |= {found[1] for path in files.values() if (found := _VENDORED.search(path))}
    used = set()

    def imported_by(module: str) -> Iterator[str]:
        """Yield the wheel's own modules that this one imports, and note the other names."""
        if module not in files:
            return
        for name in _names_in(wheel.read(files[module]).decode(errors="replace"), files[module]):
            parts = name.split(".")
            if parts[0] in own:
                yield from (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
            else:
                used.add(name)

    reachable(main_modules(package, wheel.namelist()), imported_by)
    return sorted(used)


def _module_of(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _names_in(source: str, path: str) -> Iterator[str]:
    code = "\n" + _NOT_CODE.sub("", source.replace("\r\n", "\n"))
    imported = [name for statement in _IMPORT.findall(code) for name in _imported_by(statement, path)]
    yield from imported
    yield from _IMPORT_CALL.findall(code)
    yield from (name for name in _DECORATOR.findall(code) if name.partition(".")[0] in imported)


def _imported_by(statement: str, path: str) -> Iterator[str]:
    try:
        node = parse_python(statement).body[0]
    except (SyntaxError, ValueError):  # it only looked like a statement
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        folders = path.split("/")[: -node.level] if node.level else []
        module = ".".join(filter(None, (*folders, node.module)))
        yield from (f"{module}.{alias.name}".removesuffix(".*") for alias in node.names)
