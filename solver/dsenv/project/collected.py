"""What the input files say, gathered as they are read."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn
from urllib.parse import SplitResult, urlsplit

from dsenv.errors import InputError
from dsenv.fetch.urls import index_alias, is_torch_index


@dataclass(frozen=True)
class Place:
    """Where something was said."""

    folder: Path  # where its relative paths start
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file or "the command line"

    def fail(self, problem: str, hint: str = "") -> NoReturn:
        raise InputError("bad-input", f"{self}: {problem}.", hint)

    def split_url(self, url: str) -> SplitResult:
        try:
            return urlsplit(url)
        except ValueError:
            self.fail(f"{url!r} is not a valid address")


@dataclass(frozen=True)
class Item:
    """One requirement. `text` is PEP 508, or a bare address whose name must still be read from the package."""

    text: str
    place: Place
    unnamed: bool = False
    suffix: str = ""  # an unnamed one's extras
    marker: str = ""
    editable: bool = False


@dataclass
class Collected:
    platform: str
    requirements: list[Item] = field(default_factory=list)
    constraints: list[Item] = field(default_factory=list)
    conda: list[Item] = field(default_factory=list)
    channels: dict[str, Place] = field(default_factory=dict)
    indexes: dict[str, Place] = field(default_factory=dict)
    pinned_indexes: dict[str, str] = field(default_factory=dict)
    versions: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # python, cuda and gxx
    variants: dict[str, Place] = field(default_factory=dict)
    # Addresses stay out of the lock and out of the digest.
    main_index: str = ""  # the alias of --index-url
    index_urls: dict[str, str] = field(default_factory=dict)
    channel_urls: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def warn(self, place: Place, message: str) -> None:
        self.warnings.append(f"{place}: {message}.")

    def torch_index(self, url: str, place: Place) -> bool:
        """If `url` is the PyTorch index or a mirror of it, take it as a request for that build of torch."""
        parts = place.split_url(url)
        if not is_torch_index(url):
            return False
        if re.search(r"nightly|/test/|rocm|xpu", parts.path):
            place.fail(
                f"{url} holds builds that dsenv does not support", "It supports released CUDA and CPU builds of torch."
            )
        if variant := re.search(r"/(cu\d{3}|cpu)(/|$)", parts.path):
            self.variants.setdefault(variant[1], place)
        else:
            self.warn(place, "this page of the PyTorch index is not needed: a pin such as +cu118 is enough")
        return True

    def private_index(self, url: str, alias: str = "") -> str:
        """The alias comes from the address as it is written, so that a token in a variable does not change it."""
        alias = alias or index_alias(url)
        self.index_urls[alias] = expand_variables(url)
        return alias


def expand_variables(text: str) -> str:
    return re.sub(r"\$\{([A-Z0-9_]+)\}", lambda found: os.environ.get(found[1], found[0]), text)
