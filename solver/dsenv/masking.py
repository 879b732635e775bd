"""Tell the credentials in an address, and keep them out of text.

A user, a password and a query have their places. A token in a path is known by its looks, or by the variable that it
came from. The values that this process has met are remembered, so that they are masked wherever they turn up.
"""

from __future__ import annotations

import os
import re
from itertools import pairwise
from urllib.parse import quote

MASK = "***"
_SHORTEST_SECRET = 6  # a shorter value, such as "false", would mask ordinary words
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(KEY|PAT)($|_)", re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^/\s]{1,4096}|[\w.-]{1,64}:(?!\d+/)[^@\s]{1,256})@")
_URL = re.compile(r"(?P<host>\bhttps?://[^/?\s'\"`]*)(?P<path>[^?#\s'\"`)]*)(?P<query>\?[^#\s'\"`)]+)?")
_FILE = re.compile(r".*\.(whl|gz|bz2|xz|zip|tgz|conda|git|html|json|zst|metadata)(@.*|[.,:]*)")
_HASH = re.compile(r"[0-9a-f]{20,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_TELLING_WORD = re.compile(r"secret|token(?!iz)", re.IGNORECASE)

_stand_ins: dict[str, str] = {}  # what is shown for each hidden value
_in_addresses: set[str] = set()  # the hidden values that a tool would store as a part of an address


def hide(value: str, stand_in: str = MASK) -> None:
    """Mask `value` from now on, also in the spelling that a package's name gets."""
    if len(value) >= _SHORTEST_SECRET:
        for spelling in (value, quote(value, safe=""), re.sub(r"[-_.]+", "-", value).lower()):
            _stand_ins.setdefault(spelling, stand_in)


def hide_token(value: str, stand_in: str = MASK) -> None:
    """Do as `hide` does, for a part of an address that must also stay out of caches."""
    hide(value, stand_in)
    _in_addresses.add(value)


def holds_token(text: str) -> bool:
    """Return whether the text has an address with a query, or one with a token that was hidden."""
    has_query = "?" in text and any(found["query"] for found in _URL.finditer(text))
    return has_query or any(token in text for token in list(_in_addresses))


def redact(text: str) -> str:
    """Mask the hidden values, and whatever may be a credential in an address."""
    for value in sorted(_stand_ins, key=len, reverse=True):
        text = text.replace(value, _stand_ins[value])
    return _URL.sub(_masked_url, _USER_AND_PASSWORD.sub(f"{MASK}@", text))


def redact_variables(text: str) -> str:
    """Mask the value of each variable whose name says that it is a secret."""
    for value in _secret_values():
        text = text.replace(value, MASK).replace(quote(value, safe=""), MASK)
    return text


def stand_in_for(value: str) -> str:
    return _stand_ins.get(value, MASK)


def tokens_in_package_address(url: str) -> list[str]:
    """Return the parts of the path that clearly are tokens. A hash is none here: it is how files are filed."""
    return [part for before, part in _path_parts(url) if _is_token(before, part)]


def tokens_in_site_address(url: str) -> list[str]:
    """Return the parts of the path of an index or a channel that may be tokens. Its other parts are plain words."""
    return [part for before, part in _path_parts(url) if _is_token(before, part) or _may_be_token(part)]


def _masked_url(found: re.Match[str]) -> str:
    tokens = {part for before, part in _path_parts(found[0]) if _is_token(before, part) or _HASH.fullmatch(part)}
    path = "/".join(MASK if part in tokens else part for part in found["path"].split("/"))
    return found["host"] + path + (f"?{MASK}" if found["query"] else "")


def _path_parts(url: str) -> list[tuple[str, str]]:
    """Return each part of the path that is no file's name, after the part before it."""
    found = _URL.search(url)
    parts = found["path"].split("/") if found else []
    return [(before, part) for before, part in pairwise(parts) if part and not _FILE.fullmatch(part)]


def _is_token(before: str, part: str) -> bool:
    if (before in ("t", "token", "priv") and len(part) >= 8) or part in _secret_values():
        return True
    if _HASH.fullmatch(part):
        return False
    if _TELLING_WORD.search(part) and re.search(r"\d|[A-Z]{3}", part):
        return True
    return any(map(_looks_random, re.findall(r"[A-Za-z0-9]{12,}", part)))


def _may_be_token(part: str) -> bool:
    if _HASH.fullmatch(part) or any(value in part for value in list(_stand_ins)):
        return True
    if _TELLING_WORD.search(part) and len(part) >= 10:
        return True
    words = [word for word in re.findall(r"[A-Za-z0-9]{8,}", part) if re.search(r"\d", word)]
    return any(_runs(word) >= 4 or re.search(r"[A-Z]{2}|\d{5}[a-z]|[a-z]\d{5}", word) for word in words)


def _looks_random(word: str) -> bool:
    has_many_digits = len(word) >= 16 and len(re.findall(r"\d", word)) >= 3 and not word.isdecimal()
    return has_many_digits or _runs(word) >= len(word) / 2


def _runs(word: str) -> int:
    """Count the runs of small letters, of capitals and of digits."""
    return len(re.findall(r"[a-z]+|[A-Z]+|\d+", word))


def _secret_values() -> list[str]:
    values = [os.environ.get(name, "") for name in list(os.environ) if _SECRET_VARIABLE.search(name)]
    return [value for value in values if len(value) >= _SHORTEST_SECRET]
