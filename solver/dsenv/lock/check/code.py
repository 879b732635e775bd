"""Hold a lock to its entry scripts: they may have come to import what it lacks."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from dsenv.errors import InputError
from dsenv.lock.model import Lock, editable_paths
from dsenv.model.project import ProjectFacts
from dsenv.model.requirements import squeezed
from dsenv.table.model import Table


def unlocked_imports(lock: Lock, base: Path, table: Table) -> Iterator[str]:
    """A module that is new since the solve is fine if the table, or its name, says that a locked package has it."""
    if not lock.request.entries:
        return
    from dsenv.inputs.source.code import read_code

    folders = [base / path for path in editable_paths(lock)]
    try:
        code = read_code(base, lock.request.entries, folders)
    except InputError as error:
        yield error.message.rstrip(".")
        return
    locked = {squeezed(package.name) for package in (*lock.python_packages, *lock.conda)}
    for module, place in sorted(ProjectFacts(code.uses).needed.items()):
        names = [module, *(owner.name for owner in table.packages.owners.get(module, ()))]
        if module not in (*lock.imports, *sys.stdlib_module_names) and locked.isdisjoint(map(squeezed, names)):
            yield f"{place} imports {module}, which the lock was not solved for"
