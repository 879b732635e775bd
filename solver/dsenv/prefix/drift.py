"""Compare what is installed with the lock."""

from __future__ import annotations

import base64
import csv
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name, canonicalize_version

from dsenv.files import file_digest
from dsenv.lock.model import Direct, Lock
from dsenv.parallel import cores, in_parallel
from dsenv.prefix.layout import Prefix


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


def altered_files(site_packages: Path) -> dict[str, str]:
    """The files that differ from their package's RECORD, and that package's name."""
    claims: dict[str, dict[str, str]] = defaultdict(dict)  # two wheels may ship the same path
    for name, (_, folder) in _distributions(site_packages).items():
        if (folder / "RECORD").is_file():
            for path, recorded, *_ in filter(
                lambda row: len(row) > 1, csv.reader((folder / "RECORD").read_text("utf-8").splitlines())
            ):
                # Scripts are rewritten for the environment's path, and bytecode whenever Python likes.
                if recorded.startswith("sha256=") and not path.startswith("..") and not path.endswith(".pyc"):
                    claims[path][name] = recorded.removeprefix("sha256=").rstrip("=")

    def intact(path: str) -> bool:
        return matches_record(f"{site_packages}/{path}", claims[path].values())

    paths = list(claims)
    batches = in_parallel(
        lambda start: [path for path in paths[start::64] if not intact(path)], range(64), min(cores() + 1, 8)
    )
    return {path: name for batch in batches for path in batch for name in claims[path]}


def find_drift(prefix: Prefix, lock: Lock) -> Drift:
    site_packages = prefix.site_packages(lock.stack.python)
    installed = {name: version for name, (version, _) in _distributions(site_packages).items()}
    changed = []
    locked = set()  # present, and in the locked version
    for package in lock.python_packages:
        found = installed.pop(package.name, None)
        if found is None:
            changed.append(f"{package.name} is gone")
        elif not isinstance(package, Direct) and _plain(found, package.version) != canonicalize_version(
            package.version
        ):
            changed.append(f"{package.name} is {found}, and the lock has {package.version}")
        else:
            locked.add(package.name)
    shipped_so = prefix.misrecorded.read_text("utf-8").splitlines() if prefix.misrecorded.exists() else []
    edited = {
        name: path for path, name in altered_files(site_packages).items() if name in locked and path not in shipped_so
    }
    changed += [f"{name}: {path} was edited or removed" for name, path in sorted(edited.items())]
    records = {path.stem for path in prefix.root.glob("conda-meta/*.json")}
    wanted = {f"{file.name}-{file.version}-{file.build}" for file in lock.conda}
    changed += [f"{name} (conda) is gone or replaced" for name in sorted(wanted - records)]
    added = [f"{name} {version}" for name, version in installed.items()] + [
        f"{name} (conda)" for name in sorted(records - wanted)
    ]
    return Drift(tuple(changed), tuple(added))


def _plain(found: str, locked: str) -> str:
    """A build may add a local part that the file name lacks."""
    return canonicalize_version(found if "+" in locked else found.partition("+")[0])
