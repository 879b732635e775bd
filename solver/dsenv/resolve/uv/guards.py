"""Have uv hold a rule that n sets of releases may not be installed together.

The rule gets an empty package, its guard, with the versions 1 to n. Each release of the i-th set is made to require
`guard!=i`. With all n sets there, no version of the guard is left. A set that is absent costs nothing.
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from zipfile import ZipFile

from dsenv.resolve.uv.query import Query

_PREFIX = "dsenv-guard-"


def is_guard(name: str) -> bool:
    return name.startswith(_PREFIX)


def guard_names(query: Query) -> list[str]:
    return [f"{_PREFIX}{number}" for number in range(len(query.guards))]


def write_guards(folder: Path, query: Query) -> None:
    """Make the folder that uv finds the guards in."""
    folder.mkdir()
    for name, guard in zip(guard_names(query), query.guards, strict=True):
        for version in range(1, len(guard) + 1):
            stem = f"{name.replace('-', '_')}-{version}"
            with ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(
                    f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                )


def scoped_overrides(query: Query) -> list[dict[str, object]]:
    """Return uv's `override-dependencies`, which add the guards and `more_needs` to what each release requires."""
    needs = defaultdict(list)
    for name, version, requirement in query.more_needs:
        needs[name, version].append(requirement)
    for guard_name, guard in zip(guard_names(query), query.guards, strict=True):
        for place, (name, versions) in enumerate(guard.items(), start=1):
            for version in versions:
                needs[name, version].append(f"{guard_name}!={place}")
    return [{"package": {"name": key[0], "version": key[1]}, "dependencies": more} for key, more in needs.items()]
