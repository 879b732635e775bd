"""A mirror on loopback that lets its clients cache, as the public registries do. A site's own may forbid that."""

from __future__ import annotations

import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

from dsenv.fetch.settings.load import load_site

_OF_REQUESTS = ("Accept", "Range")
_OF_ANSWERS = ("Content-Type", "Content-Length", "Content-Range", "Accept-Ranges", "ETag", "Last-Modified")
_SECONDS_FOR_PAGES = 600
_SECONDS_FOR_FILES = 365 * 86400


class _Handler(BaseHTTPRequestHandler):
    """It answers /SCHEME/HOST/PATH with what that address does."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    session = requests.Session()

    def do_GET(self) -> None:
        url = self.path[1:].replace("/", "://", 1)
        asked = {name: self.headers[name] for name in _OF_REQUESTS if name in self.headers}
        with self.session.request(self.command, url, headers=asked | {"Accept-Encoding": ""}, stream=True) as answer:
            headers = {name: answer.headers[name] for name in _OF_ANSWERS if name in answer.headers}
            is_page = url.endswith(("/", ".json", ".zst"))
            body = b""
            if self.command == "GET" and (url.endswith("/") or "Content-Length" not in headers):
                body = self._with_own_links(answer.content) if url.endswith("/") else answer.content
                headers["Content-Length"] = str(len(body))
            headers["Cache-Control"] = f"public, max-age={_SECONDS_FOR_PAGES if is_page else _SECONDS_FOR_FILES}"
            self.send_response(answer.status_code)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):  # a client may want only the start of a file
                self.wfile.write(body)
                shutil.copyfileobj(answer.raw, self.wfile, 1 << 20)

    do_HEAD = do_GET

    def _with_own_links(self, page: bytes) -> bytes:
        origin = "/".join(self.path.split("/")[:3]).encode()
        page = re.sub(rb'(href="|"url": ?")/', rb"\1" + origin + b"/", page)
        return re.sub(rb'(href="|"url": ?")(https?)://', rb"\1/\2/", page)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def caching_mirror() -> Iterator[tuple[str, str]]:
    """Yield its addresses for this site's PyPI and conda-forge."""
    site = load_site()
    _Handler.session.verify = site.cert or True
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        start = f"http://127.0.0.1:{server.server_port}/"
        yield start + site.index("pypi").replace("://", "/"), start + site.channel("conda-forge").replace("://", "/")
        server.shutdown()
