"""Read a Site from the settings that the user already has for conda, pip and uv."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from urllib.parse import quote, urlsplit

from dsenv.errors import InputError
from dsenv.fetch.site import Site, index_alias, is_torch_index, local_path, named_urls
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text

_CODE = "bad-settings"


def load_site(flags: Site | None = None, project: Site | None = None) -> Site:
    """Each layer overrides the ones before it: the project's input files, settings files, variables, `flags`."""
    site = Site()
    for layer in (project or Site(), *_conda_files(), *_pip_files(), *_uv_files(), *_variables(), flags or Site()):
        changes = {field.name: value for field in fields(Site) if (value := getattr(layer, field.name))}
        changes |= {"indexes": {**site.indexes, **layer.indexes}, "channels": {**site.channels, **layer.channels}}
        changes["extra_indexes"] = tuple(dict.fromkeys((*layer.extra_indexes, *site.extra_indexes)))
        site = replace(site, **changes)
    # PyPI's mirror is searched anyway, and the PyTorch index's only for the torch family.
    mirror, torch_mirror = site.index_url.rstrip("/"), site.torch_index_url or "none"
    addresses = {name: site.indexes[name].rstrip("/") for name in site.extra_indexes}
    for name, url in (*site.indexes.items(), *site.channels.items()):
        if not url:
            raise InputError(_CODE, f"The settings give {name!r} an empty address.")
    return replace(
        site,
        extra_indexes=tuple(
            name for name, url in addresses.items() if url != mirror and not url.startswith(torch_mirror)
        ),
        index_url=_url(site.index_url),
        torch_index_url=_url(site.torch_index_url),
        channel_alias=_url(site.channel_alias),
        indexes={name: _with_credentials(name, _url(url)) for name, url in site.indexes.items()},
        channels={name: _url(url) for name, url in site.channels.items()},
    )


def _url(text: str) -> str:
    if text and "://" not in text and Path(text).expanduser().is_dir():
        return Path(text).expanduser().resolve().as_uri()
    try:
        parts = urlsplit(text)
        valid = parts.scheme == "file" or (
            parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        )
    except ValueError:
        valid = False
    if text and not valid:
        shown = text.rpartition("@")[2]
        raise InputError(_CODE, f"The address {shown!r} is neither an http(s) or file URL nor a folder.")
    return text


def _with_credentials(name: str, url: str) -> str:
    stem = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
    user, password = (quote(os.environ.get(f"{stem}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return url.replace("://", f"://{user or '__token__'}:{password}@", 1) if password and "@" not in url else url


def _with_extras(site: Site, entries: Iterable[str]) -> Site:
    """Each entry is URL or NAME=URL. The PyTorch index is the stack's business, and a missing folder is no index."""
    named = {
        name: url for entry in entries for name, url in (named_urls([entry]) or {index_alias(entry): entry}).items()
    }
    usable = {
        name: url for name, url in named.items() if not is_torch_index(url) and (local_path(url) or Path()).exists()
    }
    return replace(site, indexes={**site.indexes, **usable}, extra_indexes=tuple(usable))


def _existing(*paths: str | Path | None) -> Iterator[Path]:
    return (path for path in (Path(path).expanduser() for path in paths if path) if os.path.isfile(path))


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")


def _conda_files() -> Iterator[Site]:
    active = os.environ.get("CONDA_PREFIX")
    base = Path(os.environ["CONDA_EXE"]).parent.parent if os.environ.get("CONDA_EXE") else None
    for path in _existing(
        *(f"/etc/conda/{name}" for name in (".condarc", "condarc")),
        base and base / ".condarc",
        *(_config_home() / "conda" / name for name in (".condarc", "condarc")),
        "~/.conda/.condarc",
        "~/.condarc",
        "~/.mambarc",
        active and Path(active, ".condarc"),
        os.environ.get("CONDARC"),
    ):
        from dsenv.util.yaml_text import parse_yaml

        root = parse_yaml(os.path.expandvars(read_text(path, "conda settings")), str(path), _CODE)
        # conda appends the name to a custom channel's address; mamba's mirrors and plain URLs are whole.
        urls = [url.rstrip("/") for url in root["channels"].texts() if "://" in url]
        channels = {url.rpartition("/")[2]: url for url in urls}
        channels |= {
            key.text(): f"{url.text().rstrip('/')}/{key.text()}" for key, url in root["custom_channels"].items()
        }
        channels |= {
            key.text(): mirrors.texts()[0] for key, mirrors in root["mirrored_channels"].items() if mirrors.value
        }
        verify = root["ssl_verify"].text("")
        yield Site(
            channel_alias=root["channel_alias"].text(""),
            channels=channels,
            cert=verify if os.path.isfile(verify) else "",
            proxy=root["proxy_servers"]["https"].text(root["proxy_servers"]["http"].text("")),
        )


def _pip_files() -> Iterator[Site]:
    own = os.environ.get("PIP_CONFIG_FILE")
    if own == os.devnull:
        return
    shared = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", _config_home() / "pip/pip.conf")
    for path in _existing(*shared, Path(sys.prefix, "pip.conf"), own):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(read_text(path, "pip settings"))
        except configparser.Error as error:
            raise InputError(_CODE, f"{path} is not a valid pip configuration file.") from error
        sections = [parser[section] for section in ("global", "install") if parser.has_section(section)]
        found = {key.replace("_", "-"): value.strip() for section in sections for key, value in section.items()}
        site = Site(index_url=found.get("index-url", ""), cert=found.get("cert", ""), proxy=found.get("proxy", ""))
        yield _with_extras(site, found.get("extra-index-url", "").split())


def _uv_files() -> Iterator[Site]:
    if os.environ.get("UV_NO_CONFIG", "") not in ("", "0", "false"):
        return
    own = os.environ.get("UV_CONFIG_FILE")
    for path in _existing(own) if own else _existing("/etc/uv/uv.toml", _config_home() / "uv/uv.toml", "uv.toml"):
        root = Element(parse_toml(read_text(path, "uv settings"), str(path), _CODE), str(path), _CODE)
        default = root["pip"]["index-url"].text(root["index-url"].text(""))
        indexes, extras = {}, [*root["extra-index-url"].texts(), *root["pip"]["extra-index-url"].texts()]
        for index in root["index"]:
            if index["default"].flag():
                default = _with_credentials(index["name"].text(""), index["url"].text())
            elif not index["explicit"].flag():
                extras.append(f"{index['name'].text(index_alias(index['url'].text()))}={index['url'].text()}")
            else:
                indexes[index["name"].text()] = index["url"].text()
        yield _with_extras(Site(index_url=default, indexes=indexes, proxy=root["https-proxy"].text("")), extras)


def _variables() -> Iterator[Site]:
    def first(*names: str) -> str:
        return next((os.environ[name] for name in names if os.environ.get(name)), "")

    default = first("DSENV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
    for name, url in named_urls([default]).items():
        default = _with_credentials(name, url)
    site = Site(
        index_url=default,
        torch_index_url=first("DSENV_TORCH_INDEX_URL"),
        channel_alias=first("DSENV_CHANNEL_ALIAS", "CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS"),
        cert=first("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"),
        proxy=first("PIP_PROXY", "HTTPS_PROXY", "https_proxy"),
    )
    extras = ("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL")
    yield _with_extras(site, (entry for name in extras for entry in first(name).split()))
