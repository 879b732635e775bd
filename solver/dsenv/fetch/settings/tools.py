"""Read the addresses that the user has already set for conda, pip and uv."""

from __future__ import annotations

import configparser
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from dsenv.errors import InputError
from dsenv.fetch.settings import files as settings_files
from dsenv.fetch.site import Site
from dsenv.fetch.urls import channel_name, index_alias, is_torch_index, named_urls
from dsenv.model.integrity import SETTINGS, Integrity
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text
from dsenv.util.variables import expand_variables

BAD_SETTINGS = "bad-settings"


def tool_settings(*, in_project: bool) -> Iterator[Site]:
    """Yield what each settings file says, and then what the variables say. A later one outranks an earlier one."""
    yield from map(_read_condarc, settings_files.conda_files())
    yield from map(_read_pip_conf, settings_files.pip_files())
    yield from (_read_uv_table(_toml_in(path), path.parent) for path in settings_files.uv_files(in_project=in_project))
    yield _read_variables()


def pyproject_settings() -> Site:
    """Return the addresses under [tool.uv]. Like an input file's, they give way to every other setting."""
    path = settings_files.nearest_uv_file()
    if not path or path.name != "pyproject.toml":
        return Site()
    try:
        table = _toml_in(path)["tool"]["uv"]
    except InputError:  # uv passes over it too
        return Site()
    return _read_uv_table(table, path.parent)


def uv_integrity(table: Element) -> Integrity:
    """Read the limits in uv.toml, or under [tool.uv]."""
    integrity = Integrity()
    for element in (section[name] for section in (table, table["pip"]) for name in SETTINGS):
        if isinstance(element.value, dict):
            text = " ".join(
                f"{key.text()}={str(value.value).lower() if value.value is False else value.value}"
                for key, value in element.items()
            )
        else:
            text = " ".join(element.texts()) if isinstance(element.value, list) else str(element.value)
        if element:
            place = f"{element.path} in {os.path.relpath(element.origin)}"
            integrity = _with_setting(integrity, element.path.rpartition(".")[2], text, place)
    return integrity


def uv_links(table: Element) -> list[str]:
    return [*table["find-links"].texts(), *table["pip"]["find-links"].texts()]


def _with_setting(integrity: Integrity, name: str, value: str, place: str) -> Integrity:
    try:
        return integrity.with_setting(name, value, place)
    except ValueError as error:
        raise InputError(BAD_SETTINGS, f"{place}: {error}.") from error


def _integrity_in(values: Mapping[str, tuple[str, str]]) -> Integrity:
    """`values` has each setting's value and place."""
    integrity = Integrity()
    for name in filter(values.__contains__, SETTINGS):
        integrity = _with_setting(integrity, name, *values[name])
    return integrity


def _links(places: Iterable[str], folder: Path) -> tuple[str, ...]:
    """Return the URLs of folders and pages of wheels. The stack decides about the PyTorch index."""
    urls = [place if "://" in place else (folder / os.path.expanduser(place)).resolve().as_uri() for place in places]
    return tuple(url for url in urls if not is_torch_index(url))


def with_uv_credentials(name: str, url: str) -> str:
    """Put the login from UV_INDEX_NAME_USERNAME and UV_INDEX_NAME_PASSWORD into an index's address."""
    stem = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
    user = quote(os.environ.get(f"{stem}_USERNAME", ""), safe="")
    password = quote(os.environ.get(f"{stem}_PASSWORD", ""), safe="")
    if not password or "@" in url:
        return url
    return url.replace("://", f"://{user or '__token__'}:{password}@", 1)


def _with_extra_indexes(site: Site, entries: Iterable[str]) -> Site:
    """Add extra indexes, each given as URL or NAME=URL. The stack decides about the PyTorch index."""
    named: dict[str, str] = {}
    for entry in entries:
        named |= named_urls([entry]) or {index_alias(entry): entry}
    usable = {name: url for name, url in named.items() if not is_torch_index(url)}
    return replace(site, indexes={**site.indexes, **usable}, extra_indexes=tuple(usable))


def _channels_by_name(entries: Iterable[str]) -> dict[str, str]:
    """Of two addresses for one channel, conda asks the first."""
    return {channel_name(entry): entry.strip().rstrip("/") for entry in reversed(list(entries)) if "://" in entry}


