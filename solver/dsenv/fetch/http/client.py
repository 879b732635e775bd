"""HTTP with retries and time-outs, and remote files that can be read in pieces."""

from __future__ import annotations

import errno
import io
import os
import threading
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, BinaryIO

from dsenv.errors import SurroundingsError
from dsenv.fetch.http import logins
from dsenv.fetch.http.login_pages import ACCESS_DENIED, LOGIN_HINT, Refused
from dsenv.fetch.site import Site
from dsenv.fetch.trust import trusting_adapter
from dsenv.fetch.urls import local_path
from dsenv.fetch.waiting import backoff, timeout
from dsenv.util.log import log

if TYPE_CHECKING:
    import requests
    from _typeshed import WriteableBuffer
    from requests.adapters import HTTPAdapter

RETRIES = 4
NO_RANGES = "no-ranges"
_BLOCK = 1 << 19
_KEPT_BLOCKS = 32
_MOST_IDLE_CONNECTIONS = 32
NETWORK_HINT = "Check the connection and your mirror, proxy and certificate settings (docs/how-to/mirrors.md)."


class Http:
    """Requests with a site's credentials, proxy and CA bundle. Any thread may make them."""

    def __init__(self, site: Site, retries: int = RETRIES) -> None:
        self.site = site
        self.retries = retries
        self._local = threading.local()
        self._recent_block = lru_cache(_KEPT_BLOCKS)(self._block)  # a zip is read back and forth, and opened again

    def _session(self) -> requests.Session:
        if not hasattr(self._local, "session"):
            import requests  # slow to import, and not needed where everything is cached

            self._local.session = requests.Session()
            for scheme in ("http://", "https://"):
                self._local.session.mount(scheme, self._connections)
        session: requests.Session = self._local.session
        return session

    @cached_property
    def _connections(self) -> HTTPAdapter:
        """Threads share these, because each new connection reads the whole CA bundle."""
        from urllib3.util.retry import Retry

        transient = (408, 429, 500, 502, 503, 504)
        retry = Retry(self.retries, backoff_factor=backoff(), status_forcelist=transient, raise_on_status=False)
        return trusting_adapter(pool_maxsize=_MOST_IDLE_CONNECTIONS, max_retries=retry)

    def get(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        *,
        stream: bool = False,
        allow: tuple[int, ...] = (),
        method: str = "GET",
    ) -> requests.Response:
        """Return the response. Raise a SurroundingsError unless its status is a success or is in `allow`."""
        if self.site.offline:
            raise SurroundingsError("offline", f"{url} is needed and is not in the cache.", "Run without --offline.")
        log.debug("request: %s %s %s", method, url, (headers or {}).get("Range", ""))
        login = logins.known_login(self.site, url)
        response = self._request(method, url, headers, stream, login or self.site.credentials(url))
        if response.status_code == 401 and not login and (login := logins.find_login(self.site, url)):
            response.close()
            response = self._request(method, url, headers, stream, login)
        if response.ok or response.status_code in allow:
            return response
        response.close()
        message = f"{url} answered {response.status_code} {response.reason}."
        if response.status_code in (401, 403):
            raise Refused(ACCESS_DENIED, message, LOGIN_HINT)
        kind = Refused if response.status_code == 404 else SurroundingsError
        raise kind("network", message, NETWORK_HINT)

    def _request(
        self, method: str, url: str, headers: Mapping[str, str] | None, stream: bool, login: logins.Login | None
    ) -> requests.Response:
        from requests.auth import HTTPBasicAuth

        try:
            return self._session().request(
                method,
                url,
                headers=headers,
                stream=stream,
                timeout=(min(15, timeout()), timeout()),
                auth=HTTPBasicAuth(login[0].encode(), login[1].encode()) if login else None,
                verify=self.site.cert or True,
                proxies=self.site.proxies(url),
            )
        except (OSError, ValueError) as error:  # requests' own errors are of these kinds too
            raise network_error(url, error) from error

    def size(self, url: str) -> int:
        """Return the size of a file in bytes, or 0 if the server does not say."""
        return self.stamp(url)[0]

    def stamp(self, url: str) -> tuple[int, str]:
        """Return the size of a file, and what changes whenever the file does. Each is empty if it is not told."""
        if path := local_path(url):
            return (path.stat().st_size, str(path.stat().st_ctime_ns)) if path.exists() else (0, "")
        response = self.get(url, {"Accept-Encoding": "identity"}, method="HEAD", allow=tuple(range(400, 600)))
        if not response.ok:
            return 0, ""
        length = response.headers.get("Content-Length", "")
        validator = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        return int(length) if length.isdecimal() else 0, validator

    def open(self, url: str) -> BinaryIO:
        """Return a seekable view of a remote file, so that one member of a wheel costs only its own bytes."""
        if path := local_path(url):
            return path.open("rb")
        return io.BufferedReader(_RemoteFile(partial(self._recent_block, url)))

    def _block(self, url: str, number: int) -> tuple[bytes, int]:
        """Return one block of a remote file, and the size of the whole."""
        first = number * _BLOCK
        response = self.get(url, {"Range": f"bytes={first}-{first + _BLOCK - 1}"}, stream=True)
        if response.status_code != 206:
            response.close()
            raise SurroundingsError(NO_RANGES, f"The server of {url} does not answer range requests.")
        try:
            return response.content, int(response.headers["Content-Range"].rpartition("/")[2])
        except OSError as error:
            raise network_error(url, error) from error


class _RemoteFile(io.RawIOBase):
    def __init__(self, block: Callable[[int], tuple[bytes, int]]) -> None:
        self._block = block
        self._position = 0
        _, self._size = block(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "negative position")  # zipfile expects this of a short file
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        if self._position >= self._size:
            return 0
        view = memoryview(buffer)
        number, start = divmod(self._position, _BLOCK)
        data = self._block(number)[0][start : start + len(view)]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


def network_error(url: str, error: BaseException) -> SurroundingsError:
    """Return the error for a request that failed. It names the first cause."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, TimeoutError):
        return timeout_error(url)
    return SurroundingsError("network", f"Cannot fetch {url}: {str(error).rstrip('.')}.", NETWORK_HINT)


def timeout_error(what: str) -> SurroundingsError:
    hint = f"{NETWORK_HINT} DSENV_HTTP_TIMEOUT sets how many seconds dsenv waits."
    return SurroundingsError("network", f"The request timed out: {what} has stopped answering.", hint)
