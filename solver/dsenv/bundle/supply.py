"""Take a lock's files from a bundle, and never from the network."""

from __future__ import annotations

import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dsenv.bundle.archive import LOCK, Archive
from dsenv.bundle.trees import unpack_tree
from dsenv.errors import SurroundingsError
from dsenv.fetch.downloads import DownloadCache, PartialFile
from dsenv.fetch.site import Site
from dsenv.install.package_source import LockedFile, Remote, Supply, remote_files, stored_name
from dsenv.lock.model import DirectPackage, Lock
from dsenv.lock.read import parse_lock
from dsenv.util.progress import Advance


def member_name(file: LockedFile) -> str:
    if isinstance(file, DirectPackage) and not file.url:
        return f"sources/{file.name}"
    return f"files/{file.sha256}/{stored_name(file)}"


@dataclass
class BundleSupply(Supply):
    archive: Archive
    scratch: Path
    commits_are_checked = False

    def locate(self, file: LockedFile) -> Remote:
        return Remote(file, str(self.archive.path), self.archive.members[member_name(file)].size)

    def size(self, remote: Remote) -> int:
        return remote.size

    def fetch(self, remote: Remote, advance: Advance) -> Path:
        return self._take(member_name(remote.file), stored_name(remote.file), remote.file.sha256, advance)

    def path(self, file: LockedFile) -> Path:
        if not isinstance(file, DirectPackage) or file.url or file.editable:
            return super().path(file)
        member = member_name(file)
        if file.sha256:
            return self._take(member, Path(file.path).name, file.sha256)
        tree = self.scratch / file.name
        if not tree.exists():
            try:
                unpack_tree(self._take(member, "source.tar", self.archive.hashes[member]), tree)
            except (ValueError, tarfile.TarError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
                self.archive.refuse(f"has unusable sources of {file.name}: {error}")
        return tree

    def _take(self, member: str, name: str, sha256: str, advance: Advance = lambda amount: None) -> Path:
        def fill(draft: PartialFile) -> None:
            with self.archive.open(member) as (stream, size):
                stream.seek(draft.size, 1)
                draft.copy(stream, size)

        try:
            return self.store.receive(name, sha256, str(self.archive.path), fill, advance)
        except SurroundingsError:
            self.archive.refuse(f"is damaged: {name} does not have its sha256, and was not installed")


@contextmanager
def opened(path: Path) -> Iterator[tuple[Lock, Supply]]:
    """An editable package's path starts in the current folder."""
    archive = Archive(path)
    lock = parse_lock(archive.text(LOCK), f"{path}: {LOCK}")
    for file in (*remote_files(lock), *(entry for entry in lock.direct if not entry.editable)):
        archive.require(member_name(file))
    with tempfile.TemporaryDirectory(prefix="dsenv-sources-") as scratch:
        yield lock, BundleSupply(DownloadCache(Site(offline=True)), Path.cwd(), archive, Path(scratch))
