"""Turn what the user gave into a problem for the solver. Settings and the network are touched only if needed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dsenv.context import Context
from dsenv.errors import InputError
from dsenv.fetch.urls import LINKS_ALIAS, index_alias
from dsenv.metadata.new_rows import extend_table
from dsenv.model.machine import Target
from dsenv.model.request import PYPI, Request
from dsenv.project.ds_config import ops_to_build
from dsenv.project.inputs import Inputs, read_inputs
from dsenv.stack.problem import Problem
from dsenv.table.model import Table

if TYPE_CHECKING:
    from dsenv.resolve.previous_pins import PreviousPins


@dataclass(frozen=True)
class Prepared:
    context: Context  # with the addresses that the input files give
    inputs: Inputs
    problem: Problem
    warnings: tuple[str, ...]  # already reported


def prepare(
    context: Context, target: Target, given: Request, base: Path, previous: PreviousPins | None = None
) -> Prepared:
    """Read the input files from `base`, add the rows that the table lacks, and set the problem up."""
    warnings: list[str] = []

    def warn(messages: Iterable[str]) -> None:
        """Report at once, as a refusal may follow that they explain."""
        for message in messages:
            warnings.append(message)
            context.progress.warn(message)

    inputs = read_inputs(given, base, target.platform, partial(_name_of_package_at, context), context.drafts)
    warn(inputs.warnings)
    context = context.with_project_site(inputs.site)
    _check_links_are_known(context, given)
    request = previous.at_locked_commits(inputs.request) if previous else inputs.request
    config_ops = ops_to_build(request.ds_configs, base, context.table, has_gpu=bool(target.gpus))
    request = replace(request, ops=(*request.ops, *config_ops))
    if request.conda:
        from dsenv.resolve.torch_dependents import move_to_pypi

        request, moved = move_to_pypi(request, context.site, target.platform)
        warn(moved)
    if request.indexes:
        request = _without_pypi_as_private_index(context, request)
    _check_use_site(context.table, request)
    warn(_namesake_warnings(context.table, request))
    table, new_rows = extend_table(context, target, request)
    warn(new_rows)
    return Prepared(context, inputs, Problem.of(table, target, request), tuple(warnings))


def _check_links_are_known(context: Context, given: Request) -> None:
    """A lock records a page of --find-links without its address. Solving without the page would drop its wheels."""
    for alias in filter(LINKS_ALIAS.fullmatch, given.find_links):
        if alias not in map(index_alias, context.site.find_links):
            message = "The lock was solved with a page of --find-links, which has no address on this machine."
            raise InputError("unknown-index", message, "Pass the same --find-links URL again, or set DSENV_FIND_LINKS.")


def _check_use_site(table: Table, request: Request) -> None:
    known = dict.fromkeys(native.name for native in table.binaries.natives)
    for name in request.use_site:
        if name not in known:
            raise InputError("bad-request", f"--use-site takes {' or '.join(known)}, not {name!r}.")


def _namesake_warnings(table: Table, request: Request) -> list[str]:
    """Warn early, as the wrong package may well fail to resolve. Another source may have the right one."""
    if request.indexes or request.pinned_indexes or request.find_links:
        return []
    names = [wanted.name for wanted in request.wanted if not wanted.url]
    return [f"{table.binaries.namesakes[name]}." for name in names if name in table.binaries.namesakes]


def _name_of_package_at(context: Context, address: str) -> str:
    from dsenv.fetch.direct import fetch_source
    from dsenv.metadata.source_package import read_source_package

    name = read_source_package(*fetch_source(context.downloads, address)).name
    if not name:
        message = f"The package at {address} does not state its name."
        raise InputError("bad-requirement", message, f'Write "NAME @ {address}".')
    return name


def _without_pypi_as_private_index(context: Context, request: Request) -> Request:
    """Requirements files often list PyPI itself as an extra index."""
    from dsenv.fetch.uv import default_index_url

    pypi_urls = {default_index_url().rstrip("/"), context.site.index(PYPI).rstrip("/")}
    private = [name for name in request.indexes if context.site.index(name).rstrip("/") not in pypi_urls]
    return replace(request, indexes=tuple(private))
