"""Tell a login page. A server that wants a login may send one in place of what was asked for."""

from __future__ import annotations

import re

from dsenv.errors import SurroundingsError
from dsenv.fetch import query_cache

ACCESS_DENIED = "access-denied"
LOGIN_HINT = "Give dsenv a login for it, or log in to the network first (docs/how-to/mirrors.md)."
_SIGNS = re.compile(r"<form\b|\b(log|sign)[ _-]?(in|on)\b|\b(password|sso|saml|oauth2?|unauthori[sz]ed)\b", re.I)
_RECENTLY = ("a login page was sent",)


class Refused(SurroundingsError):
    """The server answered, and did not hand the thing out. A login may change that."""


def is_web_page(start: bytes) -> bool:
    """Return whether these first bytes are HTML's. No package and no repodata starts so."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]", start))


def asks_for_login(text: str) -> bool:
    return bool(_SIGNS.search(text))


def login_page_error(url: str) -> Refused:
    query_cache.save(_RECENTLY, True)
    return Refused(ACCESS_DENIED, f"{url} answered with a login page, or another web page of that kind.", LOGIN_HINT)


def was_sent_recently() -> bool:
    """Return whether uv's cache may still hold a login page in place of an index's."""
    return bool(query_cache.load(_RECENTLY, 2 * query_cache.TRUSTED_SECONDS))
