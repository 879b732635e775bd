"""Turn what the user gave into what the solver needs: a request with its files read in."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.errors import InputError
from dsenv.fetch.addresses import address_for_lock, without_options
from dsenv.fetch.site import Site
from dsenv.fetch.urls import channel_name, index_alias, local_path, without_secrets
from dsenv.inputs.declarations import BAD_INPUT, Declarations, Declared
from dsenv.inputs.digest import inputs_digest
from dsenv.inputs.gather import gather
from dsenv.inputs.requirement import UNNAMED, UNSET_ADDRESS
from dsenv.model.parts import Part
from dsenv.model.request import Request, version_ranges
from dsenv.model.requirements import USUAL_PYTHON, marker_may_apply, parse_requirement


@dataclass(frozen=True)
class Inputs:
    recorded: Request  # what the user gave, as the lock records it: without addresses or credentials
    request: Request  # with its files read in
    base: Path  # where relative paths start
    digest: str = ""  # of what the files mean; "" without files
    site: Site = field(default_factory=Site)  # the addresses that the files give
    warnings: tuple[str, ...] = ()
    declared: tuple[Declared, ...] = ()  # the requirements, constraints and overrides, each with its place
    python_markers: tuple[Marker, ...] = ()  # for a Python that judges these otherwise, the files mean something else
    format_1_digest: str = ""  # what lock format 1 has in place of `digest`

    @property
    def address_variables(self) -> list[str]:
        """The variables that packages' addresses start with."""
        return [entry.starts_with for entry in self.declared if entry.starts_with]


def read_inputs(
    given: Request,
    base: Path,
    platform: str,
    name_of: Callable[[str], str] | None = None,
    drafts: Mapping[Path, str] | None = None,
    python: Version = USUAL_PYTHON,
) -> Inputs:
    """Read the files that `given` names. Nothing here uses the network.

    `name_of` gives the name of a package that is known only by its address. Without it, such a package is UNNAMED.
    `drafts` has texts that stand in for files, by their resolved paths. Markers that choose among a package's sources
    are judged for `python`.
    """
    declared = gather(given, base, platform, drafts or {}, python)
    has_files = given.files or given.constraint_files
    digest = inputs_digest(declared, base) if has_files else ""
    format_1_digest = inputs_digest(declared, base, of_format_1=True) if has_files else ""
    if given.default_sources_only:
        _drop_other_sources(declared)
    _apply_overrides(declared)
    declared.requirements = [
        entry for entry in declared.requirements if not entry.address or declared.applies(_marker_of(entry))
    ]
    overrides = [replace(entry, is_override=True) for entry in declared.overrides]
    name_of = cache(name_of or (lambda address: UNNAMED))
    return Inputs(
        recorded=recordable(given),
        request=_to_request(given, declared, name_of),
        base=base,
        digest=digest,
        site=_to_site(declared, name_of),
        warnings=tuple(dict.fromkeys(declared.warnings)),
        declared=(*declared.requirements, *declared.constraints, *overrides),
        python_markers=tuple(declared.python_markers),
        format_1_digest=format_1_digest,
    )


def _marker_of(entry: Declared) -> Marker | None:
    return parse_requirement(UNNAMED + entry.marker if entry.unnamed else entry.text).marker


def _apply_overrides(declared: Declarations) -> None:
    """As in uv, an override also replaces the range in the project's own requirement. An address becomes one."""
    for override in list(declared.overrides):
        if override.unnamed:
            override.location.fail("an override must name its package", f'Write "NAME @ {override.text}".')
        wanted = parse_requirement(override.text)
        if not declared.applies(wanted.marker):
            continue
        for at, entry in enumerate(declared.requirements):
            if entry.name == wanted.name and not parse_requirement(entry.text).url:
                own = parse_requirement(entry.text)
                if own.specifier.is_disjoint(wanted.specifier):
                    declared.warn(entry.location, f"{entry.text} gives way to the override {override.text}")
                own.specifier = SpecifierSet()
                declared.requirements[at] = replace(entry, text=str(own))
        if wanted.url:
            declared.requirements.append(override)
            wanted.url = None
            declared.overrides[declared.overrides.index(override)] = replace(override, text=str(wanted))


