"""Load the table's files in `data/`, a site's overlay and the recorded builds into a Table."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from dsenv.model.arguments import as_path
from dsenv.model.machine import PLATFORMS
from dsenv.model.parts import PARTS
from dsenv.table import binaries, extensions, packages, read_rows, read_rules
from dsenv.table.model import RecordedBuild, Table
from dsenv.table.rows import Library, Series, Toolkit, Torch
from dsenv.table.settings import read_setting
from dsenv.util.files import data_file
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text

FORMAT = 1
FILES = ("compat.toml", "packages.toml", "compiled.toml")
_CODE = "bad-table"
_SECTIONS = (
    "format", "prefer", "drivers", "cuda", "gpu", "toolkit", "retired-toolkit", "pytorch-index", "library", "op",
    "setting", "rule", "cap", "defect", "caution", "other-maker", "nvcc", "torch", "deepspeed",
)  # fmt: skip


def load_table(overlay: str | Path | None = None) -> Table:
    """Return the table that ships with dsenv, with a site's own rows laid over it if `overlay` names a file."""
    if overlay is None:
        return shipped_table()
    overlay = as_path("table", overlay)
    return parse_table(_laid_over(shipped_rows(), read_data(Path(overlay))), str(overlay))


@cache
def shipped_table() -> Table:
    return parse_table(shipped_rows(), "compat.toml")


def shipped_rows() -> dict[str, Any]:
    return {key: rows for name in FILES for key, rows in shipped_data(name).items()}


@cache
def shipped_data(name: str) -> dict[str, Any]:
    """Return the parsed content of one of dsenv's own files in `data/`. Do not change it."""
    return parse_toml(data_file(name).read_text(encoding="utf-8"), name, _CODE)


def read_data(path: Path) -> dict[str, Any]:
    """Return the parsed content of a file in the table's format."""
    data = parse_toml(read_text(path, "table"), str(path), _CODE)
    Element(data, str(path), _CODE).check_format(FORMAT)
    return data


def _laid_over(base: dict[str, Any], overlay: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `overlay` laid over it, key by key at every depth."""
    result = dict(base)
    for key, value in overlay.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = _laid_over(base[key], value)
        else:
            result[key] = value
    return result


def parse_table(data: dict[str, Any], origin: str) -> Table:
    root = Element(data, origin, _CODE).only(*_SECTIONS, *packages.SECTIONS, *binaries.SECTIONS, *extensions.SECTIONS)
    prefer = root["prefer"].only("python", "gxx", "torch-family")
    drivers = root["drivers"].only("branches", "assumed", "arm-only")
    ops = {key.text(): read_rows.read_op(key, row) for key, row in root["op"].items()}
    table = Table(
        torches=(),
        toolkits=(),
        deepspeeds=tuple(read_rows.read_deepspeed(key, row) for key, row in root["deepspeed"].items()),
        gxxs=tuple(map(Series, prefer["gxx"].words(Version))),
        pythons=tuple(map(Series, prefer["python"].words(Version))),
        floors={key.parse(int): read_rows.read_driver_floor(row) for key, row in root["cuda"].items()},
        branches=tuple(sorted(drivers["branches"].words(int))),
        assumed_branch=drivers["assumed"].integer(),
        arm_only=drivers["arm-only"].texts(),
        generations=tuple(read_rows.read_generation(key, row) for key, row in root["gpu"].items()),
        rules=tuple(read_rules.read_rule(key, row) for key, row in root["rule"].items()),
        caps=(
            *(read_rules.read_cap(key, row) for key, row in root["cap"].items()),
            *(read_rules.read_defect(key, row) for key, row in root["defect"].items()),
        ),
        cautions=tuple(read_rules.read_caution(key, row) for key, row in root["caution"].items()),
        other_makers={key.text(): row.pattern() for key, row in root["other-maker"].items()},
        ops=ops,
        settings=tuple(read_setting(row, ops) for _, row in root["setting"].items()),
        libraries=tuple(Library(key.text(), row.text()) for key, row in root["library"].items()),
        torch_family=prefer["torch-family"].words(str),
        packages=packages.read_package_rows(root),
        binaries=binaries.read_binary_rows(root),
        extensions=extensions.read_extensions(root),
        builds=_recorded_builds(),
    )
    # These rows need the driver floors, and so come second.
    return replace(
        table,
        torches=_torches(table, root),
        toolkits=_toolkits(table, root),
        retired_toolkits=_retired_toolkits(table, root),
    )


def _torches(table: Table, root: Element) -> tuple[Torch, ...]:
    on_pypi = []
    for platform, releases in root["torch"].items():
        for key, row in releases.items():
            on_pypi.append(read_rows.read_torch(table, platform.choice(PLATFORMS), key, row))
    on_index = []
    for _, row in root["pytorch-index"].items():
        on_index += read_rows.read_index_torches(table, row, on_pypi)
    return (*on_pypi, *on_index)


def _toolkits(table: Table, root: Element) -> tuple[Toolkit, ...]:
    names = dict.fromkeys(key.text() for key, _ in (*root["toolkit"].items(), *root["nvcc"].items()))
    return tuple(read_rows.read_toolkit(table, name, root["toolkit"][name], root["nvcc"][name]) for name in names)


def _retired_toolkits(table: Table, root: Element) -> tuple[Toolkit, ...]:
    rows = root["retired-toolkit"].items()
    return tuple(read_rows.read_toolkit(table, key.text(), row, root["nvcc"][key.text()]) for key, row in rows)


@cache
def _recorded_builds() -> tuple[RecordedBuild, ...]:
    root = Element(shipped_data("builds.toml"), "builds.toml", _CODE)
    # Another site's toolkit may have other files.
    rows = [row for _, row in root["stack"].items() if row["passed"].flag() and not row["site-toolkit"]]
    return tuple(
        RecordedBuild(row["platform"].text(), {part: row[part].parse(Version) for part in PARTS if row[part].text("")})
        for row in (*rows, *root["earlier"])
    )
