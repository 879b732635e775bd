"""Follow entry scripts through the project's own modules, to all that they take from other packages."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dsenv.errors import InputError
from dsenv.inputs.root import PYPROJECT, top_around, top_of
from dsenv.inputs.source.module import Import
from dsenv.inputs.source.parsed import Parsed
from dsenv.model.project import PlacedUse, Use

PACKAGE_FILES = (PYPROJECT, "setup.py", "setup.cfg")
_LAUNCHERS = ("*.sh", "README*", "scripts/*.sh")
_PYTHONPATH = re.compile(r"PYTHONPATH=([^\s;`\0]{1,200})")
_VARIABLE = re.compile(r"""\$\(\w+\)|\$\{?\w+\}?|["']""")
_COMMAND = re.compile(
    r"""(?m)(?:^|["'\s\[])([\w-]+)["']?\s*=\s*["']?([A-Za-z_][\w.]*):[A-Za-z_][\w.]*["']?\s*(?:$|[,\]}])"""
)


@dataclass(frozen=True)
class Script:
    """An entry script, or the module behind one of the project's commands."""

    title: str
    file: Path
    module: str  # its dotted name if it runs as a part of a package, and else ""
    roots: tuple[Path, ...]  # the folders that it imports from, and that Python would not look in by itself
    modules: frozenset[str]  # the top-level modules of other packages that it imports, guarded or not
    needed: frozenset[str]  # those that are not guarded


@dataclass(frozen=True)
class Code:
    scripts: tuple[Script, ...] = ()
    uses: tuple[PlacedUse, ...] = ()
    warnings: tuple[str, ...] = ()
    digest: str = ""


def read_code(base: Path, entries: Sequence[str], installed: Iterable[Path] = ()) -> Code:
    """Read from `entries`, and from the commands of the `installed` folders. Paths and places start at `base`."""
    if not entries:
        return Code()
    base = base.resolve()
    parsed = Parsed(base)
    starts = [(name, _entry_file(base, name), "") for name in entries]
    starts += [command for folder in installed for command in commands_of(folder.resolve())]
    scripts = []
    uses: dict[Use, PlacedUse] = {}
    for title, file, module in starts:
        walk = _Walk(parsed, base, Path(top_around(str(file), str(base)) or top_of(str(file.parent))), file)
        scripts.append(walk.script(title, module))
        for placed in walk.uses:
            if placed.use not in uses or placed.is_import > uses[placed.use].is_import:
                uses[placed.use] = placed
    parsed.keep()
    warnings = [f"{os.path.relpath(path)} is skipped: {why}." for path, why in parsed.unreadable.items()]
    return Code(tuple(scripts), tuple(uses.values()), tuple(warnings), parsed.digest())


def _entry_file(base: Path, name: str) -> Path:
    file = (base / name).resolve()
    if not file.is_file():
        raise InputError("file-not-found", f"The entry script {os.path.relpath(base / name)} does not exist.")
    if file.suffix != ".py":
        raise InputError(
            "bad-request", f"The entry script {name} is no Python file.", "Name the script that it starts."
        )
    if not top_around(str(file), str(base)):
        raise InputError("bad-request", f"The entry script {name} lies outside the project.")
    return file


def commands_of(folder: Path) -> Iterator[tuple[str, Path, str]]:
    """Yield the name, the file and the module of each command that the package in `folder` installs."""
    for path in filter(Path.is_file, (folder / name for name in PACKAGE_FILES)):
        for command, module in _COMMAND.findall(path.read_text(errors="replace")):
            for root in (folder, folder / "src"):
                if file := _file_of(root, module.split(".")):
                    yield command, file, module


def package_folder(root: Path) -> Path | None:
    """Return the folder to install so that the modules in `root` can be imported."""
    for folder in (root, root.parent) if root.name in ("src", "python", "lib") else (root,):
        pyproject = folder / PYPROJECT
        text = pyproject.read_text(errors="replace") if pyproject.is_file() else ""
        if (folder / "setup.py").is_file() or re.search(r"(?m)^\[(project|tool\.poetry|build-system)\]", text):
            return folder
    return None


