"""Read a request's files into it: from what the user said to what the solver needs."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.fetch.site import Site
from dsenv.fetch.urls import local_path, without_credentials
from dsenv.model.request import Request
from dsenv.project import conda_files
from dsenv.project.collected import Collected, Item, Place
from dsenv.project.conda_specs import CondaReader, channel_name, read_channel
from dsenv.project.pyproject import Pyproject
from dsenv.project.requirement import is_address, read_requirement
from dsenv.project.requirements_file import read_pip_text
from dsenv.util.text import read_text

_MOST_INCLUDES = 20


@dataclass(frozen=True)
class Inputs:
    given: Request  # as the lock records it
    request: Request  # with its files read in
    base: Path
    digest: str = ""
    site: Site = field(default_factory=Site)  # addresses that the files give
    warnings: tuple[str, ...] = ()


def _no_name(address: str) -> str:
    return "unnamed"


def expand(given: Request, base: Path, platform: str, name_of: Callable[[str], str] = _no_name) -> Inputs:
    """`name_of` reads the name of a package that is known only by its address. Nothing else uses the network."""
    into = _collect(given, base, platform)
    digest = _digest(into, base) if given.files or given.constraint_files else ""
    if given.default_sources_only:
        _drop_other_sources(into)
    if len(into.variants) > 1 and not given.torch_variant:
        asked = " and ".join(f"{variant} ({place})" for variant, place in into.variants.items())
        raise InputError("bad-input", f"The inputs ask for different builds of torch: {asked}.", "Keep one of them.")

    def spelt(items: list[Item], editable: bool = False) -> tuple[str, ...]:
        chosen = (item for item in items if item.editable == editable)
        texts = (
            f"{name_of(item.text)}{item.suffix} @ {item.text}{item.marker}" if item.unnamed else item.text
            for item in chosen
        )
        return tuple(dict.fromkeys(texts))

    def version(part: str) -> str:
        return getattr(given, part) or ",".join(dict.fromkeys(filter(None, into.versions[part])))

    request = replace(
        given,
        files=(),
        constraint_files=(),
        requirements=spelt(into.requirements),
        editables=spelt(into.requirements, editable=True),
        constraints=spelt(into.constraints),
        conda=spelt(into.conda),
        channels=tuple(into.channels),
        indexes=tuple(into.indexes),
        pinned_indexes=tuple(f"{package}={alias}" for package, alias in into.pinned_indexes.items()),
        python=version("python"),
        cuda="" if given.cuda_home else version("cuda"),
        gxx=version("gxx"),
        torch_variant=given.torch_variant or next(iter(into.variants), ""),
    )
    # Where the site has its own mirror of PyPI, a file's index is still asked for the packages that are its own.
    extras = (into.main_index,) if into.main_index else ()
    main = into.index_urls.get(into.main_index, "")
    site = Site(index_url=main, indexes=into.index_urls, extra_indexes=extras, channels=into.channel_urls)
    return Inputs(_recordable(given), request, base, digest, site, tuple(dict.fromkeys(into.warnings)))


def _collect(given: Request, base: Path, platform: str) -> Collected:
    into, here = Collected(platform), Place(base)
    reading: list[Path] = []
    offered: set[tuple[str, str]] = set()

    def include(path: Path, named_at: Place, constraints: bool) -> None:
        if path.resolve() in reading or len(reading) > _MOST_INCLUDES:
            named_at.fail(f"including {path.name} leads in a circle, or more than {_MOST_INCLUDES} files deep")
        shown = os.path.relpath(path)
        try:
            text = read_text(Path(shown), "input file")
        except InputError as error:
            raise InputError(error.code, f"{named_at}: {error.message}" if named_at.file else error.message) from error
        reading.append(path.resolve())
        place = Place(path.parent, shown)
        if not text.strip():
            into.warn(place, "is empty")
        if path.suffix.lower() == ".toml" or re.search(r"^\[(project|tool|dependency-groups)\b", text, re.MULTILINE):
            offered.update(Pyproject(text, place, into, include).read(given.extras, given.groups))
        elif path.suffix.lower() in (".yml", ".yaml") or re.search(r"(?mi)^(dependencies|metadata):", text):
            conda_files.read_yaml(text, place, into, include)
        elif conda_files.is_conda_listing(text):
            conda_files.read_listing(text, place, into, include)
        else:
            read_pip_text(text, place, into, include, constraints=constraints)
        reading.pop()

    for texts, items, editable in (
        (given.requirements, into.requirements, False),
        (given.editables, into.requirements, True),
        (given.constraints, into.constraints, False),
    ):
        items.extend(item for text in texts if (item := read_requirement(text, here, into, editable=editable)))
    reader = CondaReader(into)
    for spec in given.conda:
        reader.read(spec, here)
    reader.finish()
    for channel in given.channels:
        read_channel(channel, here, into)
    into.indexes |= dict.fromkeys(given.indexes, here)
    into.pinned_indexes |= {
        canonicalize_name(pair.partition("=")[0]): pair.partition("=")[2] for pair in given.pinned_indexes
    }
    for names, constraints in ((given.files, False), (given.constraint_files, True)):
        for name in names:
            include(base / name, here, constraints)
    for kind, names in (("extra", given.extras), ("group", given.groups)):
        for name in names:
            if (kind, canonicalize_name(name)) not in offered:
                known = ", ".join(sorted(other for other_kind, other in offered if other_kind == kind)) or "none"
                raise InputError(
                    "bad-input", f"No pyproject.toml among the inputs has the {kind} {name!r}.", f"They have: {known}."
                )
    return into


def _drop_other_sources(into: Collected) -> None:
    def is_remote(item: Item) -> bool:
        address = item.text if item.unnamed else item.text.partition("@ ")[2]
        return bool(address) and not local_path(address)

    for items, elsewhere in ((into.requirements, is_remote), (into.conda, lambda item: "::" in item.text)):
        for item in filter(elsewhere, items):
            into.warn(item.place, f"left out, as it is not from PyPI or conda-forge: {item.text}")
        items[:] = [item for item in items if not elsewhere(item)]
    for kind, sources in (("channel", into.channels), ("index", into.indexes)):
        for name, place in sources.items():
            into.warn(place, f"the {kind} {into.index_urls.get(name, name)} is left out")
        sources.clear()
    into.warnings += [
        f"{package} is taken from PyPI, not from {alias}." for package, alias in into.pinned_indexes.items()
    ]
    into.pinned_indexes.clear()
    into.main_index = ""


def _digest(into: Collected, base: Path) -> str:
    """Of what the inputs mean: comments, order, spelling, credentials and the project's place do not count."""

    def portable(item: Item) -> str:
        text = re.sub(r"file://[^\s#]+", lambda found: os.path.relpath(local_path(found[0]) or "", base), item.text)
        return f"{_public(text)}{item.suffix}{item.marker}{' editable' * item.editable}"

    sections = {
        "requirements": map(portable, into.requirements),
        "constraints": map(portable, into.constraints),
        "conda": map(portable, into.conda),
        "sources": (
            " ".join(into.channels),
            " ".join(into.indexes),
            *map("=".join, into.pinned_indexes.items()),
            *into.variants,
        ),
        **into.versions,
    }
    lines = sorted({f"{title}: {entry}" for title, entries in sections.items() for entry in entries if entry})
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _public(text: str) -> str:
    return re.sub(r"(?<=://)([^\s?]*)\?[^\s#]*", r"\1", without_credentials(text))


