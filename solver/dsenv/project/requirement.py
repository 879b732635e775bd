"""One requirement, in any of the spellings that pip takes."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from packaging.utils import canonicalize_name, parse_wheel_filename

from dsenv.errors import InputError
from dsenv.fetch.urls import SDIST_ENDINGS, file_name, local_path, without_credentials
from dsenv.model.requirements import parse_requirement
from dsenv.project.collected import Collected, Item, Place, expand_variables
from dsenv.util.schema import Element

_NAMED = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?P<extras>\[[^\]]*\])?\s*@\s*(?P<address>(?:[\w+]+:|[./~]).*)")
_PATH = re.compile(r"[./~]|[\w.-]+[/\\]|[^<>=!~;\s]+(\.whl|" + "|".join(map(re.escape, SDIST_ENDINGS)) + r")\b")


def is_address(text: str) -> bool:
    return bool(re.match(r"[\w+]+://|git\+|file:", text) or _PATH.match(text))


def read_requirement(text: str, place: Place, into: Collected, *, editable: bool = False) -> Item | None:
    if re.search(r"(?<!file)://[^?\s]*\$\{", without_credentials(text)):
        hint = "Put secrets before an @ (https://user:${TOKEN}@host/...), or serve the package from an index."
        place.fail("a variable in the host or path of an address would be written into the lock", hint)
    text = expand_variables(text).strip()
    named = None if is_address(text) else _NAMED.fullmatch(text)
    if not named and not is_address(text) and not editable:
        try:
            return Item(str(parse_requirement(text)), place)
        except InputError as error:
            if not place.file:
                raise
            place.fail(error.message.rstrip("."), error.hint)
    address, *marker = re.split(r"\s*;\s+|\s+;\s*", named["address"] if named else text, maxsplit=1)
    name, extras = (named["name"], named["extras"] or "") if named else ("", "")
    if bracket := re.search(r"\[[^\]/]*\]$", address):
        address, extras = address[: bracket.start()], bracket[0]
    address, _, fragment = _absolute(address, place).partition("#")
    options = {key: values[0] for key, values in parse_qs(fragment).items()}
    name = name or re.sub(r"-\d.*", "", options.pop("egg", "")) or _wheel_name(address)
    kept = "&".join(f"{key}={options[key]}" for key in ("sha256", "subdirectory") if key in options)
    if (path := local_path(address)) and not path.exists():
        if not (name and re.search(r"conda|croot|/work$|/tmp/build/", str(path))):
            place.fail(f"there is no package at {path}")
        into.warn(place, f"{name} points into the machine that built it for conda, so any version from PyPI is taken")
        return Item(canonicalize_name(name), place)
    if editable and not (path and path.is_dir()):
        into.warn(place, "only a local folder can be editable, so this is installed as an ordinary package")
        editable = False
    address += f"#{kept}" if kept else ""
    ending = f" ; {marker[0]}" if marker else ""
    try:
        spelt = str(parse_requirement(f"{name or 'unnamed'}{extras} @ {address}{ending}"))
    except InputError as error:
        place.fail(error.message.rstrip("."))
    return Item(spelt, place, editable=editable) if name else Item(address, place, True, extras, ending, editable)


def _absolute(address: str, place: Place) -> str:
    if re.match(r"(hg|svn|bzr)\+", address):
        place.fail(f"{address} is not in git, the only version control that dsenv locks")
    address = re.sub(r"^git\+git@([^:/]+):", r"git+ssh://git@\1/", address)  # scp's spelling
    address = re.sub(r"^git://", "git+git://", address)
    if "://" in address:
        place.split_url(address)
        return address
    path, mark, fragment = address.removeprefix("file:").partition("#")
    return (place.folder / Path(path.replace("\\", "/")).expanduser()).resolve().as_uri() + mark + fragment


def _wheel_name(address: str) -> str:
    try:
        return parse_wheel_filename(file_name(address))[0] if urlsplit(address).path.endswith(".whl") else ""
    except ValueError:
        return ""


def source_address(source: Element) -> str:
    """From uv's or Poetry's table of git, url or path."""
    subdirectory = f"#subdirectory={source['subdirectory'].text()}" if source["subdirectory"] else ""
    if source["git"]:
        ref = (source["rev"] or source["tag"] or source["branch"]).text("")
        return f"git+{source['git'].text().removeprefix('git+')}{'@' if ref else ''}{ref}{subdirectory}"
    return (source["url"].text() if source["url"] else "file:" + source["path"].text()) + subdirectory
