"""Where this site keeps the channels and indexes that a lock only names."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from dsenv.errors import InputError
from dsenv.model.request import PYPI, PYTORCH

SDIST_ENDINGS = (".tar.gz", ".zip", ".tar.bz2", ".tgz", ".tar.xz")


@dataclass(frozen=True, repr=False)  # a repr would show credentials
class Site:
    """Addresses and connection settings. What is left empty takes uv's or py-rattler's default."""

    index_url: str = ""
    torch_index_url: str = ""  # the folder that holds cu118/, cu126/ and so on
    indexes: Mapping[str, str] = field(default_factory=dict)  # private indexes, by alias
    extra_indexes: tuple[str, ...] = ()  # those of `indexes` that the site searches for every project
    channel_alias: str = ""
    channels: Mapping[str, str] = field(default_factory=dict)  # a channel's own address, by name
    cert: str = ""
    proxy: str = ""
    offline: bool = False
    refresh: bool = False  # ask again what indexes and channels said in the last few minutes

    def index(self, name: str) -> str:
        """The address of `pypi`, `pytorch/VARIANT` or an alias."""
        from dsenv.fetch import uv

        if name == PYPI:
            return self.index_url or uv.default_index_url()
        if name.startswith(f"{PYTORCH}/"):
            return (self.torch_index_url or uv.default_torch_index_url()).rstrip("/") + name.removeprefix(PYTORCH)
        if name not in self.indexes:
            raise InputError(
                "unknown-index",
                f"The index {name!r} has no address on this machine. Its packages are never taken from PyPI.",
                f"Pass --index {name}=URL, or name it under [[index]] in your uv.toml.",
            )
        return self.indexes[name]

    def channel(self, name: str) -> str:
        """The address of a conda channel, without a final slash."""
        owner, _, rest = name.partition("/")
        if name in self.channels:
            return self.channels[name].rstrip("/")
        if owner in self.channels:  # a label lies under its channel
            return f"{self.channels[owner].rstrip('/')}/{rest}"
        if self.channel_alias:
            return f"{self.channel_alias.rstrip('/')}/{name}"
        from rattler import Channel

        return Channel(name).base_url.rstrip("/")

    def credentials(self, url: str) -> tuple[str, str] | None:
        """An index's credentials also serve the files that it links to on its own host, and no other host."""
        wanted = urlsplit(url)
        if wanted.username:
            return None
        configured = map(urlsplit, (self.index_url, self.torch_index_url, *self.indexes.values()))
        same_host = [
            known
            for known in configured
            if known.username
            and (known.scheme, known.hostname, known.port) == (wanted.scheme, wanted.hostname, wanted.port)
        ]
        best = max(
            same_host, key=lambda known: wanted.path.startswith(re.sub(r"\+?simple/?$", "", known.path)), default=None
        )
        return (unquote(best.username or ""), unquote(best.password or "")) if best else None

    def proxies(self, url: str) -> dict[str, str] | None:
        from requests.utils import should_bypass_proxies

        return (
            {"http": self.proxy, "https": self.proxy} if self.proxy and not should_bypass_proxies(url, None) else None
        )

    def environment(self) -> dict[str, str]:
        """The same connection settings, as the variables that uv and py-rattler read."""
        variables = {"SSL_CERT_FILE": self.cert, "HTTP_PROXY": self.proxy, "HTTPS_PROXY": self.proxy}
        return {name: value for name, value in variables.items() if value}


def named_urls(entries: Iterable[str]) -> dict[str, str]:
    """The NAME=URL entries; a bare URL has no name that a lock could use."""
    return dict(entry.split("=", 1) for entry in entries if re.match(r"[A-Za-z0-9][\w./-]*=", entry))


def local_path(url: str) -> Path | None:
    """The file that a file: URL names."""
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def file_name(url: str) -> str:
    """The last part of a URL's path, decoded: the PyTorch index writes + as %2B."""
    return unquote(urlsplit(url).path.rpartition("/")[2])


def without_credentials(url: str) -> str:
    """`git@` is ssh's account for everyone, not a secret."""
    return re.sub(r"(?<=://)(?!git@)[^/\s]*@", "", url)


def index_alias(url: str) -> str:
    """A name for an index that has none. It gives neither the host nor the credentials away."""
    return "index-" + hashlib.sha256(without_credentials(url).rstrip("/").encode()).hexdigest()[:8]


def is_torch_index(url: str) -> bool:
    """The PyTorch index, or a mirror of it. Other projects' indexes copy its layout, so the name must be there too."""
    page = r"(whl/)?((nightly|test)/)?(cu\d{3}|cpu|rocm[\d.]*|xpu)?/?(torch_(stable|nightly)\.html)?"
    return bool(
        re.fullmatch(
            rf"(?i).*\bpytorch(\.\w+|[-_]wheels?)?/{page}",
            without_credentials(url).rstrip("/") + "/" * (not url.endswith(".html")),
        )
    )
