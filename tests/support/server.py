"""A file server on loopback with range requests, a request log, passwords and injected faults."""

import base64
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LOGIN_PAGE = b'<!DOCTYPE html><title>Sign in</title><form><input type="password"></form><a href="/help">Help</a>'


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128  # with the default of 5, parallel clients wait a second for each dropped connection


class Server:
    def __init__(self, root, password=None, tls=None, token=None):
        """With a `token`, every path must start with it, or the query must have it."""
        self.root, self.password, self.token = root, password, token
        self.always = {}  # part of a path -> what all its requests get: a fault, "login" or "silence"
        self.log = []  # (path, first byte, bytes sent)
        self.sent_to_dsenv = []  # the paths of which a client other than uv got any bytes
        # part of a path -> what its next requests get: a status, drop, stall or corrupt
        self.faults = defaultdict(list)
        self.closed = threading.Event()
        self.httpd = _Listener(("127.0.0.1", 0), _Handler)
        self.httpd.owner = self
        self.httpd.handle_error = lambda *_: None
        if tls:
            self.httpd.socket = tls.wrap_socket(self.httpd.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.httpd.server_port}"
        threading.Thread(target=self.httpd.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closed.set()
        self.httpd.shutdown()
        self.httpd.server_close()

    def downloads(self):
        """The names of the packages of which any bytes were sent."""
        return {
            path.rpartition("/")[2] for path, _, size in self.log if size and path.endswith((".whl", ".gz", ".bz2"))
        }

    def asked(self, part):
        return [entry for entry in self.log if part in entry[0]]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _refuse(self, status):
        self.send_response(status)
        if status == 401:
            self.send_header("WWW-Authenticate", 'Basic realm="tests"')
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _send_login_page(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(LOGIN_PAGE)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else LOGIN_PAGE)

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        owner = self.server.owner
        path = unquote(urlsplit(self.path).path)
        expected = owner.password and "Basic " + base64.b64encode(f"user:{owner.password}".encode()).decode()
        if expected and self.headers.get("Authorization") != expected:
            return self._refuse(401)
        is_under_token = bool(owner.token) and path.startswith(f"/{owner.token}/")
        path = path.removeprefix(f"/{owner.token}")
        if owner.token and not is_under_token and owner.token not in self.path and "/files/" not in path:
            return self._refuse(403)
        queues = [queue for part, queue in owner.faults.items() if part in path and queue and self.command == "GET"]
        fault = queues[0].pop(0) if queues else None
        fault = fault or next((always for part, always in owner.always.items() if part in path), None)
        if fault == "silence":
            return owner.closed.wait(120)
        if fault == "login":
            return self._send_login_page()
        file = owner.root / path.lstrip("/")
        file = file / "index.html" if file.is_dir() else file
        if isinstance(fault, int) or not file.is_file():
            owner.log.append((path, 0, 0))
            return self._refuse(fault or 404)
        data = file.read_bytes()
        data = data.replace(b'href="/', f'href="/{owner.token}/'.encode()) if is_under_token else data
        data = data[:-1] + bytes([data[-1] ^ 1]) if fault == "corrupt" else data
        first, last = 0, len(data) - 1
        if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            first = int(wanted[1]) if wanted[1] else max(0, len(data) - int(wanted[2]))
            last = min(last, int(wanted[2])) if wanted[1] and wanted[2] else last
        if first >= len(data):
            return self._refuse(416)
        body = data[first : last + 1]
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("Content-Type", "text/html" if file.suffix == ".html" else "application/octet-stream")
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        body = b"" if self.command == "HEAD" else body[: len(body) // 2] if fault in ("drop", "stall") else body
        owner.log.append((path, first, len(body)))
        if body and not self.headers.get("User-Agent", "").startswith("uv/"):
            owner.sent_to_dsenv.append(path)
        self.wfile.write(body)
        if fault == "stall":
            owner.closed.wait(120)
        return None
