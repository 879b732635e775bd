"""Run an entry script's import statements, and not its body. Many scripts have no main guard."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import re
import sys
import types
from typing import Any

from . import network

_IMPORTS = (ast.Import, ast.ImportFrom)
_MAIN_GUARD = re.compile(r"Compare\(left=Name\(id='__name__'.*ops=\[Eq\(\)\].*'__main__'")
_ON_PATHS = (
    "Path str dirname abspath realpath join joinpath resolve absolute getcwd cwd normpath expanduser split getenv"
)


def import_as(script: str, module: str, roots: list[str], folder: str) -> list[Exception]:
    """Import what the script would if it were run in `folder`: as a file, or else as `module`.

    An import that needs the network does not stop the others. Return the errors of those.
    """
    os.chdir(folder)
    sys.path[:0] = roots if module else [os.path.dirname(script), *roots]
    sys.argv = [script]
    package = module if script.endswith("__init__.py") else module.rpartition(".")[0]
    if package:
        importlib.import_module(package)
    with open(script, "rb") as stream:
        tree = ast.parse(stream.read(), script)
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    main.__file__, main.__package__ = script, package or None
    names = vars(main)
    statements = _flat(tree.body)
    refused = []
    for statement in statements:
        if isinstance(statement, _IMPORTS):
            try:
                _import(statement, script, names)
            except Exception as error:
                if not network.is_cause_of(error):
                    raise
                refused.append(error)
        elif _is_tried_import(statement):
            try:
                _run(statement, script, names)
            except NameError:  # its handler uses something of the script's body
                continue
        elif _prepares(statement, statements):
            with contextlib.suppress(Exception):
                _run(statement, script, names)
    return refused


def _import(statement: ast.Import | ast.ImportFrom, script: str, names: dict[str, Any]) -> None:
    """`from` hides an AttributeError that a lazy module raises while it loads the name. That is the real error."""
    try:
        _run(statement, script, names)
    except ImportError as error:
        module = sys.modules.get(error.name or "")
        if isinstance(statement, ast.ImportFrom) and statement.module == error.name and module:
            for alias in statement.names:
                _raise_what_is_hidden(module, alias.name)
        raise


def _raise_what_is_hidden(module: object, name: str) -> None:
    try:
        getattr(module, name)
    except AttributeError as error:
        if name not in str(error):
            raise


def _run(statement: ast.stmt, script: str, names: dict[str, Any]) -> None:
    exec(compile(ast.Module([statement], type_ignores=[]), script, "exec", dont_inherit=True), names)


def _flat(body: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements, with those of the main guard and of `main` in their places."""
    flat: list[ast.stmt] = []
    for statement in body:
        is_guard = isinstance(statement, ast.If) and bool(_MAIN_GUARD.match(ast.dump(statement.test)))
        is_main = isinstance(statement, ast.FunctionDef) and statement.name == "main"
        is_unwrapped = is_guard or is_main or isinstance(statement, ast.With)
        flat += _flat(statement.body) if is_unwrapped else [statement]  # type: ignore[attr-defined]
    return flat


def _is_tried_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Try) and all(isinstance(inner, _IMPORTS) for inner in statement.body)


def _prepares(statement: ast.stmt, statements: list[ast.stmt]) -> bool:
    """Return whether it changes sys.path or a variable of the process, or sets a name that such a change uses."""
    if _changes_the_process(statement):
        return True
    if not isinstance(statement, ast.Assign):
        return False
    later = statements[statements.index(statement) + 1 :]
    users = [other for other in later if not _names(statement.targets).isdisjoint(_names([other]))]
    return _only_makes_a_path(statement) and any(_prepares(other, statements) for other in users)


def _changes_the_process(statement: ast.stmt) -> bool:
    inner = statement.body if isinstance(statement, (ast.If, ast.For)) else [statement]
    return all(isinstance(part, (ast.Expr, ast.Assign, ast.AugAssign)) and _is_of_process(part) for part in inner)


def _is_of_process(statement: Any) -> bool:
    subject = (
        statement.targets[0] if isinstance(statement, ast.Assign) else getattr(statement, "target", statement.value)
    )
    while isinstance(subject, (ast.Call, ast.Subscript, ast.Attribute)):
        if isinstance(subject, ast.Attribute) and isinstance(subject.value, ast.Name):
            return (subject.value.id, subject.attr) in (("sys", "path"), ("os", "environ"), ("site", "addsitedir"))
        subject = subject.func if isinstance(subject, ast.Call) else subject.value
    return False


def _only_makes_a_path(statement: ast.Assign) -> bool:
    calls = [node.func for node in ast.walk(statement.value) if isinstance(node, ast.Call)]
    return all(getattr(call, "attr", getattr(call, "id", "")) in _ON_PATHS.split() for call in calls)


def _names(nodes: Any) -> set[str]:
    return {inner.id for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name)}
