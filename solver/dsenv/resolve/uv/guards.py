"""Have uv hold a rule that n sets of releases may not be installed together.

The rule gets an empty package, its guard, with the versions 1 to n. Each release of the i-th set is made to require
`guard!=i`. With all n sets there, no version of the guard is left. A set that is absent costs nothing.

A requirement that a release lacks comes through such an empty package too. If uv were told of it directly, and the
release had it in an extra, it would stay in that extra. So do the requirements that are to be settled last: after a
step back, uv settles a direct requirement first if any package has pinned it, and the others then sink to suit it.
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from zipfile import ZipFile

from dsenv.model.requirements import parse_requirement
from dsenv.resolve.uv.query import Query

_PREFIX = "dsenv-guard-"
LAST = f"{_PREFIX}last"


def is_guard(name: str) -> bool:
    return name.startswith(_PREFIX)


def guard_names(query: Query) -> list[str]:
    return [f"{_PREFIX}{number}" for number in range(len(query.guards) + len(query.more_needs))]


def write_guards(folder: Path, query: Query) -> list[dict[str, object]]:
    """Make the folder that uv finds the guards in. Return the `override-dependencies` that have releases need them."""
    folder.mkdir()
    names = iter(guard_names(query))
    needs = defaultdict(list)
    for guard in query.guards:
        guard_name = next(names)
        for place, (name, versions) in enumerate(guard.items(), start=1):
            _write_wheel(folder, guard_name, place)
            for version in versions:
                needs[name, version].append(f"{guard_name}!={place}")
    for name, version, requirement in query.more_needs:
        guard_name = next(names)
        _write_wheel(folder, guard_name, 1, f"Requires-Dist: {requirement}\n")
        needs[name, version].append(guard_name)
    return [{"package": {"name": key[0], "version": key[1]}, "dependencies": more} for key, more in needs.items()]


def with_last_behind_guard(folder: Path, query: Query) -> list[str]:
    """Return the direct requirements for uv. A package with an index of its own has to stay among them."""
    last = [
        text for text in query.requirements if parse_requirement(text).name in set(query.last) - query.sources.keys()
    ]
    _write_wheel(folder, LAST, 1, "".join(f"Requires-Dist: {text}\n" for text in last))
    return [*(text for text in query.requirements if text not in last), *([LAST] if last else ())]


def _write_wheel(folder: Path, name: str, version: int, more_metadata: str = "") -> None:
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more_metadata}"
    with ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
