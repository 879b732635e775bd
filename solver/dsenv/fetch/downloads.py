"""Downloaded files, kept by their sha256. Nothing enters or leaves the store unchecked."""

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
from dsenv.fetch.http import NETWORK_HINT, RETRIES, Http, backoff
from dsenv.fetch.site import local_path
from dsenv.util.files import cache_dir, file_digest
from dsenv.util.threads import check_stopped

Advance = Callable[[int], None]
_CHUNK = 1 << 18
_HEADWAY = 8 << 20  # a try that got this far does not count against the retries


def _ignore(amount: int) -> None:
    pass


def _state(path: Path) -> bytes:
    stat = path.stat()
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode()


def _note_hashed(path: Path, state: bytes) -> None:
    with contextlib.suppress(OSError):
        path.with_name("hashed").write_bytes(state)


class Draft:
    """A file that is arriving. It is hashed on the way, which saves reading it again."""

    def __init__(self, path: Path, advance: Advance) -> None:
        self.path, self._advance = path, advance
        self.size, self._digest = 0, hashlib.sha256()

    def __enter__(self) -> Draft:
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
        """Read on until the draft has `size` bytes, or `source` ends."""
        while chunk := source.read(max(0, min(_CHUNK, size - self.size))):
            self.write(chunk)

    def restart(self) -> None:
        self._stream.truncate(0)
        self._advance(-self.size)
        self.size, self._digest = 0, hashlib.sha256()

    def _count(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self.size += len(chunk)
        self._advance(len(chunk))


class Store:
    def __init__(self, http: Http) -> None:
        self.http = http
        self.root = cache_dir() / "files"

    def path(self, name: str, sha256: str) -> Path:
        if (
            "/" in name
            or name in ("", ".", "..", "lock", "partial", "hashed")
            or not re.fullmatch(r"[0-9a-f]{64}", sha256)
        ):
            raise InputError("bad-requirement", f"{name!r} with sha256 {sha256!r} cannot be a package's file.")
        return self.root / sha256 / name

    def has(self, name: str, sha256: str, *, unwritten_will_do: bool = False) -> bool:
        """Whether the file is here and intact. A damaged copy is removed.

        With `unwritten_will_do`, it is not read if its ctime shows that nothing wrote to it since it was last hashed.
        That misses only the decay of the disk itself, so it is for a caller who checks the file's contents.
        """
        path = self.path(name, sha256)
        if not path.is_file():
            return False
        state = _state(path)
        with contextlib.suppress(OSError):
            os.utime(path.parent)  # pruning goes by last use
            if unwritten_will_do and path.with_name("hashed").read_bytes() == state:
                return True
        if file_digest(path) == sha256:
            _note_hashed(path, state)
            return True
        path.unlink(missing_ok=True)
        return False

    def fetch(self, url: str, name: str, sha256: str, advance: Advance = _ignore) -> Path:
        """The file's path, after downloading what is missing of it."""
        return self.receive(name, sha256, url, lambda draft: self._download(url, draft), advance)

    def receive(self, name: str, sha256: str, origin: str, fill: Callable[[Draft], None], advance: Advance) -> Path:
        """The file's path. If it is not here, `fill` completes what an earlier try left."""
        from filelock import FileLock

        path = self.path(name, sha256)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("lock")):
            if self.has(name, sha256):
                advance(path.stat().st_size)
                return path
            with Draft(path.with_name("partial"), advance) as draft:
                resumed = draft.size
                fill(draft)
                if draft.sha256 != sha256 and resumed:  # what an earlier run left may be what is wrong
                    draft.restart()
                    fill(draft)
            if draft.sha256 != sha256:
                draft.path.unlink()
                raise SurroundingsError(
                    "hash-mismatch",
                    f"{name} from {origin} has sha256 {draft.sha256}, not {sha256}. It was not installed.",
                    "That source has another file under this name, or the lock was edited.",
                )
            draft.path.replace(path)
            _note_hashed(path, _state(path))
            return path

    def add(self, url: str, name: str) -> str:
        """Download a file whose index gives no hash, and return its sha256."""
        self.root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.root, prefix="incoming-") as folder:
            with Draft(Path(folder, "partial"), _ignore) as draft:
                self._download(url, draft)
            self.path(name, draft.sha256).parent.mkdir(exist_ok=True)
            draft.path.replace(self.path(name, draft.sha256))
        return draft.sha256

    def _download(self, url: str, draft: Draft) -> None:
        if source := local_path(url):
            with source.open("rb") as stream:
                draft.restart()
                draft.copy(stream, source.stat().st_size)
            return
        from requests import RequestException

        failures = 0
        while True:
            before = draft.size
            try:
                self._resume(url, draft)
                return
            except RequestException as error:  # the connection broke in mid-body
                failures = 1 if draft.size > before + _HEADWAY else failures + 1
                if failures > RETRIES:
                    message = f"The download of {url} broke off {failures} times."
                    raise SurroundingsError("network", message, NETWORK_HINT) from error
                time.sleep(backoff() * 2 ** (failures - 1))

    def _resume(self, url: str, draft: Draft) -> None:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={draft.size}-"} if draft.size else {})
        with self.http.get(url, headers, stream=True, allow=(416,)) as response:
            if response.status_code == 416:  # nothing was missing
                return
            if response.status_code != 206:
                draft.restart()
            for chunk in response.iter_content(_CHUNK):
                draft.write(chunk)
