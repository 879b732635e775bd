"""Run py-rattler with a site's settings. It caches the addresses that it is given, so it gets them without secrets."""

from __future__ import annotations

import asyncio
import atexit
import os
import sys
import threading
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar
from urllib.parse import urlsplit

import rattler
from rattler import exceptions
from rattler.networking import middleware

from dsenv.errors import InputError, mentions_full_disk, surroundings_error
from dsenv.fetch.http.client import RETRIES, timeout_error
from dsenv.fetch.site import Site
from dsenv.fetch.urls import without_secrets
from dsenv.fetch.waiting import timeout
from dsenv.masking import tokens_in_site_address
from dsenv.util.files import cache_dir, text_digest
from dsenv.util.threads import when_stopped

T = TypeVar("T")
_SECONDS_TO_LEAVE = 5


class Stalled(Exception):
    """The work showed no sign of life for the whole time-out."""


def run_async(work: Callable[[], Awaitable[T]], sign_of_life: Callable[[], object] | None = None) -> T:
    """Run one of py-rattler's coroutines from plain code, also inside a notebook's running event loop.

    Raise Stalled if what `sign_of_life` returns stays the same for the time-out.
    """

    async def stoppable() -> T:
        loop = asyncio.get_running_loop()
        task = asyncio.ensure_future(work())
        with when_stopped(lambda: loop.call_soon_threadsafe(task.cancel)):
            if sign_of_life:
                await _watch(task, sign_of_life)
            return await task

    if not _has_running_loop():
        return asyncio.run(stoppable())
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, stoppable()).result()


async def _watch(task: asyncio.Future[Any], sign_of_life: Callable[[], object]) -> None:
    """py-rattler's own time-out is for a whole request, and would end a large download on a slow line."""
    last_sign, last_time = None, time.monotonic()
    while not (await asyncio.wait([task], timeout=timeout() / 4))[0]:
        if (sign := sign_of_life()) != last_sign:
            last_sign, last_time = sign, time.monotonic()
        elif time.monotonic() - last_time >= timeout():
            task.cancel()
            raise Stalled


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@atexit.register
def _wait_for_foreign_threads() -> None:
    """py-rattler hands a result over from a thread of its own. Python aborts if it shuts down before that has left."""
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    while time.monotonic() < deadline:
        own = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
        if sys._current_exceptions().keys() <= own:  # it lists each thread that is inside Python
            return
        time.sleep(0.005)


def plain_channel_url(url: str) -> str:
    """Return a channel's address without credentials, and spelt the way py-rattler spells it."""
    plain = without_secrets(url).rstrip("/") + "/"
    for token in tokens_in_site_address(url):
        plain = plain.replace(f"/{token}/", f"/hidden-{text_digest(token)[:6]}/")
    return rattler.Channel(plain).base_url.rstrip("/")


def make_client(site: Site) -> rattler.Client:
    """Return a client that puts the site's credentials back into each request, or else its own stored logins."""
    addresses = [url.partition("?")[0].rstrip("/") for url in (site.channel_alias, *site.channels.values()) if url]
    with_tokens = {f"{plain_channel_url(url)}/": [f"{without_secrets(url)}/"] for url in addresses}
    with_tokens = {plain: real for plain, real in with_tokens.items() if tokens_in_site_address(real[0])}

    def authorization(host: str, path: str) -> dict[str, str] | None:
        on_host = [urlsplit(url) for url in addresses if urlsplit(url).hostname == host]
        above = [url for url in on_host if path.startswith(url.path)] or on_host
        login = above and site.credentials(f"{above[0].scheme}://{above[0].netloc.rpartition('@')[2]}{path}")
        return {"Authorization": f"Basic {b64encode(':'.join(login).encode()).decode()}"} if login else None

    steps: list[Any] = [middleware.RetryMiddleware(RETRIES - 1)]
    if with_tokens:
        steps.append(middleware.MirrorMiddleware(with_tokens))
    if any(urlsplit(url).username for url in addresses):
        steps.append(middleware.AddHeadersMiddleware(authorization))
    steps += [middleware.AuthenticationMiddleware(), middleware.OciMiddleware()]
    return _client_with(site, [*steps, middleware.GCSMiddleware(), middleware.S3Middleware()])


def _client_with(site: Site, steps: list[Any]) -> rattler.Client:
    """py-rattler takes a proxy, certificates and a home only from the environment, when the client is made."""
    variables = site.environment()
    if os.path.expanduser("~") == "~":
        variables["HOME"] = str(cache_dir())
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        return rattler.Client(steps)
    except exceptions.AuthenticationStorageError as error:
        place = os.environ.get("RATTLER_AUTH_FILE") or "~/.rattler/credentials.json"
        raise InputError("bad-settings", f"The stored logins in {place} cannot be read.") from error
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def download_with_stored_login(site: Site, url: str, write: Callable[[bytes], None]) -> bool:
    """Download a package as py-rattler would, with a login from `pixi auth login` or RATTLER_AUTH_FILE.

    Return whether the server handed it out. Such a download cannot be resumed.
    """
    from rattler.package_streaming import download_to_writer

    client = make_client(site)
    sizes = []

    def take(chunk: bytes) -> None:
        write(chunk)
        sizes.append(len(chunk))

    try:
        run_async(lambda: download_to_writer(client, url, SimpleNamespace(write=take)), lambda: len(sizes))
    except Stalled:
        raise timeout_error(url) from None
    except InterruptedError:
        raise
    except Exception as error:  # py-rattler's errors have no common base
        if mentions_full_disk(str(error)):
            raise surroundings_error("cannot-write", f"Cannot store {url}: {error}") from error
        return False
    return True
