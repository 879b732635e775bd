"""Tell uv what DeepSpeed requires. That comes from the table, as its setup.py answers differently on each machine."""

from __future__ import annotations

from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsenv.fetch.direct import fetch_source
from dsenv.fetch.index import sdists_by_version
from dsenv.metadata import deepspeed_sdist
from dsenv.model.request import PYPI, Request
from dsenv.resolve.uv.query import KnownMetadata
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.problem import Problem
from dsenv.table.rows import DeepSpeed
from dsenv.util.progress import Progress


def declare_deepspeed(resolver: PypiResolver, problem: Problem, progress: Progress) -> None:
    has_extras = any(wanted.name == "deepspeed" and wanted.extras for wanted in problem.request.wanted)
    likeliest = problem.best_answer() if has_extras else None
    for_extras = (
        requirements_of_extras(resolver, problem.request, likeliest["deepspeed"], progress) if likeliest else []
    )
    for row in problem.table.deepspeeds:
        resolver.declare(KnownMetadata("deepspeed", str(row), (*row.requires, *for_extras)))


def requirements_of_extras(resolver: PypiResolver, request: Request, row: DeepSpeed, progress: Progress) -> list[str]:
    """Return what the extras that the user asked for add, going by the sources of the release `row`."""
    asked = [wanted for wanted in request.wanted if wanted.name == "deepspeed" and wanted.extras]
    if not asked:
        return []
    offered = deepspeed_sdist.read_extras(_sources(resolver, asked, row))
    by_name = {canonicalize_name(name): requirements for name, requirements in offered.items()}
    added = []
    for extra in sorted({canonicalize_name(extra) for wanted in asked for extra in wanted.extras}):
        if extra in by_name:
            added += by_name[extra]
        else:
            progress.warn(f"DeepSpeed {row} has no extra named {extra!r} that installs anything.")
    return added


def _sources(resolver: PypiResolver, asked: Sequence[Requirement], row: DeepSpeed) -> deepspeed_sdist.Sources:
    if fork := asked[0].url:
        return deepspeed_sdist.read_sources(*fetch_source(resolver.downloads, fork))
    sdist = sdists_by_version(resolver.indexes.files(PYPI, "deepspeed"))[row.version]
    return deepspeed_sdist.read_sources(resolver.downloads.fetch(sdist.url, sdist.name, resolver.indexes.sha256(sdist)))
