"""The packages that the doctor knows by name, and which of them a module or a class belongs to."""

from __future__ import annotations

import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name

from dsenv.diagnose.logs.signatures import known_patterns
from dsenv.table.conditions import TORCH_CUDA
from dsenv.table.model import Table


class PackageNames:
    def __init__(self, table: Table) -> None:
        rows, own = table.packages, known_patterns()
        in_rules = {name for rule in rows.rules for name in (*rule.when, *rule.needs)} - {TORCH_CUDA}
        in_stack = {"torch", "deepspeed", *(name for cap in table.caps for name in cap.needs)}
        # The versions of these matter to some rule, or tell which of two packages is the older.
        self.versioned = {*in_rules, *in_stack, *table.extensions, *table.binaries.built_for, *rows.released}
        self.versioned |= {requirement.name for requirement in rows.names.values()}
        self._by_module = {module: owners[0].name for module, owners in rows.owners.items()} | own.modules
        names = {*self.versioned, *self._by_module.values(), *own.other_packages}
        self._by_key = {_key(name): name for name in names} | {_key(word): name for word, name in own.aliases.items()}

    def known(self, spelling: str) -> str:
        """Return the package that a word means, however it is spelt, or ""."""
        return self._by_key.get(_key(spelling), "")

    def of_module(self, module: str) -> str:
        """Return the known package that has a module, or ""."""
        top = module.partition(".")[0]
        if top in self._by_module:
            return self._by_module[top]
        return name if _key(name := self.known(top)) == _key(top) else ""

    def of_folder(self, top: str) -> str:
        """Return the package that has this entry of site-packages."""
        module = top.partition(".")[0]
        return self.of_module(module) or canonicalize_name(module.strip("_"))

    def of_class(self, name: str) -> str:
        return next((package for package, pattern in known_patterns().classes.items() if pattern.fullmatch(name)), "")

    def spellings(self) -> Iterator[str]:
        """Yield each way in which a line may name a package whose version matters."""
        for name in (*self.versioned, *known_patterns().aliases):
            for spelling in (name, name.replace("-", "")):
                yield from (spelling, f"{spelling}:")


def _key(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
