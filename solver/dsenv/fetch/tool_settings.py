"""Read the addresses that the user has already set for conda, pip and uv."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from dsenv.errors import InputError
from dsenv.fetch.site import Site
from dsenv.fetch.urls import index_alias, is_torch_index, local_path, named_urls
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text

BAD_SETTINGS = "bad-settings"


def tool_settings() -> Iterator[Site]:
    """Yield what each settings file says, and then what the variables say. A later one outranks an earlier one."""
    yield from map(_read_condarc, _conda_files())
    yield from map(_read_pip_conf, _pip_files())
    yield from map(_read_uv_toml, _uv_files())
    yield _read_variables()


def with_uv_credentials(name: str, url: str) -> str:
    """Put the login from UV_INDEX_NAME_USERNAME and UV_INDEX_NAME_PASSWORD into an index's address."""
    stem = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
    user = quote(os.environ.get(f"{stem}_USERNAME", ""), safe="")
    password = quote(os.environ.get(f"{stem}_PASSWORD", ""), safe="")
    if not password or "@" in url:
        return url
    return url.replace("://", f"://{user or '__token__'}:{password}@", 1)


def _with_extra_indexes(site: Site, entries: Iterable[str]) -> Site:
    """Add extra indexes, each given as URL or NAME=URL."""
    named: dict[str, str] = {}
    for entry in entries:
        named |= named_urls([entry]) or {index_alias(entry): entry}
    usable = {name: url for name, url in named.items() if _is_usable_extra_index(url)}
    return replace(site, indexes={**site.indexes, **usable}, extra_indexes=tuple(usable))


def _is_usable_extra_index(url: str) -> bool:
    """The stack decides about the PyTorch index, and a missing folder is no index."""
    folder = local_path(url)
    return not is_torch_index(url) and (folder is None or folder.exists())


def _existing(*paths: str | Path | None) -> list[Path]:
    expanded = [Path(path).expanduser() for path in paths if path]
    return [path for path in expanded if os.path.isfile(path)]


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")


def _conda_files() -> list[Path]:
    active = os.environ.get("CONDA_PREFIX")
    program = os.environ.get("CONDA_EXE")
    return _existing(
        "/etc/conda/.condarc",
        "/etc/conda/condarc",
        Path(program).parent.parent / ".condarc" if program else None,
        _config_home() / "conda/.condarc",
        _config_home() / "conda/condarc",
        "~/.conda/.condarc",
        "~/.condarc",
        "~/.mambarc",
        Path(active, ".condarc") if active else None,
        os.environ.get("CONDARC"),
    )


def _read_condarc(path: Path) -> Site:
    from dsenv.util.yaml_text import parse_yaml

    root = parse_yaml(os.path.expandvars(read_text(path, "conda settings")), str(path), BAD_SETTINGS)
    channels = {}
    for entry in root["channels"].texts():
        if "://" in entry:
            url = entry.rstrip("/")
            channels[url.rpartition("/")[2]] = url
    for name, above in root["custom_channels"].items():  # conda appends the name to these
        channels[name.text()] = f"{above.text().rstrip('/')}/{name.text()}"
    for name, mirrors in root["mirrored_channels"].items():
        if mirrors.value:
            channels[name.text()] = mirrors.texts()[0]
    ssl_verify = root["ssl_verify"].text("")
    proxies = root["proxy_servers"]
    return Site(
        channel_alias=root["channel_alias"].text(""),
        channels=channels,
        cert=ssl_verify if os.path.isfile(ssl_verify) else "",
        proxy=(proxies["https"] or proxies["http"]).text(""),
    )


def _pip_files() -> list[Path]:
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", _config_home() / "pip/pip.conf")
    return _existing(*shared, Path(sys.prefix, "pip.conf"), named)


def _read_pip_conf(path: Path) -> Site:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(read_text(path, "pip settings"))
    except configparser.Error as error:
        raise InputError(BAD_SETTINGS, f"{path} is not a valid pip configuration file.") from error
    options: dict[str, str] = {}
    for section in filter(parser.has_section, ("global", "install")):
        options |= {key.replace("_", "-"): value.strip() for key, value in parser[section].items()}
    site = Site(index_url=options.get("index-url", ""), cert=options.get("cert", ""), proxy=options.get("proxy", ""))
    return _with_extra_indexes(site, options.get("extra-index-url", "").split())


def _uv_files() -> list[Path]:
    if os.environ.get("UV_NO_CONFIG", "") not in ("", "0", "false"):
        return []
    if named := os.environ.get("UV_CONFIG_FILE"):
        return _existing(named)
    return _existing("/etc/uv/uv.toml", _config_home() / "uv/uv.toml", "uv.toml")


def _read_uv_toml(path: Path) -> Site:
    root = Element(parse_toml(read_text(path, "uv settings"), str(path), BAD_SETTINGS), str(path), BAD_SETTINGS)
    default = (root["pip"]["index-url"] or root["index-url"]).text("")
    extras = [*root["extra-index-url"].texts(), *root["pip"]["extra-index-url"].texts()]
    explicit = {}
    for index in root["index"]:
        url = index["url"].text()
        if index["default"].flag():
            default = with_uv_credentials(index["name"].text(""), url)
        elif index["explicit"].flag():
            explicit[index["name"].text()] = url
        else:
            extras.append(f"{index['name'].text(index_alias(url))}={url}")
    return _with_extra_indexes(Site(index_url=default, indexes=explicit, proxy=root["https-proxy"].text("")), extras)


def _first_set(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _read_variables() -> Site:
    default = _first_set("DSENV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
    for name, url in named_urls([default]).items():
        default = with_uv_credentials(name, url)
    site = Site(
        index_url=default,
        torch_index_url=_first_set("DSENV_TORCH_INDEX_URL"),
        releases_url=_first_set("DSENV_RELEASES_URL"),
        find_links=tuple(_first_set("DSENV_FIND_LINKS").split()),
        channel_alias=_first_set("DSENV_CHANNEL_ALIAS", "CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS"),
        cert=_first_set("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"),
        proxy=_first_set("PIP_PROXY", "HTTPS_PROXY", "https_proxy"),
    )
    extras = []
    for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        extras += os.environ.get(name, "").split()
    return _with_extra_indexes(site, extras)