def _recordable(given: Request) -> Request:
    return replace(
        given,
        channels=tuple(map(channel_name, given.channels)),
        conda=tuple(re.sub(r"^\w+://\S*/(?=[^/]+::)", "", spec) for spec in given.conda),
        requirements=tuple(map(_public, given.requirements)),
        editables=tuple(map(_public, given.editables)),
    )


def rebased(request: Request, old: Path, new: Path) -> Request:
    """The same request with its paths relative to `new` instead of `old`."""

    def path(text: str) -> str:
        return os.path.relpath(old / Path(text).expanduser(), new)

    def requirement(text: str, editable: bool = False) -> str:
        named = re.fullmatch(
            r"([A-Za-z0-9][\w.-]*\s*(?:\[[^\]]*\])?\s*@\s*)?(.*?)(\[[^\]/]*\])?(\s+;.*)?", text.strip(), re.DOTALL
        )
        assert named
        head, address, *tail = (part or "" for part in named.groups())
        local = local_path(address) or (address if "://" not in address and (editable or is_address(address)) else None)
        if not local or address.startswith("git+"):
            return text
        relative = path(str(local))
        return head + (relative if relative.startswith(".") else f"./{relative}") + "".join(tail)

    return replace(
        request,
        files=tuple(map(path, request.files)),
        constraint_files=tuple(map(path, request.constraint_files)),
        requirements=tuple(map(requirement, request.requirements)),
        editables=tuple(requirement(text, True) for text in request.editables),
    )
