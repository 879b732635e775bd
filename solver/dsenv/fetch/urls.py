"""Take URLs apart, and strip their credentials."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from dsenv.util.files import text_digest

CONDA_ENDINGS = (".conda", ".tar.bz2")
SDIST_ENDINGS = (".tar.gz", ".zip", ".tar.bz2", ".tgz", ".tar.xz")
LINKS_ALIAS = re.compile(r"index-[0-9a-f]{8}")  # what a lock records of a page that --find-links named
_TORCH_INDEX = re.compile(
    r"(?i).*\bpytorch(\.\w+|[-_]wheels?)?/"
    r"(whl/)?((nightly|test)/)?(cu\d{3}|cpu|rocm[\d.]*|xpu)?/?(torch_(stable|nightly)\.html)?"
)


def named_urls(entries: Iterable[str]) -> dict[str, str]:
    """Return the NAME=URL entries by name. A bare URL is left out, as it has no name that a lock could use."""
    return dict(entry.split("=", 1) for entry in entries if re.match(r"[A-Za-z0-9][\w./-]*=", entry))


def local_path(url: str) -> Path | None:
    """Return the file that a file: URL names, and None for any other URL."""
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def file_name(url: str) -> str:
    """Return the last part of a URL's path, decoded: the PyTorch index writes + as %2B."""
    return unquote(urlsplit(url).path.rpartition("/")[2])


def fragment_options(fragment: str) -> dict[str, str]:
    """Return what stands after the # of a package's address, such as `subdirectory` and `sha256`."""
    return {key: values[0] for key, values in parse_qs(fragment).items()}


def without_credentials(url: str) -> str:
    """Remove the user and password. ssh's account stays: it is no secret, and the address is useless without it."""
    without_password = re.sub(r"(?<=ssh://)(\w[\w.-]*):[^/\s]*@", r"\1@", url)
    return re.sub(r"(?<=://)(?!git@)(?!(?<=ssh://)\w[\w.-]*@[^@/\s]*(/|$))[^/\s]*@", "", without_password)


def without_secrets(text: str) -> str:
    """Remove the user, the password and the query from an address, or from the one in a requirement."""
    return re.sub(r"(://|\$\{)([^\s?]*)\?[^\s#]*", r"\1\2", without_credentials(text))


def below(url: str, path: str) -> str:
    """Return the address of `path` under `url`. A query, which may be a token, stays at the end."""
    address, mark, query = url.partition("?")
    return f"{address.rstrip('/')}/{path}{mark}{query}"


def channel_name(channel: str) -> str:
    """Return the end of a channel's address: https://example.org/mirror/bioconda is bioconda."""
    address = channel.partition("?")[0].rstrip("/")
    return re.sub(r"^\w+://.*?/(?=[^/]+(/label/[^/]+)?$)", "", address).lower()


def index_alias(url: str) -> str:
    """Return a name for an index that has none. It gives neither the host nor the credentials away."""
    return "index-" + text_digest(without_credentials(url).rstrip("/"))[:8]


def is_torch_index(url: str) -> bool:
    """Return whether this is the PyTorch index or a mirror.

    Other indexes copy its layout, so it must have the name too.
    """
    address = without_credentials(url).rstrip("/")
    return bool(_TORCH_INDEX.fullmatch(address if url.endswith(".html") else f"{address}/"))


def name_and_version(file: str) -> tuple[str, str]:
    """Split the name of a wheel or an sdist. The version of any other file is ""."""
    if file.endswith(".whl"):
        name, _, rest = file.partition("-")
        return name, rest.partition("-")[0]
    for ending in SDIST_ENDINGS:
        if file.endswith(ending):
            name, _, version = file.removesuffix(ending).rpartition("-")
            return name, version
    return file, ""
