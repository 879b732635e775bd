"""Tell from a wheel's code whether it has a name, and whether that takes a keyword argument. None of it is run.

The answer is None wherever code could make the name or take the argument in a way that reading cannot follow.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, cached_property
from zipfile import ZipFile

from dsenv.model.project import Use
from dsenv.util.python_text import parse_python

_STAR = re.compile(r"(?m)^\s*from ([\w.]+) import \*")
_ALL = re.compile(r"(?m)^__all__ = \[([^\]]*)\]\s*$")
_IS_LAZY = re.compile(r"_LazyModule\(|_attach\(|lazy\w*\.attach")  # these also list their names for type checkers
_SCANS_ITS_FOLDER = "define_import_structure(_file)"
_MAKES_NAMES = re.compile(
    r"__getattr__|(globals|locals|vars)\(\)(\.update|\[[^'\"])|setattr\(|exec\(|sys\.(modules|meta_path)|__path__"
)
_PLAIN_DECORATOR = re.compile(r"dataclass|docstring|no_grad|deprecate_kwarg|requires|register_to_config|overload")
_MOST_BYTES_TO_SEARCH = 40 << 20
_MOST_STEPS = 30


class _Lookup(Enum):
    MISSING = auto()
    UNSURE = auto()
    VALUE = auto()  # it is there, and is no module, class or function


@dataclass(frozen=True)
class _Definition:
    module: str
    node: ast.ClassDef | ast.FunctionDef


_Found = str | _Definition | _Lookup  # a string is a module


@dataclass
class _Bindings:
    """What a module's statements bind: to a dotted name that is imported, or to a statement."""

    package: str
    names: dict[str, list[str | ast.AST]] = field(default_factory=dict)

    def read(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            match node:
                case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                    self._bind(node.name, node)
                case ast.Import():
                    for alias in node.names:
                        first = alias.name.partition(".")[0]
                        self._bind(alias.asname or first, alias.name if alias.asname else first)
                case ast.ImportFrom():
                    source = _absolute("." * node.level + (node.module or ""), self.package)
                    for alias in node.names:
                        self._bind(alias.asname or alias.name, f"{source}.{alias.name}")
                case ast.Name(ctx=ast.Store()):
                    self._bind(node.id, node)
                case ast.stmt() | ast.ExceptHandler() | ast.Tuple():
                    self.read(ast.iter_child_nodes(node))

    def _bind(self, name: str, meaning: str | ast.AST) -> None:
        if meaning not in self.names.setdefault(name, []):
            self.names[name].append(meaning)


def _absolute(module: str, package: str) -> str:
    rest = module.lstrip(".")
    level = len(module) - len(rest)
    parts = package.split(".")
    return ".".join(filter(None, (*parts[: len(parts) - level + 1], rest))) if level else module


class WheelNames:
    def __init__(self, wheel: ZipFile) -> None:
        self._wheel = wheel
        self._paths = set(wheel.namelist())
        self._modules = {
            ".".join(parts[:depth])
            for parts in (path.partition(".")[0].split("/") for path in self._paths if path.endswith((".py", ".so")))
            for depth in range(1, len(parts) + 1)
        }
        self._bindings = cache(self._read_bindings)
        self._starred = cache(self._read_starred)

    def has(self, use: Use) -> bool | None:
        found = self._resolve(use.dotted, 0)
        if found is _Lookup.MISSING:
            return None if use.argument else False
        if use.argument:
            return self._takes(found, use.argument, 0) if isinstance(found, _Definition) else None
        return None if found is _Lookup.UNSURE else True

    def _resolve(self, dotted: str, steps: int) -> _Found:
        first, *rest = dotted.split(".")
        if first not in self._modules or steps > _MOST_STEPS:
            return _Lookup.UNSURE if steps else _Lookup.MISSING
        found: _Found = first
        for at, name in enumerate(rest, 1):
            if not isinstance(found, str):
                return found if found in (_Lookup.MISSING, _Lookup.UNSURE) else _Lookup.VALUE
            is_on_the_way = at < len(rest) and f"{found}.{name}" in self._modules
            found = f"{found}.{name}" if is_on_the_way else self._find(found, name, steps)
        return found

    def _find(self, module: str, name: str, steps: int) -> _Found:
        source = self._source(module)
        is_mentioned = bool(re.search(rf"\b{re.escape(name)}\b", source))
        meanings = self._bindings(module).get(name, []) if is_mentioned else []
        meanings = [meaning for meaning in meanings if meaning != f"{module}.{name}"]
        if meanings:
            return self._meaning(module, meanings, steps)
        if f"{module}.{name}" in self._modules:
            return f"{module}.{name}"
        starred, is_whole = self._starred(module)
        if name in starred:
            return self._find(starred[name], name, steps + 1) if steps < _MOST_STEPS else _Lookup.UNSURE
        if not is_whole or name.startswith("__") or self._is_compiled(module):
            return _Lookup.UNSURE
        if _IS_LAZY.search(source):
            return _Lookup.UNSURE if is_mentioned else _Lookup.MISSING
        is_open = _MAKES_NAMES.search(source) or re.search(rf"global .*\b{re.escape(name)}\b", source)
        return _Lookup.UNSURE if is_open and self._may_be_anywhere(name) else _Lookup.MISSING

    def _meaning(self, module: str, meanings: list[str | ast.AST], steps: int) -> _Found:
        match meanings:
            case [str(dotted)]:
                found = self._resolve(dotted, steps + 1)
                return _Lookup.VALUE if isinstance(found, _Lookup) else found
            case [ast.ClassDef() | ast.FunctionDef() as node]:
                return _Definition(module, node)
        return _Lookup.VALUE

    def _source(self, module: str) -> str:
        """Return the module's code, followed by its stub."""
        stem = module.replace(".", "/")
        paths = (f"{stem}/__init__.py", f"{stem}/__init__.pyi", f"{stem}.py", f"{stem}.pyi")
        return "\n".join(self._wheel.read(path).decode(errors="replace") for path in paths if path in self._paths)

    def _package_of(self, module: str) -> str:
        return module.rpartition(".")[0] if f"{module.replace('.', '/')}.py" in self._paths else module

    def _is_compiled(self, module: str) -> bool:
        return module.replace(".", "/") in self._compiled

    @cached_property
    def _compiled(self) -> set[str]:
        return {path.partition(".")[0].removesuffix("/__init__") for path in self._paths if path.endswith(".so")}

    def _read_bindings(self, module: str) -> dict[str, list[str | ast.AST]]:
        bindings = _Bindings(self._package_of(module))
        source = self._source(module)
        try:
            bindings.read(parse_python(source.lstrip("\ufeff")).body)
        except (SyntaxError, ValueError, RecursionError):  # for a later Python. Any word may then be a name.
            return {word: [ast.Pass()] for word in re.findall(r"\w+", source)}
        return bindings.names

    def _read_starred(self, module: str) -> tuple[dict[str, str], bool]:
        """Return the module of each name that comes through `import *`, and whether those are all."""
        names: dict[str, str] = {}
        is_whole, seen = True, {module}
        waiting = self._stars_in(module, self._source(module))
        while waiting:
            other = waiting.pop()
            if other in seen:
                continue
            seen.add(other)
            source = self._source(other)
            listed = _ALL.search(source) if source.count("__all__") == 1 else None
            if not source or self._is_compiled(other):
                is_whole &= bool(_IS_LAZY.search(self._source(module)))
            elif listed:
                names |= dict.fromkeys(re.findall(r"\w+", listed[1]), other)
            else:
                is_whole &= bool(_IS_LAZY.search(source) or not _MAKES_NAMES.search(source))
                names |= dict.fromkeys(self._read_bindings(other), other)
                waiting += self._stars_in(other, source)
        return names, is_whole

    def _stars_in(self, module: str, source: str) -> list[str]:
        """A lazy package that scans its folder offers the modules too that its list for type checkers forgets."""
        stars = [_absolute(other, self._package_of(module)) for other in _STAR.findall(source)]
        if _SCANS_ITS_FOLDER in source:
            stars += sorted(other for other in self._modules if other.rpartition(".")[0] == module)
        return stars

    def _may_be_anywhere(self, name: str) -> bool:
        code = [member for member in self._wheel.infolist() if member.filename.endswith(".py")]
        if self._compiled or sum(member.file_size for member in code) > _MOST_BYTES_TO_SEARCH:
            return True
        word = re.compile(rf"\b{re.escape(name)}\b".encode())
        texts = (self._wheel.read(member) + member.filename.encode() for member in code)
        return any(name.encode() in text and word.search(text) for text in texts)

    def _takes(self, definition: _Definition, argument: str, steps: int) -> bool | None:
        module, node = definition.module, definition.node
        decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
        if any(repr(argument) in decorator for decorator in decorators):
            return True
        is_plain = all(_PLAIN_DECORATOR.search(decorator.partition("(")[0]) for decorator in decorators)
        if isinstance(node, ast.FunctionDef):
            if argument in (parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)):
                return True
            return False if is_plain and not node.args.kwarg else None
        methods = {inner.name: inner for inner in node.body if isinstance(inner, ast.FunctionDef)}
        if not is_plain or node.keywords or "__new__" in methods or steps > _MOST_STEPS:
            return None
        if "__init__" in methods:
            return self._takes(_Definition(module, methods["__init__"]), argument, steps + 1)
        is_dataclass = any("dataclass" in decorator for decorator in decorators)
        fields = [inner.target for inner in node.body if isinstance(inner, ast.AnnAssign)]
        if is_dataclass and argument in map(ast.unparse, fields):
            return True
        bases = [self._resolve(f"{module}.{ast.unparse(base)}", steps + 1) for base in node.bases]
        found = [self._takes(base, argument, steps + 1) if isinstance(base, _Definition) else None for base in bases]
        return True if True in found else None if None in found or not (found or is_dataclass) else False