def _bundle_in(ssl_verify: str) -> str:
    """Return the file or folder that conda's setting names. `true` and `truststore` name none, nor does `false`."""
    path = os.path.expanduser(ssl_verify)
    return path if os.path.exists(path) else ""


def _read_condarc(path: Path) -> Site:
    from dsenv.util.yaml_text import parse_yaml

    text = re.sub(r"\$([A-Z0-9_]+)", r"${\1}", read_text(path, "conda settings"))
    root = parse_yaml(os.path.expandvars(expand_variables(text)), str(path), BAD_SETTINGS)
    channels = _channels_by_name(root["channels"].texts())
    for name, above in root["custom_channels"].items():  # conda appends the name to these
        channels[name.text()] = f"{above.text().rstrip('/')}/{name.text()}"
    for name, mirrors in root["mirrored_channels"].items():
        if mirrors.value:
            channels[name.text()] = mirrors.texts()[0]
    proxies = root["proxy_servers"]
    return Site(
        channel_alias=root["channel_alias"].text(""),
        channels=channels,
        cert=_bundle_in(root["ssl_verify"].text("")),
        proxy=(proxies["https"] or proxies["http"]).text(""),
    )


def _read_pip_conf(path: Path) -> Site:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(read_text(path, "pip settings"))
    except configparser.Error as error:
        raise InputError(BAD_SETTINGS, f"{path} is not a valid pip configuration file.") from error
    options: dict[str, str] = {}
    for section in filter(parser.has_section, ("global", "install")):
        options |= {key.replace("_", "-"): value.strip() for key, value in parser[section].items()}
    cert = os.path.expanduser(options.get("cert", ""))
    in_force = {name: value for name, value in options.items() if name not in _variables_of("PIP")}
    site = Site(
        index_url=options.get("index-url", ""),
        cert=cert,
        proxy=options.get("proxy", ""),
        find_links=_links(options.get("find-links", "").split(), Path.cwd()),
        integrity=_integrity_in({name: (value, f"{name} in {path}") for name, value in in_force.items()}),
    )
    return _with_extra_indexes(site, options.get("extra-index-url", "").split())


def _toml_in(path: Path) -> Element:
    return Element(parse_toml(read_text(path, "uv settings"), str(path), BAD_SETTINGS), str(path), BAD_SETTINGS)


def _read_uv_table(root: Element, folder: Path) -> Site:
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
    site = Site(
        index_url=default,
        indexes=explicit,
        proxy=root["https-proxy"].text(""),
        find_links=_links(uv_links(root), folder),
        integrity=uv_integrity(root),
    )
    return _with_extra_indexes(site, extras)


def _first_set(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _variables_of(tool: str) -> dict[str, tuple[str, str]]:
    variables = {name: f"{tool}_{name.upper().replace('-', '_')}" for name in SETTINGS}
    return {name: (os.environ[variable], variable) for name, variable in variables.items() if variable in os.environ}


def _read_variables() -> Site:
    default = _first_set("DSENV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
    for name, url in named_urls([default]).items():
        default = with_uv_credentials(name, url)
    of_tools = [*_first_set("PIP_FIND_LINKS").split(), *filter(None, _first_set("UV_FIND_LINKS").split(","))]
    site = Site(
        index_url=default,
        torch_index_url=_first_set("DSENV_TORCH_INDEX_URL"),
        releases_url=_first_set("DSENV_RELEASES_URL"),
        find_links=(*_first_set("DSENV_FIND_LINKS").split(), *_links(of_tools, Path.cwd())),
        integrity=_integrity_in(_variables_of("PIP")).joined(_integrity_in(_variables_of("UV"))),
        channel_alias=_first_set("DSENV_CHANNEL_ALIAS", "CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS"),
        channels=_channels_by_name(_first_set("CONDA_CHANNELS", "MAMBA_CHANNELS").split(","))
        | named_urls(_first_set("DSENV_CHANNEL_URL").split()),
        cert=_first_set("PIP_CERT")
        or _bundle_in(_first_set("CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY"))
        or _first_set("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"),
        proxy=_first_set("PIP_PROXY", "HTTPS_PROXY", "https_proxy"),
    )
    extras = []
    for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        extras += os.environ.get(name, "").split()
    return _with_extra_indexes(site, extras)
