"""Where this site keeps the channels and indexes that a lock only names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from dsenv.errors import InputError, NoFitError
from dsenv.fetch.trust import trust_variables
from dsenv.fetch.urls import below
from dsenv.model.arguments import tidy_fields
from dsenv.model.integrity import NO_LIMITS, Integrity
from dsenv.model.request import PYPI, PYTORCH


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
    releases_url: str = ""  # stands for the host of the projects' releases
    find_links: tuple[str, ...] = ()  # folders and pages of wheels
    packages: Mapping[str, str] = field(default_factory=dict)  # a package's URL with credentials, by the lock's
    integrity: Integrity = NO_LIMITS

    def __post_init__(self) -> None:
        tidy_fields(self)

    def index(self, name: str) -> str:
        """Return the address of the index `pypi`, `pytorch/VARIANT` or a private index's alias."""
        from dsenv.fetch import uv

        if self.integrity.no_index:
            message = f"The index {name} is needed, and {self.integrity.no_index} forbids every index."
            raise NoFitError("integrity", message, "Name a folder that has the files with --find-links.")
        if name == PYPI:
            return self.index_url or uv.default_index_url()
        if name.startswith(f"{PYTORCH}/"):
            root = self.torch_index_url or uv.default_torch_index_url()
            return below(root, name.removeprefix(f"{PYTORCH}/"))
        if name not in self.indexes:
            raise InputError(
                "unknown-index",
                f"The index {name!r} has no address on this machine. Its packages are never taken from PyPI.",
                f"Pass --index {name}=URL, or name it under [[index]] in your uv.toml.",
            )
        return self.indexes[name]

    def channel(self, name: str) -> str:
        """Return the address of a conda channel, without a final slash."""
        owner, _, rest = name.partition("/")
        if name in self.channels:
            return self.channels[name].rstrip("/")
        if owner in self.channels:  # a label lies under its channel
            return f"{self.channels[owner].rstrip('/')}/{rest}"
        if self.channel_alias:
            return f"{self.channel_alias.rstrip('/')}/{name}"
        from rattler import Channel

        return Channel(name).base_url.rstrip("/")

    @property
    def addresses(self) -> list[str]:
        """Those of all indexes, pages and channels that are set."""
        of_indexes = (self.index_url, self.torch_index_url, self.releases_url, *self.indexes.values(), *self.find_links)
        return [address for address in (*of_indexes, *self.channels.values(), self.channel_alias) if address]

    def address_above(self, url: str) -> str:
        """Return the index or channel that serves `url`, or else another on its host. Return "" if there is none."""
        wanted = urlsplit(url)
        on_same_host = [address for address in self.addresses if _origin(urlsplit(address)) == _origin(wanted)]

        def nearness(address: str) -> tuple[bool, bool, int]:
            """One host may serve several indexes, each with its own login."""
            parts = urlsplit(address)
            top = re.sub(r"\+?simple/?$", "", parts.path)
            is_above = wanted.path.startswith(top)
            return bool(parts.username), is_above, len(top) if is_above else 0

        return max(on_same_host, key=nearness, default="")

    def credentials(self, url: str) -> tuple[str, str] | None:
        """Return the user and password to send for `url`: those of an index on the same host, and of no other host."""
        above = urlsplit(self.address_above(url))
        if urlsplit(url).username or not above.username:
            return None
        return unquote(above.username), unquote(above.password or "")

    def proxies(self, url: str) -> dict[str, str] | None:
        """Return the proxies for `url` in the form that requests takes. NO_PROXY applies."""
        from requests.utils import should_bypass_proxies

        if not self.proxy or should_bypass_proxies(url, None):
            return None
        return {"http": self.proxy, "https": self.proxy}

    def environment(self) -> dict[str, str]:
        """Return the connection settings as the variables that uv and py-rattler read."""
        variables = {"HTTP_PROXY": self.proxy, "HTTPS_PROXY": self.proxy, **trust_variables(self.cert)}
        return {name: value for name, value in variables.items() if value}


def _origin(url: SplitResult) -> tuple[str, str | None, int | None]:
    return url.scheme, url.hostname, url.port
