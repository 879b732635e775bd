"""Turn what the user gave into a problem for the solver. Settings and the network are touched only if needed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from packaging.version import Version

from dsenv.context import Context
from dsenv.errors import InputError, NoFitError
from dsenv.fetch.addresses import TOKEN_HINT, address_in, unset_address_error
from dsenv.fetch.urls import LINKS_ALIAS, index_alias
from dsenv.inputs.ds_config import ops_to_build, read_ds_config
from dsenv.inputs.read import Inputs, read_inputs
from dsenv.inputs.requirement import UNNAMED, UNSET_ADDRESS
from dsenv.lock.check.integrity import INTEGRITY
from dsenv.lock.faults import KNOWN_FAULT
from dsenv.lock.model import Lock, python_of
from dsenv.lock.sources import SOURCE_CHANGED
from dsenv.masking import tokens_in_package_address
from dsenv.metadata.new_rows import extend_table
from dsenv.model.cutoff import parse_cutoff
from dsenv.model.integrity import Integrity
from dsenv.model.machine import Target
from dsenv.model.request import PYPI, Request
from dsenv.model.requirements import allows_series, marker_applies, newest_allowed, version_range
from dsenv.stack.problem import Problem
from dsenv.table.model import Table

if TYPE_CHECKING:
    from dsenv.resolve.previous.pins import PreviousPins

T = TypeVar("T")


@dataclass(frozen=True)
class Prepared:
    context: Context  # with the addresses that the input files give
    inputs: Inputs
    problem: Problem
    warnings: tuple[str, ...]  # already reported


def for_some_python(
    context: Context,
    target: Target,
    given: Request,
    base: Path,
    previous: PreviousPins | None,
    work: Callable[[Prepared], T],
) -> T:
    """Prepare the problem, and return what `work` makes of it.

    Where the files give a package another source on another Python, each meaning of the files is tried in turn.
    """
    kept = previous.lock.stack.python if previous else ""
    pythons = sorted((row.version for row in context.table.pythons), key=lambda python: str(python) != kept)
    likeliest = next(iter(_allowed(pythons, given.python)), pythons[0])
    inputs = _read(context, target, given, base, newest_allowed(likeliest, given.python))
    if not inputs.python_markers:
        return work(_prepared(context, target, inputs, previous))
    wanted = inputs.request.python
    groups: dict[tuple[bool, ...], list[Version]] = defaultdict(list)
    for series in _allowed(pythons, wanted) or [likeliest]:
        python = newest_allowed(series, wanted)
        groups[tuple(marker_applies(marker, target.platform, python) for marker in inputs.python_markers)].append(
            series
        )
    failures = []
    for group in groups.values():
        inputs = _read(context, target, given, base, newest_allowed(group[0], wanted))
        if len(groups) > 1:
            inputs = replace(inputs, request=replace(inputs.request, python=_narrowed(wanted, group, pythons)))
        try:
            return work(_prepared(context, target, inputs, previous))
        except NoFitError as error:
            if error.code == SOURCE_CHANGED:
                raise
            failures.append(error)
    raise failures[0]


def prepare(context: Context, lock: Lock, base: Path) -> Prepared:
    """Return the problem that a lock is an answer to."""
    return _prepared(context, lock.target, _read(context, lock.target, lock.request, base, python_of(lock)), None)


def _allowed(pythons: list[Version], wanted: str) -> list[Version]:
    return [series for series in pythons if allows_series(version_range("python", wanted), series)]


def _narrowed(wanted: str, group: list[Version], pythons: list[Version]) -> str:
    """Return the range `wanted`, with only the series in `group` left in it."""
    oldest, newest = min(group), max(group)
    gaps = [f"!={series}.*" for series in pythons if oldest < series < newest and series not in group]
    limits = ",".join([f">={oldest}", f"<3.{newest.minor + 1}", *gaps])
    return str(version_range("python", wanted) & limits)


def _read(context: Context, target: Target, given: Request, base: Path, python: Version) -> Inputs:
    inputs = read_inputs(given, base, target.platform, partial(_name_of_package_at, context), context.drafts, python)
    for variable in inputs.address_variables:
        if not address_in(variable):
            raise unset_address_error(variable)
    return inputs


def _prepared(context: Context, target: Target, inputs: Inputs, previous: PreviousPins | None) -> Prepared:
    """Add the rows that the table lacks, and set the problem up."""
    warnings: list[str] = []

    def warn(messages: Iterable[str]) -> None:
        """Report at once, as a refusal may follow that they explain."""
        for message in messages:
            warnings.append(message)
            context.progress.warn(message)

    warn(inputs.warnings)
    context = context.with_project_site(inputs.site)
    _check_links_are_known(context, inputs.request)
    _check_addresses_have_no_token(inputs)
    request = previous.at_locked_commits(inputs) if previous else inputs.request
    config_ops = ops_to_build(request.ds_configs, inputs.base, context.table, has_gpu=bool(target.gpus))
    request = _within_limits(replace(request, ops=(*request.ops, *config_ops)), context.site.integrity)
    if request.conda:
        from dsenv.resolve.torch_dependents import move_to_pypi

        request, moved = move_to_pypi(request, context.site, target.platform)
        warn(moved)
    if request.indexes and not context.site.integrity.no_index:
        request = _without_pypi_as_private_index(context, request)
    _check_use_site(context.table, request)
    _refuse_namesakes(context, request)
    table, new_rows = extend_table(context, target, request)
    warn(new_rows)
    configs = [read_ds_config(name, inputs.base) for name in request.ds_configs]
    problem = Problem.of(table.for_configs(configs, may_have_others=bool(request.entries)), target, request)
    if request.entries or request.notes:
        from dsenv.inputs.source.facts import read_project_facts

        project, skipped = read_project_facts(request, inputs.base, table.packages)
        warn(skipped)
        problem = replace(problem, project=project)
    return Prepared(context, inputs, problem, tuple(warnings))


def _within_limits(request: Request, integrity: Integrity) -> Request:
    """Return the request with the limits that bear on the stack. Refuse those that no stack can meet."""
    if place := integrity.why_no_build("deepspeed"):
        is_named = any(wanted.name == "deepspeed" and wanted.url for wanted in request.wanted)
        if not (is_named or request.find_links or request.indexes or integrity.no_index):
            message = f"{place} allows only wheels, and DeepSpeed publishes none."
            raise NoFitError(INTEGRITY, message, "Make an exception beside it: `--no-binary deepspeed`.")
    cutoffs = [text for text in (request.exclude_newer, integrity.exclude_newer) if text]
    return replace(
        request,
        exclude_newer=min(cutoffs, key=parse_cutoff, default=""),
        no_prebuilt=request.no_prebuilt or bool(integrity.no_index),
    )


def _check_links_are_known(context: Context, given: Request) -> None:
    """A lock records a page of --find-links without its address. Solving without the page would drop its wheels."""
    for alias in filter(LINKS_ALIAS.fullmatch, given.find_links):
        if alias not in map(index_alias, context.site.find_links):
            message = "The lock was solved with a page of --find-links, which has no address on this machine."
            raise InputError("unknown-index", message, "Pass the same --find-links URL again, or set DSENV_FIND_LINKS.")


def _check_addresses_have_no_token(inputs: Inputs) -> None:
    """The lock must hold a package's own address."""
    for entry in inputs.declared:
        address = entry.address
        if not entry.starts_with and not address.startswith("git+") and tokens_in_package_address(address):
            entry.location.fail(f"{address} has a token in its path, which would be written into the lock", TOKEN_HINT)


def _check_use_site(table: Table, request: Request) -> None:
    known = dict.fromkeys(native.name for native in table.binaries.natives)
    for name in request.use_site:
        if name not in known:
            raise InputError("bad-request", f"--use-site takes {' or '.join(known)}, not {name!r}.")


def _refuse_namesakes(context: Context, request: Request) -> None:
    """Refuse early, as the wrong package may well fail to resolve. Another source may have the right one."""
    site, namesakes = context.site, context.table.binaries.namesakes
    if request.indexes or request.pinned_indexes or request.find_links or site.extra_indexes or site.find_links:
        return
    for wanted in request.wanted:
        rule = f"namesake-{wanted.name}"
        if wanted.name in namesakes and not wanted.url and rule not in request.accept:
            raise NoFitError(
                KNOWN_FAULT, f"{namesakes[wanted.name]}.", f"To lock it all the same, pass --accept {rule}."
            )


def _name_of_package_at(context: Context, address: str) -> str:
    from dsenv.fetch.direct import fetch_source
    from dsenv.metadata.source_package import read_source_package

    if UNSET_ADDRESS in address:  # that is reported once all is read
        return UNNAMED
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
