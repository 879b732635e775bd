"""Logins that the user has stored with `uv auth login`, or in a keyring. They are looked for once a host asks."""

from __future__ import annotations

import base64
import json
import os
import shutil
import sys
import threading
from urllib.parse import quote, unquote, urlsplit

from dsenv.fetch.site import Site
from dsenv.fetch.urls import without_credentials, without_secrets
from dsenv.fetch.uv import run_uv
from dsenv.masking import holds_token
from dsenv.util import process
from dsenv.util.log import log

Login = tuple[str, str]  # the user and the password
_SECONDS_FOR_KEYRING = 60  # it may ask the user to unlock it
_ASKING = threading.Lock()
_answers: dict[str, Login | None] = {}  # by service


def count() -> int:
    """Return how many logins were found so far."""
    return sum(map(bool, list(_answers.values())))


def known_login(site: Site, url: str) -> Login | None:
    """Return the stored login for `url` if one was found before."""
    return _answers.get(_service(site, url)) if _answers else None


def find_login(site: Site, url: str) -> Login | None:
    """Return the stored login for `url`, if there is one."""
    service = _service(site, url)
    user = unquote(urlsplit(url).username or urlsplit(site.address_above(url)).username or "")
    with _ASKING:
        if service not in _answers:
            _answers[service] = _from_uv(service) or _from_keyring(service, user)
            log.debug("decided: %s stored login is used for %s", "a" if _answers[service] else "no", service)
        return _answers[service]


def with_known_login(site: Site, url: str) -> str:
    """Return the address for uv, with the stored login if one was found."""
    login = known_login(site, url)
    if not login:
        return url
    user, password = (quote(text, safe="") for text in login)
    return without_credentials(url).replace("://", f"://{user}:{password}@", 1)


def _service(site: Site, url: str) -> str:
    """Return the address that a login is filed under: the index's, or else the host's."""
    parts = urlsplit(url)
    return without_secrets(site.address_above(url) or f"{parts.scheme}://{parts.netloc}/")


def _from_uv(service: str) -> Login | None:
    result = run_uv("auth", "helper", "--protocol", "bazel", "get", stdin=json.dumps({"uri": service}))
    headers = json.loads(result.stdout)["headers"] if result.ok else {}
    scheme, _, encoded = headers.get("Authorization", [""])[0].partition(" ")
    if scheme != "Basic":
        return None
    user, _, password = base64.b64decode(encoded).decode().partition(":")
    return user, password


def _from_keyring(service: str, user: str) -> Login | None:
    """Ask the `keyring` program, as it has the user's own backends. As in pip, the index comes before its host."""
    program = shutil.which("keyring") or shutil.which("keyring", path=os.path.dirname(sys.executable))
    if not program or "disabled" in map(os.environ.get, ("PIP_KEYRING_PROVIDER", "UV_KEYRING_PROVIDER")):
        return None
    host = urlsplit(service).netloc
    # A program's arguments are open to every user, so an address with a token in its path is not asked for.
    for name in (host,) if holds_token(service) else (service, host):
        words = ["get", name, user] if user else ["--mode", "creds", "get", name]
        result = process.run([program, *words], timeout=_SECONDS_FOR_KEYRING, hold_locks=False)
        lines = [user, *result.stdout.splitlines()] if user else result.stdout.splitlines()
        if result.ok and len(lines) == 2:
            return lines[0], lines[1]
    return None