def _to_request(given: Request, declared: Declarations, name_of: Callable[[str], str]) -> Request:
    def text_of(entry: Declared) -> str:
        if entry.unnamed:
            return f"{name_of(entry.text)}{entry.extras} @ {entry.text}{entry.marker}"
        return entry.text

    def texts(entries: list[Declared], *, editable: bool = False) -> tuple[str, ...]:
        return tuple(dict.fromkeys(text_of(entry) for entry in entries if entry.editable == editable))

    def version_range(part: Part) -> str:
        """An option outranks the files, and several files' ranges all hold."""
        from_files = dict.fromkeys(text for text in declared.version_ranges[part] if text)
        return version_ranges(given)[part] or ",".join(from_files)

    torch_variant = given.torch_variant or _one_torch_variant(declared)
    return replace(
        given,
        files=(),
        constraint_files=(),
        requirements=texts(declared.requirements),
        editables=texts(declared.requirements, editable=True),
        constraints=texts(declared.constraints),
        overrides=texts(declared.overrides),
        conda=texts(declared.conda),
        channels=tuple(declared.channels),
        indexes=tuple(declared.indexes),
        pinned_indexes=tuple(f"{package}={alias}" for package, alias in declared.pinned_indexes.items()),
        python=version_range("python"),
        cuda="" if given.cuda_home else version_range("cuda"),
        gxx=version_range("gxx"),
        torch_variant=torch_variant,
    )


def _one_torch_variant(declared: Declarations) -> str:
    if len(declared.torch_variants) > 1:
        asked = " and ".join(f"{variant} ({location})" for variant, location in declared.torch_variants.items())
        raise InputError(BAD_INPUT, f"The inputs ask for different builds of torch: {asked}.", "Keep one of them.")
    return next(iter(declared.torch_variants), "")


def _hashes(declared: Declarations, name_of: Callable[[str], str]) -> dict[str, frozenset[str]]:
    """Return the hashes that each package's file may have. Its pins choose among the releases that those are of."""
    hashes: dict[str, frozenset[str]] = {}
    for entry in (*declared.requirements, *declared.constraints):
        if entry.hashes and marker_may_apply(_marker_of(entry), declared.platform):
            name = entry.name or canonicalize_name(name_of(entry.text))
            hashes[name] = hashes.get(name, frozenset()) | entry.hashes
    return hashes


def _to_site(declared: Declarations, name_of: Callable[[str], str]) -> Site:
    packages = {}
    for entry in declared.requirements:
        address = entry.address
        if address and not local_path(address) and UNSET_ADDRESS not in address:
            packages[address_for_lock(address, [entry.starts_with])] = without_options(address)
    return Site(
        index_url=declared.index_urls.get(declared.main_index, ""),
        indexes=declared.index_urls,
        # Where the site has its own mirror of PyPI, a file's index is still asked for the packages that are its own.
        extra_indexes=(declared.main_index,) if declared.main_index else (),
        channels=declared.channel_urls,
        find_links=tuple(declared.find_links),
        packages=packages,
        integrity=replace(declared.integrity, hashes=_hashes(declared, name_of)),
    )


def recordable(given: Request) -> Request:
    """Return the request as a lock records it."""
    return replace(
        given,
        channels=tuple(map(channel_name, given.channels)),
        conda=tuple(re.sub(r"^\w+://\S*/(?=[^/]+::)", "", spec) for spec in given.conda),
        requirements=tuple(map(without_secrets, given.requirements)),
        constraints=tuple(map(without_secrets, given.constraints)),
        overrides=tuple(map(without_secrets, given.overrides)),
        editables=tuple(map(without_secrets, given.editables)),
        find_links=tuple(dict.fromkeys(map(_recordable_place, given.find_links))),
    )


def _recordable_place(place: str) -> str:
    return index_alias(place) if "://" in place else place


def _drop_other_sources(declared: Declarations) -> None:
    """Remove whatever is not from PyPI, conda-forge or a local path, with a warning for each."""
    declared.requirements = _keeping(declared, declared.requirements, _is_from_pypi_or_path)
    declared.conda = _keeping(declared, declared.conda, lambda spec: "::" not in spec.text)
    for kind, sources in (("channel", declared.channels), ("index", declared.indexes)):
        for name, location in sources.items():
            declared.warn(location, f"the {kind} {declared.index_urls.get(name, name)} is left out")
        sources.clear()
    for url in [url for url in declared.find_links if not local_path(url)]:
        declared.warn(declared.find_links.pop(url), f"the page {url} is left out")
    for package, alias in declared.pinned_indexes.items():
        declared.warnings.append(f"{package} is taken from PyPI, not from {alias}.")
    declared.pinned_indexes.clear()
    declared.main_index = ""


def _keeping(declared: Declarations, entries: list[Declared], is_kept: Callable[[Declared], bool]) -> list[Declared]:
    kept = []
    for entry in entries:
        if is_kept(entry):
            kept.append(entry)
        else:
            declared.warn(entry.location, f"left out, as it is not from PyPI or conda-forge: {entry.text}")
    return kept


def _is_from_pypi_or_path(entry: Declared) -> bool:
    address = entry.address
    return not address or local_path(address) is not None
