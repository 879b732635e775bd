"""Read one requirement, in any of the spellings that pip takes."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name, parse_wheel_filename

from dsenv.errors import InputError
from dsenv.fetch.addresses import TOKEN_HINT, address_in
from dsenv.fetch.urls import file_name, fragment_options, local_path, without_credentials
from dsenv.inputs.declarations import Declarations, Declared, Location
from dsenv.inputs.typed import TypedRequirement
from dsenv.model.requirements import parse_requirement
from dsenv.util.schema import Element
from dsenv.util.variables import VARIABLE, expand_variables

UNNAMED = "unnamed"  # stands for the name of a package that is known only by its address
UNSET_ADDRESS = "https://unset.invalid/a"  # stands for a variable's address where that is not set, as for `check`
_LEADING_VARIABLE = re.compile(r"(?:^|@\s*)(?:git\+)?(?P<variable>\$\{(?P<name>[A-Z0-9_]+)\})")
_REMOTE = re.compile(r"(?<!file)://")
_VARIABLE_IN_ADDRESS = re.compile(r"(?<!file)://[^?\s]*\$\{")
# `pip freeze` gives a conda-built package the path at which it was built.
_CONDA_BUILD_FOLDER = re.compile(r"conda|croot|/work$|/tmp/build/")


def read_requirement(text: str, location: Location, declared: Declarations, *, editable: bool = False) -> Declared:
    """Return the requirement in canonical form. A path becomes a file: URL. Warnings go to `declared`."""
    if not re.search(VARIABLE, text):
        return _read(text.strip(), location, declared, editable)
    written = text.strip()
    leading = _LEADING_VARIABLE.search(written.partition("://")[0])
    variable = leading["name"] if leading and (address_in(leading["name"]) or _is_unset(leading["name"])) else ""
    if leading and variable:
        start, rest = address_in(variable) or UNSET_ADDRESS, written[leading.end() :]
        may_follow = "/#?[; " if start.count("/") == 2 else "/#?[; @"  # nothing may change the host
        if rest and rest[0] not in may_follow and not start.endswith("/"):
            location.fail(f"${{{variable}}} must be followed by a slash")
        text = written[: leading.start("variable")] + start + rest
    filled = expand_variables(text).strip()
    if _REMOTE.search(filled) and (_VARIABLE_IN_ADDRESS.search(without_credentials(text)) or not _REMOTE.search(text)):
        location.fail("a variable in the host or path of an address would be written into the lock", TOKEN_HINT)
    try:
        return replace(_read(filled, location, declared, editable), written=written, starts_with=variable)
    except InputError:  # its message may have a piece of the value
        location.fail(f"{written!r} is no requirement, or names no package, once its variables are filled in")


def _is_unset(variable: str) -> bool:
    return variable not in os.environ


def _read(text: str, location: Location, declared: Declarations, editable: bool) -> Declared:
    typed = TypedRequirement.parse(f"-e {text}" if editable else text)
    if typed.address:
        return _by_address(_resolved(typed, location), location, declared, editable)
    try:
        return Declared(str(parse_requirement(text)), location)
    except InputError as error:
        if not location.file:
            raise
        location.fail(error.message.rstrip("."), error.hint)


@dataclass(frozen=True)
class _Pieces:
    """The pieces of `NAME[EXTRAS] @ URL#FRAGMENT ; MARKER`. All but the URL may be empty."""

    name: str
    extras: str  # with its brackets
    url: str
    fragment: str  # with its #
    marker: str  # with its semicolon


def _resolved(typed: TypedRequirement, location: Location) -> _Pieces:
    address, extras = typed.address.strip(), typed.brackets.strip()
    if typed.name:
        address = address.removeprefix("@").strip()
    if brackets := re.search(r"\[[^\]/]*\]$", address):
        address, extras = address[: brackets.start()], brackets[0]
    url, _, fragment = _as_url(address, location).partition("#")
    marker = typed.marker.strip().removeprefix(";").strip()
    options = fragment_options(fragment)
    egg_name = re.sub(r"-\d.*", "", options.get("egg", ""))
    kept_options = "&".join(f"{key}={options[key]}" for key in ("sha256", "subdirectory") if key in options)
    return _Pieces(
        name=typed.name or egg_name or _wheel_name(url),
        extras=extras,
        url=url,
        fragment=f"#{kept_options}" if kept_options else "",
        marker=f" ; {marker}" if marker else "",
    )


def _by_address(pieces: _Pieces, location: Location, declared: Declarations, editable: bool) -> Declared:
    path = local_path(pieces.url)
    if path and not path.exists():
        if not pieces.name or not _CONDA_BUILD_FOLDER.search(str(path)):
            location.fail(f"there is no package at {path}")
        warning = f"{pieces.name} points into the machine that built it for conda, so any version from PyPI is taken"
        declared.warn(location, warning)
        return Declared(canonicalize_name(pieces.name), location)
    if editable and not (path and path.is_dir()):
        declared.warn(location, "only a local folder can be editable, so this is installed as an ordinary package")
        editable = False
    address = pieces.url + pieces.fragment
    try:
        requirement = parse_requirement(f"{pieces.name or UNNAMED}{pieces.extras} @ {address}{pieces.marker}")
    except InputError as error:
        location.fail(error.message.rstrip("."))
    if pieces.name:
        return Declared(str(requirement), location, editable=editable)
    return Declared(address, location, unnamed=True, extras=pieces.extras, marker=pieces.marker, editable=editable)


def _as_url(address: str, location: Location) -> str:
    if re.match(r"(hg|svn|bzr)\+", address):
        location.fail(f"{address} is not in git, the only version control that dsenv locks")
    address = re.sub(r"^git\+(\w[\w.-]*@[^:/]+):", r"git+ssh://\1/", address)  # scp's spelling
    address = re.sub(r"^git://", "git+git://", address)
    if "://" in address:
        location.split_url(address)
        return address
    path, hash_sign, fragment = address.removeprefix("file:").partition("#")
    absolute = (location.folder / os.path.expanduser(path.replace("\\", "/"))).resolve()
    return absolute.as_uri() + hash_sign + fragment


def _wheel_name(url: str) -> str:
    """Return the package name if the URL names a wheel, and else ""."""
    if not urlsplit(url).path.endswith(".whl"):
        return ""
    try:
        return parse_wheel_filename(file_name(url))[0]
    except ValueError:
        return ""


def source_address(source: Element) -> str:
    """Return, in pip's spelling, the address in one of uv's or Poetry's tables with `git`, `url` or `path`."""
    fragment = f"#subdirectory={source['subdirectory'].text()}" if source["subdirectory"] else ""
    if source["git"]:
        address = "git+" + source["git"].text().removeprefix("git+")
        if ref := (source["rev"] or source["tag"] or source["branch"]).text(""):
            address += f"@{ref}"
        return address + fragment
    if source["url"]:
        return source["url"].text() + fragment
    return f"file:{source['path'].text()}{fragment}"
