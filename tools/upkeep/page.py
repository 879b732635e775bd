"""The docs page that shows `builds.toml`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

_INTRODUCTION = """\
# Recorded builds

`make matrix` writes this page from `data/builds.toml`. For each row it solved a lock from PyPI and conda-forge,
created the environment and ran the proof, on Linux x86_64 with no GPU. So "build" means that the ops compiled,
linked and loaded for that compute capability; nothing here ran on a GPU.
[Internals](../internals.md#keeping-the-table-current) says how to add a row.

## Stacks

These are the stacks that `dsenv plan` calls `built`, and prefers. So are those that a row had before it moved on to
a newer release, which `builds.toml` lists under `earlier`.
"""
_CUDA_11 = """\
## Stacks on CUDA 11

These were built with a site's toolkit, through `--cuda-home`, and the whole proof ran on the packages named. Their
locks still say `derived`: another site's toolkit, or nvidia's conda packages, may hold other files.
"""
_FORBIDDEN = """\
## Forbidden stacks

Each was solved with its rule taken out of the table, to see that it really fails.
"""
_BOUNDARIES = """\
## Boundaries of the package rules

One check of the proof was run on two neighbouring releases of a package, with the rule taken out of the table. All
training ran on the CPU.
"""
_PARTS = ("torch", "deepspeed", "cuda", "gxx", "python", "gpu")
_TITLES = ("torch", "DeepSpeed", "nvcc", "g++", "Python", "for GPU")


def markdown_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (titles, ["---"] * len(titles), *rows)
    return "".join(f"| {' | '.join(cell.replace('|', '/') or '-' for cell in line)} |\n" for line in lines)


def _error(record: dict[str, Any]) -> str:
    return "`" + " ".join(record.get("error", "").replace("`", "'").split())[:170] + "`"


def _parts(record: dict[str, Any]) -> list[str]:
    cuda = record.get("site-toolkit", record["cuda"])
    return [cuda if part == "cuda" else record[part] for part in _PARTS]


def _result(record: dict[str, Any]) -> str:
    return f"passed ({record['level']})" if record["passed"] else f"**failed**: {_error(record)}"


def builds_page(builds: dict[str, Any]) -> str:
    records = builds.get("stack", {}).values()
    stacks = [
        [*_parts(record), record["ops"].replace(" ", ", "), _result(record)]
        for record in records
        if "site-toolkit" not in record
    ]
    on_cuda_11 = [
        [
            *_parts(record),
            record.get("project", ""),
            _result(record),
            "; ".join(record.get("checks", ())),
        ]
        for record in records
        if "site-toolkit" in record
    ]
    forbidden = [
        [
            name,
            *_parts(record),
            _error(record) if record["failed-as-expected"] else "**did not fail as expected**",
        ]
        for name, record in builds.get("forbidden", {}).items()
    ]
    boundaries = [
        [
            *(record[key] for key in ("rule", "package", "works", "fails")),
            " ".join(f"`{text}`" for text in record["beside"]),
            record["check"],
            _error(record),
        ]
        for record in builds.get("boundary", {}).values()
    ]
    return "\n".join(
        (
            _INTRODUCTION,
            markdown_table((*_TITLES, "ops", "result"), stacks),
            _CUDA_11,
            markdown_table((*_TITLES, "project", "result", "its checks that passed"), on_cuda_11),
            _FORBIDDEN,
            markdown_table(("rule", *_TITLES, "first error"), forbidden),
            _BOUNDARIES,
            markdown_table(("rule", "package", "works", "fails", "beside", "check", "error"), boundaries),
        )
    )