def _file_of(root: Path, parts: Sequence[str]) -> Path | None:
    stem = os.path.join(root, *parts)
    return next((Path(path) for path in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(path)), None)


@dataclass
class _Walk:
    """The way from one script through the project's modules."""

    parsed: Parsed
    base: Path
    top: Path
    entry: Path
    uses: list[PlacedUse] = field(default_factory=list)
    _modules: set[str] = field(default_factory=set)
    _on_path: list[Path] = field(default_factory=list)  # as Python would have it
    _beyond: list[Path] = field(default_factory=list)  # the other folders in which a module was found
    _roots: dict[tuple[str, str, bool], Path | None] = field(default_factory=dict)

    _run: set[Path] = field(default_factory=set)  # the files whose `main` is called
    _taken: list[list[str]] = field(default_factory=list)  # the dotted names that the file at hand uses

    def script(self, title: str, module: str) -> Script:
        self._run.add(self.entry)
        imports = self.parsed.module(self.entry).imports
        level = max((len(found.module) - len(found.module.lstrip(".")) for found in imports), default=0)
        if module or level:
            above = self._folders_above(self.entry)[max(level, 1) :]
            root = next((folder for folder in above if not (folder / "__init__.py").is_file()), self.top)
            module = module or ".".join(self.entry.relative_to(root).with_suffix("").parts)
            self._beyond.append(root)
        else:
            self._on_path.append(self.entry.parent)
        needed = [self.entry, *(self._with_packages(self._beyond[0], module) if module else ())]
        guarded: list[Path] = []
        seen = set()
        for files, is_needed in ((needed, True), (guarded, False)):
            for file in files:  # it grows
                if file not in seen:
                    seen.add(file)
                    for own, is_sure in self._read(file, is_needed=is_needed):
                        (needed if is_sure else guarded).append(own)
        imported = {placed.use.module for placed in self.uses if placed.is_import}
        return Script(title, self.entry, module, tuple(self._beyond), frozenset(self._modules), frozenset(imported))

    def _read(self, file: Path, *, is_needed: bool) -> Iterator[tuple[Path, bool]]:
        """Note what the file takes from other packages. Yield each own file that it imports, and whether it must."""
        module, name = self.parsed.module(file), os.path.relpath(file, self.base)
        if module.path_words:
            folders = self._folders_above(file)
            added = [(folder / word.lstrip("/")).resolve() for folder in folders for word in module.path_words]
            self._on_path += [path for path in added if path.is_relative_to(self.top) and path not in self._on_path]
            self._roots.clear()
        foreign = set()
        self._taken = [mention.dotted.split(".") for mention in module.mentions]
        for found in module.imports:
            is_sure = is_needed and (found.when == "always" or (found.when == "main" and file in self._run))
            own = self._own_files(file, found, is_sure=is_sure)
            if own is not None:
                yield from ((path, is_sure) for path in own)
                if own and is_sure and found.name == "main" and file == self.entry:
                    self._run.add(own[-1])
                if own and is_sure:
                    yield from ((path, True) for path in self._loaded_lazily(own[-1], found.name))
                continue
            use = Use(f"{found.module}.{found.name}".rstrip(".*"))
            self._modules.add(use.module)
            if is_sure:
                foreign.add(use.module)
                self.uses.append(PlacedUse(use, f"{name}:{found.line}", is_import=True))
        foreign -= sys.stdlib_module_names
        for dotted, argument, line in module.mentions:
            if dotted.partition(".")[0] in foreign:
                self.uses.append(PlacedUse(Use(dotted, argument), f"{name}:{line}", is_import=False))

    def _loaded_lazily(self, file: Path, name: str) -> list[Path]:
        """Return the files behind a name that `file` imports only for type checkers, and loads when it is asked for."""
        imports = [found for found in self.parsed.module(file).imports if name and found.name == name]
        if len(imports) != 1 or file.name != "__init__.py":
            return []
        own = self._own_files(file, imports[0], is_sure=False) or []
        is_deeper = own and len(own[-1].parts) > len(file.parts)
        return [*own, *self._loaded_lazily(own[-1], name)] if is_deeper else own

    def _own_files(self, file: Path, found: Import, *, is_sure: bool) -> list[Path] | None:
        """Return the project's files that the import loads, or None if it is of another package."""
        module = found.module.lstrip(".")
        dotted = f"{module}.{found.name}".strip(".")
        if level := len(found.module) - len(module):
            folder = file.parents[min(level, len(file.parents)) - 1]
            return [*filter(None, [_file_of(folder, ["__init__"])]), *self._with_packages(folder, dotted)]
        first, second, *_ = (*dotted.split("."), "")
        if (first, second, is_sure) not in self._roots:
            self._roots[first, second, is_sure] = self._root_of(first, second, is_sure=is_sure)
        root = self._roots[first, second, is_sure]
        return self._with_packages(root, dotted) if root else None

    def _with_packages(self, root: Path, dotted: str) -> list[Path]:
        parts = dotted.split(".")
        return list(filter(None, (_file_of(root, parts[:depth]) for depth in range(1, len(parts) + 1))))

    def _root_of(self, first: str, second: str, *, is_sure: bool) -> Path | None:
        """A bare folder, such as `datasets` or `wandb`, counts only if it has what is imported from it."""

        def has_it(root: Path) -> bool:
            inside = root / first / second
            return bool(_file_of(root, [first]) or (second and (_file_of(root, [first, second]) or inside.is_dir())))

        on_path = next(filter(has_it, self._on_path), None)
        if on_path or first in sys.stdlib_module_names:
            return on_path
        if not is_sure:  # a guarded import may well mean a package of that name, so it puts no folder on the path
            return next(filter(has_it, self._beyond), None)
        above = self._folders_above(self.entry)[1:] if self.entry.parent != self.top else [self.top]
        likely = [path for folder in above for path in (folder, folder / "src")]
        likely += self._launched_with
        likely = [path for path in likely if not self._is_a_namesake(path / f"{first}.py", second)]
        root = next(filter(has_it, (*self._beyond, *likely)), None) or next(filter(has_it, self._inner_packages), None)
        if root and root not in self._beyond:
            self._beyond.append(root)
            self._roots.clear()
        return root

    def _is_a_namesake(self, file: Path, imported: str) -> bool:
        """Return whether the file lacks all that is taken from a module of its name, as an `evaluate.py` often does."""
        names = {imported, *(parts[1] for parts in self._taken if parts[0] == file.stem and parts[1:])} - {"", "*"}
        if not names or not file.is_file():
            return False
        return not re.search(rf"(?<![\w.])({'|'.join(names)})\b|import \*", file.read_text(errors="replace"))

    @cached_property
    def _launched_with(self) -> list[Path]:
        """The folders that the pages and shell scripts near the entry put on PYTHONPATH."""
        folders = []
        for above in self._folders_above(self.entry):
            for text in filter(Path.is_file, (path for pattern in _LAUNCHERS for path in sorted(above.glob(pattern)))):
                values = _PYTHONPATH.findall(text.read_text(errors="replace"))
                words = [_VARIABLE.sub("", word).strip("/") for value in values for word in value.split(":")]
                folders += [(start / word).resolve() for word in words for start in (above, text.parent)]
        return [folder for folder in folders if folder.is_relative_to(self.top)]

    @cached_property
    def _inner_packages(self) -> list[Path]:
        """The roots of the packages in the project's subfolders, such as a fork that it brings along."""
        setups = [
            path
            for start in ("*", "third?party/*")
            for name in PACKAGE_FILES
            for path in self.top.glob(f"{start}/{name}")
        ]
        folders = sorted({path.parent for path in setups if not path.parent.name.startswith(".")})
        return [root for folder in folders for root in (folder, folder / "src") if package_folder(root)]

    def _folders_above(self, file: Path) -> list[Path]:
        return [folder for folder in file.parents if folder.is_relative_to(self.top)]
