"""Rewrite the lower half of `compat.toml` from the packages on the registries."""

from __future__ import annotations

import difflib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import Version

from dsenv.errors import InputError
from dsenv.metadata.releases import ReleaseReader
from dsenv.model.machine import PLATFORMS
from dsenv.table.load import parse_table, shipped_rows
from dsenv.util.files import write_atomically
from dsenv.util.progress import Progress
from dsenv.util.text import parse_toml, read_text
from dsenv.util.threads import in_parallel

MARK = "# ==== Everything below is written by `make refresh`. ====\n"
OLDEST_TORCH = Version("1.12")
OLDEST_DEEPSPEED = Version("0.6.5")
OLDEST_EXTENSION = Version("1")
OLDEST_DAY = "2022-01-01"
T = TypeVar("T")


def refresh(path: Path, reader: ReleaseReader, progress: Progress, *, write: bool, only_new: bool) -> str:
    """Return the diff. With `only_new`, rows that the table has are not read again."""
    before = read_text(path, "table")
    written, mark, _ = before.partition(MARK)
    if not mark:
        raise InputError("bad-table", f"{path} lacks the line that marks its generated half: {MARK.strip()}")
    known = parse_toml(before, str(path), "bad-table") if only_new else {}

    def section(
        title: str, have: Mapping[str, Any], releases: Mapping[Version, T], read: Callable[[T], Any], workers: int = 4
    ) -> str:
        versions = sorted(version for version in releases if not version.is_prerelease)
        with progress.step(f"Reading {title}", len(versions)) as advance:

            def line(version: Version) -> str:
                row = have.get(str(version)) or read(releases[version])
                advance(1)
                cells = ", ".join(f"{key} = {json.dumps(value)}" for key, value in row.items())
                return f'"{version}" = {{ {cells} }}\n'

            return f"\n[{title}]\n" + "".join(in_parallel(line, versions, workers))

    compilers = {version: version for version in reader.nvcc_releases()}
    after = written + mark + section("nvcc", known.get("nvcc", {}), compilers, reader.nvcc_row, workers=1)
    for platform in PLATFORMS:
        wheels = {key: files for key, files in reader.torch_releases(platform).items() if key >= OLDEST_TORCH}
        after += section(f"torch.{platform}", known.get("torch", {}).get(platform, {}), wheels, reader.torch_row)
    sdists = {key: file for key, file in reader.sdists("deepspeed").items() if key >= OLDEST_DEEPSPEED}
    after += section("deepspeed", known.get("deepspeed", {}), sdists, reader.deepspeed_row)
    for name in shipped_rows()["extension"]:
        sdists = {key: file for key, file in reader.sdists(name).items() if key >= OLDEST_EXTENSION}
        after += section(f"sdist.{name}", known.get("sdist", {}).get(name, {}), sdists, reader.extension_row)
    after += _released(reader, progress)

    parse_table(shipped_rows() | parse_toml(after, str(path), "bad-table"), f"the refreshed {path}")
    if write and after != before:
        write_atomically(path, after)
    return "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), str(path), str(path), n=0))


def _released(reader: ReleaseReader, progress: Progress) -> str:
    names = shipped_rows()["dated"]["packages"].split()
    with progress.step("Reading the days of release"):
        all_days = in_parallel(reader.series_days, names)
    lines = ["\n[released]\n"]
    for name, days in zip(names, all_days, strict=True):
        recent = " ".join(f"{series}:{day}" for series, day in days.items() if day >= OLDEST_DAY)
        lines.append(f'{name} = "{recent}"\n')
    return "".join(lines)
