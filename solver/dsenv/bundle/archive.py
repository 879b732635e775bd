"""The bundle's format: a plain tar whose first member lists the sha256 of every other.

A bundle may come from anyone. It is never extracted as a whole: members are read by name and checked on the way.
"""

from __future__ import annotations

import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NoReturn

from dsenv.errors import InputError
from dsenv.util.progress import Advance, ignore_progress
from dsenv.util.schema import Element
from dsenv.util.text import MAX_INPUT_BYTES

FORMAT = 2  # format 1 has no BUILT
BAD_BUNDLE = "bad-bundle"
MANIFEST = "bundle.json"
LOCK = "env.lock"
PROGRAM = "dsenv.tar"
BUILT = "built.tar"  # wheels and ops that were compiled, laid out as in a build cache
MAX_MEMBERS = 20_000
_NAME = (
    r"env\.lock|dsenv\.tar|built\.tar"
    r"|files/[0-9a-f]{64}/[^/\x00-\x1f]{1,255}(?<!/\.)(?<!/\.\.)|sources/\w[\w.-]{0,127}"
)
_COPY_AGAIN = "Copy it again, or write it anew with `dsenv pack`."


def write_archive(path: Path, members: Mapping[str, tuple[Path, str]], advance: Advance) -> None:
    """Write the members, each given as a file and its sha256. The same members give the same bytes."""
    hashes = {name: sha256 for name, (_, sha256) in members.items()}
    manifest = json.dumps({"format": FORMAT, "members": hashes})
    with tarfile.open(path, "w", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
        archive.addfile(_header(MANIFEST, len(manifest)), io.BytesIO(manifest.encode()))
        for name, (source, _) in members.items():
            with source.open("rb") as stream:
                archive.addfile(_header(name, source.stat().st_size), stream)
            advance(source.stat().st_size)


def _header(name: str, size: int) -> tarfile.TarInfo:
    header = tarfile.TarInfo(name)
    header.size = size
    return header


class _BoundedReader(io.BufferedReader):
    """Refuses large reads, as tarfile reads an extended header whole, whatever size it claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MAX_INPUT_BYTES:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


class Archive:
    """An open bundle. Opening it checks its list of members, but not yet their hashes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.members = self._list()
        if next(iter(self.members), None) != MANIFEST:
            self.refuse(f"is not a dsenv bundle: it does not begin with {MANIFEST}")
        try:
            manifest = Element(json.loads(self._read_whole(MANIFEST)), f"{path}: {MANIFEST}", BAD_BUNDLE)
        except (ValueError, RecursionError):
            self.refuse(f"has a damaged {MANIFEST}")
        manifest.check_format(FORMAT)
        self.hashes = {
            name.matching(_NAME, "a member's name"): value.matching(r"[0-9a-f]{64}", "a sha256")
            for name, value in manifest["members"].items()
        }
        for name in self.members.keys() - {MANIFEST, *self.hashes}:
            self.refuse(f"holds {name[:100]!r}, which its {MANIFEST} does not list")
        for name in self.hashes:
            self.require(name)

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(BAD_BUNDLE, f"{self.path} {problem}.", _COPY_AGAIN)

    def require(self, name: str) -> None:
        if name not in self.members:
            self.refuse(f"is cut short or incomplete: it lacks {name}")

    def _list(self) -> dict[str, tarfile.TarInfo]:
        if not self.path.is_file():
            raise InputError("file-not-found", f"There is no bundle at {self.path}.")
        members: dict[str, tarfile.TarInfo] = {}
        try:
            with _BoundedReader(io.FileIO(self.path)) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
                for member in archive:
                    if not members and member.name != MANIFEST:
                        break
                    if not member.isreg() or member.issparse() or member.size < 0 or member.name in members:
                        self.refuse(f"holds {member.name[:100]!r}, which is not a plain file or is there twice")
                    if len(members) == MAX_MEMBERS:
                        self.refuse(f"holds more than {MAX_MEMBERS} files")
                    members[member.name] = member
        except (tarfile.TarError, ValueError, OverflowError, RecursionError):
            self.refuse("is cut short or damaged" if members else "is not a dsenv bundle, which is an uncompressed tar")
        return members

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[IO[bytes], int]]:
        """Yield a stream at the member's first byte, and the member's size. Each reader has its own."""
        self.require(name)
        with self.path.open("rb") as stream:
            stream.seek(self.members[name].offset_data)
            yield stream, self.members[name].size

    def _read_whole(self, name: str) -> bytes:
        with self.open(name) as (stream, size):
            if size > MAX_INPUT_BYTES:
                self.refuse(f"has a {name} that is over the limit of {MAX_INPUT_BYTES >> 20} MB")
            return stream.read(size)

    def text(self, name: str) -> str:
        content = self._read_whole(name)
        self._compare(name, hashlib.sha256(content).hexdigest())
        return content.decode(errors="replace")

    def check(self, name: str, advance: Advance = ignore_progress) -> None:
        """Read a member, and refuse the bundle unless it has the listed hash."""
        digest = hashlib.sha256()
        with self.open(name) as (stream, left):
            while chunk := stream.read(min(left, 1 << 20)):
                digest.update(chunk)
                left -= len(chunk)
                advance(len(chunk))
        self._compare(name, digest.hexdigest())

    def _compare(self, name: str, sha256: str) -> None:
        if sha256 != self.hashes[name]:
            self.refuse(f"is damaged: {re.sub('.*/', '', name)} does not have the sha256 that it lists")
