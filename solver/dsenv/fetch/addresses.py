"""A package's own address as a lock holds it, and as it is fetched.

The lock has no user, password or query. An address that came from a variable starts with ${NAME} in the lock too. A
variable stands nowhere else in it: whoever edits the lock could otherwise have the value sent to a host of their own.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from urllib.parse import urldefrag

from dsenv.errors import InputError
from dsenv.fetch.git import GitUrl
from dsenv.fetch.site import Site
from dsenv.fetch.urls import without_secrets
from dsenv.masking import hide, hide_token
from dsenv.util.variables import VARIABLE

TOKEN_HINT = (
    'Put the start of the address, with any token, into one variable: "NAME @ ${BASE}/FILE". '
    "A variable may also stand for the user or the password, before the @ of a host."
)
_REMOTE = re.compile(r"(git\+)?(https?|ssh|git)://[^/\s]+\S*")


def address_in(variable: str) -> str:
    """Return the remote address that a variable holds, and keep it secret. Return "" if it holds anything else."""
    value = os.environ.get(variable, "").strip()
    if not _REMOTE.fullmatch(value):
        return ""
    hide(value, f"${{{variable}}}")
    start = without_secrets(without_options(value)).rstrip("/")
    if start.count("/") > 2:  # any part of its path may be a token
        hide_token(start, f"${{{variable}}}")
        hide_token(start.split("/", 2)[2].rpartition("@")[2], f"${{{variable}}}")
    return value


def without_options(address: str) -> str:
    """Return the URL in one of pip's addresses, without its `git+`, its ref and its fragment."""
    return GitUrl.parse(address).url if address.startswith("git+") else urldefrag(address).url


def address_for_lock(address: str, variables: Iterable[str]) -> str:
    """Return what the lock holds of one of pip's addresses. It may have started with one of `variables`."""
    url = without_secrets(without_options(address))
    is_git = address.startswith("git+")
    for name in variables:
        value = address_in(name)
        if not value:
            continue
        start = without_secrets(without_options(f"git+{value.removeprefix('git+')}" if is_git else value)).rstrip("/")
        if url == start and not is_git:
            return f"${{{name}}}/{url.rpartition('/')[2]}"
        if f"{url}/".startswith(f"{start}/"):
            return f"${{{name}}}{url.removeprefix(start)}"
    return url


def address_to_fetch(locked: str, site: Site) -> str:
    """Return the URL for a lock's address, with the credentials that the project's files give for it."""
    if locked in site.packages:
        return site.packages[locked]
    leading = re.match(VARIABLE, locked)
    if not leading:
        return locked
    value, rest = address_in(leading[1]), locked[leading.end() :]
    if not value:
        raise unset_address_error(leading[1])
    url = without_options(value)
    is_whole = without_secrets(url).endswith(rest) and rest.count("/") == 1
    return url if is_whole else url.rstrip("/") + rest


def unset_address_error(variable: str) -> InputError:
    message = f"A package's address starts with ${{{variable}}}, and that variable holds no address."
    return InputError("unset-variable", message, f"Set {variable}.")
