"""Downloaded files, kept by their sha256. Nothing enters or leaves the store unchecked."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import requests
from filelock import FileLock

from dsenv.errors import SurroundingsError
from dsenv.files import cache_dir
from dsenv.sources.http import NETWORK_HINT, RETRIES, Http, backoff
from dsenv.sources.site import local_path

Advance = Callable[[int], None]
_CHUNK = 1 << 18


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _ignore(amount: int) -> None:
    pass


class Store:
    def __init__(self, http: Http) -> None:
        self.http = http
        self.root = cache_dir() / "files"

    def path(self, name: str, sha256: str) -> Path:
        return self.root / sha256 / name

    def has(self, name: str, sha256: str) -> bool:
        """Whether the file is here and intact. A damaged copy is removed."""
        path = self.path(name, sha256)
        if not path.is_file():
            return False
        if file_digest(path) == sha256:
            return True
        path.unlink(missing_ok=True)
        return False

    def fetch(self, url: str, name: str, sha256: str, advance: Advance = _ignore) -> Path:
        """The file's path, after downloading what is missing of it."""
        path = self.path(name, sha256)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("lock")):
            if self.has(name, sha256):
                advance(path.stat().st_size)
                return path
            partial = path.with_name("partial")
            resumed = partial.exists()
            self._download(url, partial, advance)
            found = file_digest(partial)
            if found != sha256 and resumed:  # what an earlier run left may be what is wrong
                partial.unlink()
                self._download(url, partial, _ignore)
                found = file_digest(partial)
            if found != sha256:
                partial.unlink()
                raise SurroundingsError(
                    "hash-mismatch",
                    f"{name} from {url} has sha256 {found}, where {sha256} was expected. It was not installed.",
                    "The mirror has another file under this name, or the lock was edited.",
                )
            return partial.replace(path)

    def add(self, url: str, name: str) -> str:
        """Download a file whose index gives no hash, and return its sha256."""
        self.root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.root) as folder:
            partial = Path(folder, "partial")
            self._download(url, partial, _ignore)
            sha256 = file_digest(partial)
            self.path(name, sha256).parent.mkdir(exist_ok=True)
            partial.replace(self.path(name, sha256))
        return sha256

    def _download(self, url: str, partial: Path, advance: Advance) -> None:
        if source := local_path(url):
            shutil.copyfile(source, partial)
            advance(partial.stat().st_size)
            return
        advance(partial.stat().st_size if partial.exists() else 0)
        for attempt in range(RETRIES + 1):
            try:
                self._resume(url, partial, advance)
                return
            except requests.RequestException as error:  # the connection broke in mid-body
                if attempt == RETRIES:
                    message = f"The download of {url} broke off {attempt + 1} times."
                    raise SurroundingsError("network", message, NETWORK_HINT) from error
                time.sleep(backoff() * 2**attempt)

    def _resume(self, url: str, partial: Path, advance: Advance) -> None:
        have = partial.stat().st_size if partial.exists() else 0
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        with self.http.get(url, headers, stream=True, allow=(416,)) as response:
            if response.status_code == 416:  # nothing was missing
                return
            continued = response.status_code == 206
            if not continued:
                advance(-have)
            with partial.open("ab" if continued else "wb") as stream:
                for chunk in response.iter_content(_CHUNK):
                    stream.write(chunk)
                    advance(len(chunk))
