"""Compare what is installed with the lock."""

from __future__ import annotations

import base64
import csv
import json
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name, canonicalize_version

from dsenv.install.environment import Prefix
from dsenv.lock.model import DirectPackage, Lock
from dsenv.util.files import file_digest
from dsenv.util.threads import check_stopped, cores, in_parallel


class Recorded(NamedTuple):
    package: str
    path: str
    sha256: str  # "" if there is none


@dataclass(frozen=True)
class Drift:
    changed: tuple[str, ...]  # locked packages that are gone, replaced or edited
    added: tuple[str, ...]


def _distributions(site_packages: Path) -> dict[str, tuple[str, Path]]:
    """Each package's version and dist-info folder, apart from conda's own."""
    found = {}
    for folder in sorted(site_packages.glob("*.dist-info")):
        installer = folder / "INSTALLER"
        if not installer.exists() or installer.read_text().strip() != "conda":
            name, _, version = folder.stem.partition("-")
            found[str(canonicalize_name(name))] = (version, folder)
    return found


def matches_record(path: str | Path, recorded: Iterable[str]) -> bool:
    """RECORD files spell a sha256 in base64, and a few in hex."""
    try:
        digest = file_digest(path)
    except OSError:
        return False
    return not {digest, base64.urlsafe_b64encode(bytes.fromhex(digest)).decode().rstrip("=")}.isdisjoint(recorded)


def recorded_files(site_packages: Path) -> Iterator[Recorded]:
    """Each file of each wheel. Scripts are rewritten for the environment's path, so their hashes are left out."""
    for name, (_, folder) in _distributions(site_packages).items():
        lines = (folder / "RECORD").read_text("utf-8").splitlines() if (folder / "RECORD").is_file() else []
        for path, recorded, *_ in (row for row in csv.reader(lines) if len(row) > 1):
            hashed = recorded.startswith("sha256=") and not path.startswith("..")
            yield Recorded(name, path, recorded.removeprefix("sha256=").rstrip("=") if hashed else "")


def altered_files(root: Path, files: Iterable[Recorded]) -> dict[str, str]:
    """The files that differ from their record, and that package's name.

    A file without a hash need only be there. Bytecode is rewritten whenever Python likes.
    """
    claims: dict[str, dict[str, str]] = defaultdict(dict)  # two packages may ship the same path
    for name, path, sha256 in files:
        if not path.endswith(".pyc"):
            claims[path][name] = sha256

    def intact(path: str) -> bool:
        check_stopped()
        hashes = [sha256 for sha256 in claims[path].values() if sha256]
        return matches_record(f"{root}/{path}", hashes) if hashes else os.path.lexists(f"{root}/{path}")

    paths = list(claims)
    batches = in_parallel(
        lambda start: [path for path in paths[start::64] if not intact(path)], range(64), min(cores() + 1, 8)
    )
    return {path: name for batch in batches for path in batch for name in claims[path]}


def _conda_files(prefix: Prefix, records: Iterable[str], overwritten: Container[str]) -> Iterator[Recorded]:
    for record in records:
        for entry in json.loads((prefix.root / f"conda-meta/{record}.json").read_bytes())["paths_data"]["paths"]:
            as_packed = entry["path_type"] == "hardlink" and not entry.get("prefix_placeholder")
            if f"{prefix.root}/{entry['_path']}" not in overwritten:
                yield Recorded(f"{record} (conda)", entry["_path"], entry.get("sha256", "") if as_packed else "")


def find_drift(prefix: Prefix, lock: Lock) -> Drift:
    site_packages = prefix.site_packages(lock.stack.python)
    installed = {name: version for name, (version, _) in _distributions(site_packages).items()}
    changed = []
    locked = set()  # present, and in the locked version
    for package in lock.python_packages:
        found = installed.pop(package.name, None)
        if found is None:
            changed.append(f"{package.name} is gone")
        elif not isinstance(package, DirectPackage) and _plain(found, package.version) != canonicalize_version(
            package.version
        ):
            changed.append(f"{package.name} is {found}, and the lock has {package.version}")
        else:
            locked.add(package.name)
    shipped_so = prefix.misrecorded.read_text("utf-8").splitlines() if prefix.misrecorded.exists() else []
    files = list(recorded_files(site_packages))
    altered = altered_files(site_packages, files)
    edited = {name: path for path, name in altered.items() if name in locked and path not in shipped_so}
    changed += [f"{name}: {path} was edited or removed" for name, path in sorted(edited.items())]
    records = {path.stem for path in prefix.root.glob("conda-meta/*.json")}
    wanted = {f"{file.name}-{file.version}-{file.build}" for file in lock.conda}
    changed += [f"{name} (conda) is gone or replaced" for name in sorted(wanted - records)]
    overwritten = {os.path.normpath(f"{site_packages}/{file.path}") for file in files}  # wheels are installed later
    altered = altered_files(prefix.root, _conda_files(prefix, wanted & records, overwritten))
    edited = {name: path for path, name in altered.items()}
    changed += [f"{name}: {path} was edited or removed" for name, path in sorted(edited.items())]
    added = [f"{name} {version}" for name, version in installed.items()] + [
        f"{name} (conda)" for name in sorted(records - wanted)
    ]
    return Drift(tuple(changed), tuple(added))


def _plain(found: str, locked: str) -> str:
    """A build may add a local part that the file name lacks."""
    return canonicalize_version(found if "+" in locked else found.partition("+")[0])
