"""Work out the arguments of a setup.py without running it, as far as its literals tell."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from typing import Any

from packaging.utils import canonicalize_name

from dsenv.util.python_text import parse_python

_REQUIREMENTS_FILE = re.compile(r"[\w./-]+\.(txt|in)")
_SAME_ENTRIES = ("list", "tuple", "sorted", "set")
_MOST_ENTRIES = 10_000


@dataclass(frozen=True)
class Unknown:
    """A value that only running the file would tell."""

    line: int


@dataclass(frozen=True)
class FromFile:
    """In a list of requirements, all those of a file."""

    name: str
    line: int


def setup_arguments(source: str) -> dict[str, Any] | None:
    """Return the arguments of `setup()`, or None if it is not called. Raise a SyntaxError for what is no Python."""
    reader = _Reader()
    reader.run(parse_python(source).body)
    return reader.arguments


class _Reader:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {}
        self.functions: dict[str, ast.FunctionDef] = {}
        self.arguments: dict[str, Any] | None = None

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if isinstance(statement, ast.FunctionDef):
                self.functions[statement.name] = statement
                if any(map(_is_setup_call, ast.walk(statement))):
                    self.run(statement.body)
            elif isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
                self.run(statement.body)
            elif isinstance(statement, ast.With):
                for item in statement.items:
                    if item.optional_vars:
                        self._assign(item.optional_vars, self.value(item.context_expr))
                self.run(statement.body)
            elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                    self._assign(target, self.value(statement.value))
            elif isinstance(statement, ast.AugAssign):
                self._assign(statement.target, self._joined(statement, statement.target, statement.value))
            elif isinstance(statement, ast.Expr) and _is_setup_call(statement.value):
                self._call_setup(statement.value)
            elif not self._extends_a_list(statement):
                self._forget_changed(statement)

    def _call_setup(self, call: Any) -> None:
        self.arguments = {}
        for keyword in call.keywords:
            value = self.value(keyword.value)
            if keyword.arg:
                self.arguments[keyword.arg] = value
            else:
                self.arguments |= value if isinstance(value, dict) else {"install_requires": Unknown(keyword.lineno)}

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Subscript):
            mapping, key = self.value(target.value), self.value(target.slice)
            if isinstance(mapping, dict) and isinstance(key, str):
                mapping[key] = value
            else:
                self._forget_changed(target)

    def _extends_a_list(self, statement: ast.stmt) -> bool:
        call = statement.value if isinstance(statement, ast.Expr) else None
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute) or len(call.args) != 1:
            return False
        if call.func.attr not in ("append", "extend"):
            return False
        more = ast.List([call.args[0]], lineno=call.lineno) if call.func.attr == "append" else call.args[0]
        self._assign(call.func.value, self._joined(call, call.func.value, more))
        return True

    def _forget_changed(self, node: ast.stmt | ast.expr) -> None:
        """What a condition, a loop or a method may change is no longer known."""
        for inner in ast.walk(node):
            changed: ast.AST | None = None
            if isinstance(inner, ast.Name | ast.Subscript) and not isinstance(inner.ctx, ast.Load):
                changed = inner
            elif isinstance(inner, ast.Call) and isinstance(inner.func, ast.Attribute):
                is_change = inner.func.attr in ("append", "extend", "insert", "remove", "pop", "update")
                changed = inner.func.value if is_change else None
            if isinstance(changed, ast.Subscript) and isinstance(changed.slice, ast.Constant):
                mapping = self.value(changed.value)
                if isinstance(mapping, dict):
                    mapping[changed.slice.value] = Unknown(changed.lineno)
                    continue
            while isinstance(changed, ast.Subscript):
                changed = changed.value
            if isinstance(changed, ast.Name):
                self.names[changed.id] = Unknown(changed.lineno)

    def value(self, node: ast.expr) -> Any:
        """Return a text, a list, a dict, or Unknown."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self.names.get(node.id, Unknown(node.lineno))
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return self._list(node)
        if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
            return {key.value: self.value(value) for key, value in zip(node.keys, node.values, strict=True)}  # type: ignore[union-attr]
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return self._joined(node, node.left, node.right)
        if isinstance(node, ast.Subscript) and isinstance(key := self.value(node.slice), str):
            mapping = self.value(node.value)
            if isinstance(mapping, dict):
                return mapping.get(key, Unknown(node.lineno))
            return self._listed(key) or Unknown(node.lineno)
        if isinstance(node, ast.Call):
            return self._call(node)
        return self._read_from_file(node)

    def _list(self, node: ast.List | ast.Tuple | ast.Set) -> list[Any]:
        entries: list[Any] = []
        for element in node.elts:
            if not isinstance(element, ast.Starred):
                entries.append(self.value(element))
            elif isinstance(inner := self.value(element.value), list) and len(entries) < _MOST_ENTRIES:
                entries += inner
            else:
                entries.append(Unknown(element.lineno))
        return entries

    def _joined(self, place: ast.stmt | ast.expr, left: ast.expr, right: ast.expr) -> Any:
        first, second = self.value(left), self.value(right)
        if type(first) is type(second) and isinstance(first, list | str) and len(first) < _MOST_ENTRIES:
            return first + second
        return next((operand for operand in (first, second) if isinstance(operand, Unknown)), Unknown(place.lineno))

    def _call(self, call: ast.Call) -> Any:
        name = ast.unparse(call.func)
        if name == "dict" and not call.args and all(keyword.arg for keyword in call.keywords):
            return {keyword.arg: self.value(keyword.value) for keyword in call.keywords}
        if name in _SAME_ENTRIES and len(call.args) == 1:
            return self.value(call.args[0])
        # transformers and its followers list every pin once, and pick from that list by name.
        picked = [self._listed(self.value(argument)) for argument in call.args]
        if name in self.functions and picked and all(picked):
            return picked
        return self._read_from_file(call)

    def _listed(self, name: Any) -> str:
        """Return the requirement on `name` in the list `_deps`."""
        listed = self.names.get("_deps")
        if isinstance(listed, list) and isinstance(name, str):
            for entry in listed:
                if isinstance(entry, str):
                    stem = re.split(r"[!=<>~ @;]", entry)[0]
                    if canonicalize_name(name) in map(canonicalize_name, (stem, stem.partition("[")[0])):
                        return entry
        return ""

    def _read_from_file(self, node: ast.expr) -> Any:
        """An expression that names one requirements file, itself or in the function that it calls, stands for it."""
        files = self._files_named_in(node)
        if not files and isinstance(node, ast.Call) and ast.unparse(node.func) in self.functions:
            files = self._files_named_in(self.functions[ast.unparse(node.func)])
        return [FromFile(files.pop(), node.lineno)] if len(files) == 1 else Unknown(node.lineno)

    def _files_named_in(self, node: ast.AST) -> set[str]:
        files = set()
        for inner in ast.walk(node):
            found = self.value(inner) if isinstance(inner, ast.Constant | ast.Name) else None
            if isinstance(found, str) and _REQUIREMENTS_FILE.fullmatch(found):
                files.add(found)
            elif isinstance(found, list) and len(found) == 1 and isinstance(found[0], FromFile):
                files.add(found[0].name)
        return files


def _is_setup_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("setup", "setuptools.setup")
