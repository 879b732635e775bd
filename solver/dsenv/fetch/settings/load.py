"""Work out the Site from the flags, the user's settings for conda, pip and uv, and the project's files."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from dsenv.errors import InputError
from dsenv.fetch.http import login_pages
from dsenv.fetch.settings.tools import BAD_SETTINGS, pyproject_settings, tool_settings, with_uv_credentials
from dsenv.fetch.site import Site
from dsenv.fetch.waiting import backoff, timeout
from dsenv.masking import hide, hide_token, tokens_in_site_address
from dsenv.util.log import log


def load_site(flags: Site | None = None, project: Site | None = None, *, trust_project: bool = True) -> Site:
    """Return the site's settings. `flags` outrank variables, those outrank settings files, and those `project`.

    Without `trust_project`, no settings file is read from the current folder or those above it, and an address from
    `project` gets no login that is stored under its name.
    """
    log.debug("decided: a server may be silent for %g s, and a retry waits %g s", timeout(), backoff())
    site = Site(refresh=login_pages.was_sent_recently())
    for layer in (*tool_settings(in_project=trust_project), flags or Site()):
        site = _overridden(site, layer)
    in_doubt = project.indexes.keys() - site.indexes.keys() if project and not trust_project else ()
    if project:
        site = _overridden(_without_mirrored_channels(project, site), site)
    if trust_project:
        own = pyproject_settings()
        has_indexes = project and project.indexes  # as an input, pyproject.toml has given its own already
        site = _overridden(Site(integrity=own.integrity, find_links=own.find_links) if has_indexes else own, site)
    for name, url in (*site.indexes.items(), *site.channels.items()):
        if not url:
            raise InputError(BAD_SETTINGS, f"The settings give {name!r} an empty address.")
    site = replace(
        site,
        extra_indexes=tuple(name for name in site.extra_indexes if not _is_searched_anyway(site, name)),
        index_url=_checked_url(site.index_url),
        torch_index_url=_checked_url(site.torch_index_url),
        releases_url=_checked_url(site.releases_url),
        find_links=tuple(dict.fromkeys(map(_checked_place, site.find_links))),
        channel_alias=_checked_url(site.channel_alias),
        indexes={
            name: _checked_url(url) if name in in_doubt else with_uv_credentials(name, _checked_url(url))
            for name, url in site.indexes.items()
        },
        channels={name: _checked_url(url) for name, url in site.channels.items()},
    )
    _hide_credentials(site)
    _log_addresses(site)
    return site


def _without_mirrored_channels(project: Site, site: Site) -> Site:
    """A mirror of all channels has those that every stack needs, wherever the project's author took them from."""
    if not site.channel_alias:
        return project
    own = {name: url for name, url in project.channels.items() if not re.match(r"conda-forge$|nvidia\b", name)}
    return replace(project, channels=own)


def _hide_credentials(site: Site) -> None:
    for address in site.addresses:
        for token in tokens_in_site_address(address):
            hide_token(token)
    for address in (*site.addresses, site.proxy):
        if login := re.match(r"(?:\w+://)?([^/:]*:[^/]*)@", address):
            hide(login[1])


def _overridden(site: Site, layer: Site) -> Site:
    return Site(
        index_url=layer.index_url or site.index_url,
        torch_index_url=layer.torch_index_url or site.torch_index_url,
        indexes={**site.indexes, **layer.indexes},
        extra_indexes=tuple(dict.fromkeys((*layer.extra_indexes, *site.extra_indexes))),
        channel_alias=layer.channel_alias or site.channel_alias,
        channels={**site.channels, **layer.channels},
        cert=layer.cert or site.cert,
        proxy=layer.proxy or site.proxy,
        offline=layer.offline or site.offline,
        refresh=layer.refresh or site.refresh,
        releases_url=layer.releases_url or site.releases_url,
        find_links=(*layer.find_links, *site.find_links),
        packages={**site.packages, **layer.packages},
        integrity=site.integrity.joined(layer.integrity),
    )


def _is_searched_anyway(site: Site, extra_index: str) -> bool:
    """Return whether an extra index is the site's mirror of PyPI or of the PyTorch index."""
    url = site.indexes[extra_index].rstrip("/")
    is_torch_mirror = bool(site.torch_index_url) and url.startswith(site.torch_index_url)
    return is_torch_mirror or url == site.index_url.rstrip("/")


def _checked_url(text: str) -> str:
    """Return an address as a URL. A folder becomes a file: URL, and "" stays as it is."""
    if not text or _is_url(text):
        return text
    folder = Path(os.path.expanduser(text))
    if "://" not in text and folder.is_dir():
        return folder.resolve().as_uri()
    host = re.split(r"(?<=[^:/])[/?]", text.rpartition("@")[2])[0] if not text.startswith("/") else text
    raise InputError(BAD_SETTINGS, f"The address that starts with {host!r} is no http(s) or file URL, and no folder.")


def _checked_place(text: str) -> str:
    """Do as `_checked_url` does, but take a local page too."""
    return Path(text).resolve().as_uri() if "://" not in text and Path(text).is_file() else _checked_url(text)


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme == "file" or (
            parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        )
    except ValueError:
        return False


def _log_addresses(site: Site) -> None:
    addresses = {
        "PyPI": site.index_url,
        "the PyTorch index": site.torch_index_url,
        "the projects' releases": site.releases_url,
        "the conda channels": site.channel_alias,
        **{f"the index {name}": url for name, url in site.indexes.items()},
        **{f"the channel {name}": url for name, url in site.channels.items()},
        "the proxy": site.proxy.rpartition("@")[2],  # it may have a password and no scheme
        "the CA bundle": site.cert,
    }
    for what, address in addresses.items():
        if address:
            log.debug("decided: the settings put %s at %s", what, address)
