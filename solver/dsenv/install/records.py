"""Compare installed files with their packages' own records: a wheel's RECORD, and conda-meta."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.fetch import query_cache
from dsenv.metadata.record import as_in_record, read_record
from dsenv.util.files import file_digest
from dsenv.util.threads import for_each_in_parallel

Digest = Callable[[str | Path], str]
_WORTH_REMEMBERING = 10 << 20


class RecordedFile(NamedTuple):
    package: str
    path: str
    sha256: str  # "" if the file need only be there


class InstalledWheel(NamedTuple):
    version: str
    dist_info: Path


def installed_wheels(site_packages: Path) -> dict[str, InstalledWheel]:
    """Return the Python packages by name, apart from those that conda installed."""
    wheels: dict[str, InstalledWheel] = {}
    for dist_info in sorted(site_packages.glob("*.dist-info")):
        installer = dist_info / "INSTALLER"
        if not installer.exists() or installer.read_bytes().strip() != b"conda":
            name, _, version = dist_info.stem.partition("-")
            wheels[canonicalize_name(name)] = InstalledWheel(version, dist_info)
    return wheels


def wheel_files(site_packages: Path, only: Collection[str] | None = None) -> Iterator[RecordedFile]:
    """Yield each file of each wheel, or of `only` some, with its path from `site_packages`."""
    for name, wheel in installed_wheels(site_packages).items():
        record = wheel.dist_info / "RECORD"
        if not record.is_file() or (only is not None and name not in only):
            continue
        for path, sha256 in read_record(record.read_text("utf-8", "replace")).items():
            is_script = path.startswith("..")  # rewritten for the environment's path
            yield RecordedFile(name, path, "" if is_script else sha256)


def conda_files(prefix: Path, record_name: str) -> list[RecordedFile]:
    """Return each file of one conda package, with its path from `prefix`. Raise an InputError for a damaged record."""
    path = prefix / f"conda-meta/{record_name}.json"
    files = []
    try:
        for entry in json.loads(path.read_bytes())["paths_data"]["paths"]:
            is_as_packed = entry["path_type"] == "hardlink" and not entry.get("prefix_placeholder")
            sha256 = entry.get("sha256", "") if is_as_packed else ""
            files.append(RecordedFile(f"{record_name} (conda)", entry["_path"], sha256))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError("bad-environment", f"{path} is damaged.", "`dsenv create` makes it anew.") from error
    return files


def remembered_digest(path: str | Path) -> str:
    """Return a file's sha256. A large one is a link into the cache, and is read again only once it was written to."""
    status = os.stat(path)
    if status.st_size < _WORTH_REMEMBERING or status.st_nlink == 1:
        return file_digest(path)
    key = ("digest", status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    return str(query_cache.cached(key, query_cache.FOREVER, lambda: file_digest(path)))


def matches_record(path: str | Path, recorded: Iterable[str], digest: Digest = file_digest) -> bool:
    """Return whether the file has one of these sha256 hashes. RECORD files spell them in base64, and a few in hex."""
    try:
        in_hex = digest(path)
    except OSError:
        return False

    return any(sha256 in (in_hex, as_in_record(in_hex)) for sha256 in recorded)


def altered_files(root: Path, files: Iterable[RecordedFile], digest: Digest = file_digest) -> dict[str, str]:
    """Return the paths that are missing or differ from their record, each with its package's name."""
    records: dict[str, list[RecordedFile]] = defaultdict(list)  # two packages may ship the same path
    for file in files:
        if not file.path.endswith(".pyc"):  # Python rewrites bytecode whenever it likes
            records[file.path].append(file)

    altered = set()

    def compare(path: str) -> None:
        hashes = [record.sha256 for record in records[path] if record.sha256]
        is_intact = matches_record(f"{root}/{path}", hashes, digest) if hashes else os.path.lexists(f"{root}/{path}")
        if not is_intact:
            altered.add(path)

    for_each_in_parallel(compare, list(records))
    return {path: records[path][-1].package for path in sorted(altered)}
