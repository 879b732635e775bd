"""The cache of downloaded files, kept by their sha256. Nothing enters or leaves it unchecked."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from dsenv.errors import InputError, SurroundingsError
from dsenv.fetch import query_cache
from dsenv.fetch.http.client import NETWORK_HINT, RETRIES, Http
from dsenv.fetch.http.login_pages import Refused, is_web_page, login_page_error
from dsenv.fetch.site import Site
from dsenv.fetch.urls import CONDA_ENDINGS, local_path
from dsenv.fetch.waiting import backoff
from dsenv.util.files import cache_dir, file_digest
from dsenv.util.log import log
from dsenv.util.progress import Advance, ignore_progress
from dsenv.util.threads import check_stopped

# These lie beside a download, in the folder that is named by its sha256.
PARTIAL = "partial"  # what has arrived so far
UNPACKED = "unpacked"  # an empty file: uv has unpacked the wheel, so installing it again takes no further space
_HASHED = "hashed"  # the file's state when it was last hashed
_LOCK = "lock"

_CHUNK = 1 << 18
_HEADWAY = 8 << 20  # a try that got this far does not count against the retries


class PartialFile:
    """A file that is arriving. It is hashed on the way, which saves reading it again."""

    def __init__(self, path: Path, advance: Advance) -> None:
        self.path = path
        self.size = 0
        self._advance = advance
        self._digest = hashlib.sha256()

    def __enter__(self) -> PartialFile:
        """Open the file, and count what an earlier try left in it."""
        self._stream = self.path.open("a+b")
        self._stream.seek(0)
        while chunk := self._stream.read(_CHUNK):
            self._count(chunk)
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def write(self, chunk: bytes) -> None:
        check_stopped()
        self._stream.write(chunk)
        self._count(chunk)

    def copy(self, source: IO[bytes], size: int) -> None:
        """Append from `source` until the file has `size` bytes, or `source` ends."""
        while chunk := source.read(max(0, min(_CHUNK, size - self.size))):
            self.write(chunk)

    def is_web_page(self) -> bool:
        self._stream.seek(0)  # writing still appends
        return is_web_page(self._stream.read(1024))

    def restart(self) -> None:
        self._stream.truncate(0)
        self._advance(-self.size)
        self.size = 0
        self._digest = hashlib.sha256()

    def _count(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self.size += len(chunk)
        self._advance(len(chunk))


class DownloadCache:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.http = Http(site)
        self.root = cache_dir() / "files"

    def path(self, name: str, sha256: str) -> Path:
        """Return where the file lies once it is fetched."""
        is_plain_name = "/" not in name and name not in ("", ".", "..", PARTIAL, UNPACKED, _HASHED, _LOCK)
        if not is_plain_name or not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise InputError("bad-requirement", f"{name!r} with sha256 {sha256!r} cannot be a package's file.")
        return self.root / sha256 / name

    def has(self, name: str, sha256: str, *, trust_ctime: bool = False) -> bool:
        """Return whether the file is here and has its hash. A damaged copy is removed.

        With `trust_ctime`, the file is not read if its ctime shows that nothing wrote to it since it was last hashed.
        That misses only decay of the disk itself, so it is for a caller who checks the file's contents later.
        """
        path = self.path(name, sha256)
        if not path.is_file():
            return False
        state = file_state(path)
        with contextlib.suppress(OSError):
            os.utime(path.parent)  # pruning goes by last use
            if trust_ctime and path.with_name(_HASHED).read_bytes() == state:
                return True
        if file_digest(path) == sha256:
            _note_hashed(path, state)
            return True
        log.debug("decided: the cached %s is damaged, and is removed", name)
        path.unlink(missing_ok=True)
        return False

    def fetch(self, url: str, name: str, sha256: str, advance: Advance = ignore_progress) -> Path:
        """Download what is missing of the file, check its hash, and return its path."""
        return self.receive(name, sha256, url, lambda partial: self._download(url, partial), advance)

    def receive(
        self, name: str, sha256: str, origin: str, fill: Callable[[PartialFile], None], advance: Advance
    ) -> Path:
        """Return the file's path. If it is not here, `fill` first completes what an earlier try left, from `origin`."""
        from filelock import FileLock

        path = self.path(name, sha256)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(_LOCK)):
            if self.has(name, sha256):
                advance(path.stat().st_size)
                return path
            with PartialFile(path.with_name(PARTIAL), advance) as partial:
                was_resumed = partial.size > 0
                fill(partial)
                if was_resumed and partial.sha256 != sha256:  # what the earlier try left may be what is wrong
                    partial.restart()
                    fill(partial)
            if partial.sha256 != sha256:
                partial.path.unlink()
                raise SurroundingsError(
                    "hash-mismatch",
                    f"{name} from {origin} has sha256 {partial.sha256}, not {sha256}. It was not installed.",
                    "That source has another file under this name, or the lock was edited.",
                )
            partial.path.replace(path)
            _note_hashed(path, file_state(path))
            return path

    def fetch_unhashed(self, url: str, name: str) -> str:
        """Return the sha256 of a file whose index gives none. It is downloaded, unless it is as it was last time."""
        size, validator = self.http.stamp(url)
        key = ("sha256", url, size, validator)
        is_lasting = validator and not self.site.refresh
        known = query_cache.load(key, query_cache.FOREVER if is_lasting else query_cache.max_age(self.site))
        if known and self.has(name, known, trust_ctime=True):
            return str(known)
        log.debug("decided: %s has no published hash, so it is downloaded to compute one", name)
        self.root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.root, prefix="incoming-") as folder:
            with PartialFile(Path(folder, PARTIAL), ignore_progress) as partial:
                self._download(url, partial)
            path = self.path(name, partial.sha256)
            path.parent.mkdir(exist_ok=True)
            partial.path.replace(path)
        query_cache.save(key, partial.sha256)
        return partial.sha256

    def _download(self, url: str, partial: PartialFile) -> None:
        if source := local_path(url):
            with source.open("rb") as stream:
                partial.restart()
                partial.copy(stream, source.stat().st_size)
            return
        try:
            self._download_with_retries(url, partial)
        except Refused as refusal:
            if not url.endswith(CONDA_ENDINGS):
                raise
            from dsenv.fetch.conda.client import download_with_stored_login

            log.debug("decided: %s Now py-rattler asks, with the logins that it has stored", refusal.message)
            partial.restart()
            if not download_with_stored_login(self.site, url, partial.write) or partial.is_web_page():
                partial.restart()
                raise

    def _download_with_retries(self, url: str, partial: PartialFile) -> None:
        from requests import RequestException

        failures = 0
        while True:
            size_before = partial.size
            try:
                self._resume(url, partial)
                break
            except RequestException as error:  # the connection broke in mid-body
                failures = 1 if partial.size > size_before + _HEADWAY else failures + 1
                if failures > RETRIES:
                    message = f"The download of {url} broke off {failures} times."
                    raise SurroundingsError("network", message, NETWORK_HINT) from error
                log.debug("decided: the download of %s broke off at byte %d, and is resumed", url, partial.size)
                time.sleep(backoff() * 2 ** (failures - 1))
        if partial.is_web_page():
            partial.restart()
            raise login_page_error(url)

    def _resume(self, url: str, partial: PartialFile) -> None:
        headers = {"Accept-Encoding": "identity"}
        if partial.size:
            headers["Range"] = f"bytes={partial.size}-"
        with self.http.get(url, headers, stream=True, allow=(416,)) as response:
            if response.status_code == 416:  # nothing was missing
                return
            if response.status_code != 206:
                partial.restart()
            for chunk in response.iter_content(_CHUNK):
                partial.write(chunk)


def file_state(path: Path) -> bytes:
    """Return something that changes whenever anything writes to the file."""
    stat = path.stat()
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode()


def _note_hashed(path: Path, state: bytes) -> None:
    with contextlib.suppress(OSError):
        path.with_name(_HASHED).write_bytes(state)
