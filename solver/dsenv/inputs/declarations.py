"""What the command line and the input files declare, gathered as they are read."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn
from urllib.parse import SplitResult, urlsplit

from packaging.markers import Marker
from packaging.version import Version

from dsenv.errors import InputError
from dsenv.fetch.urls import index_alias, is_torch_index, local_path
from dsenv.inputs.typed import TypedRequirement
from dsenv.model.integrity import NO_LIMITS, Integrity
from dsenv.model.parts import Part
from dsenv.model.requirements import USUAL_PYTHON, marker_applies
from dsenv.util.variables import expand_variables

BAD_INPUT = "bad-input"


@dataclass(frozen=True)
class Location:
    """Where something was declared. Without a file, that is the command line."""

    folder: Path  # where its relative paths start
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        if self.line:
            return f"{self.file}:{self.line}"
        return self.file or "the command line"

    def fail(self, problem: str, hint: str = "") -> NoReturn:
        raise InputError(BAD_INPUT, f"{self}: {problem}.", hint)

    def split_url(self, url: str) -> SplitResult:
        """Return the parts of a URL that was declared here, and refuse an invalid one."""
        try:
            return urlsplit(url)
        except ValueError:
            self.fail(f"{url!r} is not a valid address")


@dataclass(frozen=True)
class Declared:
    """One requirement or conda spec."""

    text: str  # PEP 508 or a conda spec. If `unnamed`, a bare address, whose name must still be read from the package.
    location: Location
    unnamed: bool = False
    extras: str = ""  # of an unnamed one, with their brackets
    marker: str = ""  # of an unnamed one, with its semicolon
    editable: bool = False
    is_override: bool = False
    conda_name: str = ""  # of a conda package that is taken from PyPI
    written: str = ""  # of one with variables: its text before they were filled in
    starts_with: str = ""  # the variable that its remote address starts with
    hashes: frozenset[str] = frozenset()  # its file must have one of these sha256, if there are any

    @property
    def name(self) -> str:
        """The package's name. It is "" for an unnamed one."""
        return "" if self.unnamed else re.split(r"[^\w.+-]", re.sub(r"^\S+::", "", self.text), maxsplit=1)[0]

    @property
    def address(self) -> str:
        """It is "" for a package that comes from an index."""
        return self.text if self.unnamed else self.text.partition("@ ")[2].partition(" ")[0]

    def with_extras(self, more: list[str]) -> Declared:
        if self.unnamed:
            return replace(self, extras=TypedRequirement(brackets=self.extras).with_extras(more).brackets)
        return replace(self, text=str(TypedRequirement.parse(self.text).with_extras(more)))


def read_hashes(texts: Iterable[str], location: Location) -> frozenset[str]:
    """Return the sha256 among hashes that are written ALGORITHM:DIGEST. Refuse a list that has only others."""
    written = [text.strip("\"'").lower() for text in texts]
    hashes = frozenset(text.removeprefix("sha256:") for text in written if text.startswith("sha256:"))
    if written and not (hashes and all(re.fullmatch(r"[0-9a-f]{64}", sha256) for sha256 in hashes)):
        location.fail("a hash must be written sha256:DIGEST, with 64 hex digits", "`pip hash FILE` prints it.")
    return hashes


# Reads another input file, given its path, where it was named, and whether it holds constraints.
Include = Callable[[Path, Location, bool], None]


@dataclass
class Declarations:
    platform: str
    python: Version = USUAL_PYTHON  # what markers on sources are judged for
    python_markers: list[Marker] = field(default_factory=list)  # those of them that depend on it
    requirements: list[Declared] = field(default_factory=list)
    constraints: list[Declared] = field(default_factory=list)
    overrides: list[Declared] = field(default_factory=list)
    conda: list[Declared] = field(default_factory=list)
    channels: dict[str, Location] = field(default_factory=dict)
    indexes: dict[str, Location] = field(default_factory=dict)  # by alias
    pinned_indexes: dict[str, str] = field(default_factory=dict)  # a package's own index
    version_ranges: dict[Part, list[str]] = field(default_factory=lambda: defaultdict(list))  # python, cuda and gxx
    torch_variants: dict[str, Location] = field(default_factory=dict)
    # Addresses stay out of the lock and out of the digest.
    main_index: str = ""  # the alias of --index-url
    index_urls: dict[str, str] = field(default_factory=dict)
    channel_urls: dict[str, str] = field(default_factory=dict)
    find_links: dict[str, Location] = field(default_factory=dict)  # by URL
    integrity: Integrity = NO_LIMITS  # without the hashes, which each requirement has
    files: list[Path] = field(default_factory=list)  # that were read for requirements, by their resolved paths
    warnings: list[str] = field(default_factory=list)

    def warn(self, location: Location, message: str) -> None:
        self.warnings.append(f"{location}: {message}.")

    def applies(self, marker: Marker | None) -> bool:
        """Judge a marker that decides where a package comes from, or what is required of it."""
        if marker and re.search(r"python_(full_)?version|implementation_version", str(marker)):
            self.python_markers.append(marker)
        return marker_applies(marker, self.platform, self.python)

    def take_torch_index(self, url: str, location: Location) -> bool:
        """Return whether `url` is the PyTorch index or a mirror.

        If so, take it as a request for that build of torch.
        """
        path = location.split_url(url).path
        if not is_torch_index(url):
            return False
        if re.search(r"nightly|/test/|rocm|xpu", path):
            hint = "It supports released CUDA and CPU builds of torch."
            location.fail(f"{url} holds builds that dsenv does not support", hint)
        if variant := re.search(r"/(cu\d{3}|cpu)(/|$)", path):
            self.torch_variants.setdefault(variant[1], location)
        else:
            self.warn(location, "this page of the PyTorch index is not needed: a pin such as +cu118 is enough")
        return True

    def add_index_url(self, url: str, alias: str = "") -> str:
        """Note a private index's address, and return its alias.

        A missing alias is made from the address as it is written, so that a token in a variable does not change it.
        """
        alias = alias or index_alias(url)
        self.index_urls[alias] = expand_variables(url)
        return alias

    def add_links(self, place: str, location: Location) -> None:
        """Add a folder or a page of wheels."""
        place = expand_variables(place)
        path = local_path(place) if "://" in place else location.folder / os.path.expanduser(place.replace("\\", "/"))
        if path is None:
            location.split_url(place)
            self.find_links.setdefault(place, location)
        else:
            self.find_links.setdefault(path.resolve().as_uri(), location)

    def set_integrity(self, name: str, value: str, location: Location) -> None:
        """Take an option such as --only-binary."""
        try:
            self.integrity = self.integrity.with_setting(name.removeprefix("--"), value, f"{name} at {location}")
        except ValueError as error:
            location.fail(f"{name}: {error}")

    def search_index(self, url: str, location: Location, alias: str = "") -> None:
        """Add a private index that is searched for every package."""
        self.indexes.setdefault(self.add_index_url(url, alias), location)
