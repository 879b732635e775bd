"""Take a lock's files from a bundle, and never from the network."""

from __future__ import annotations

import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dsenv.bundle.archive import BUILT, LOCK, Archive
from dsenv.bundle.trees import unpack_tree
from dsenv.errors import SurroundingsError
from dsenv.fetch.downloads import DownloadCache, PartialFile
from dsenv.fetch.site import Site
from dsenv.install.package_source import PackageSource
from dsenv.lock.format.read import parse_lock
from dsenv.lock.locate import Download, download_name, downloaded_files
from dsenv.lock.model import DirectPackage, Lock, LockedFile
from dsenv.util.progress import Advance, ignore_progress


def member_name(file: LockedFile) -> str:
    """Return the name that a locked file has in a bundle."""
    if isinstance(file, DirectPackage) and not file.url:
        return f"sources/{file.name}"
    return f"files/{file.sha256}/{download_name(file)}"


@contextmanager
def open_bundle(path: Path) -> Iterator[tuple[Lock, PackageSource]]:
    """Yield the bundle's lock and the source of its files. An editable package's path starts in the current folder."""
    archive = Archive(path)
    lock = parse_lock(archive.text(LOCK), f"{path}: {LOCK}")
    for file in (*downloaded_files(lock), *(package for package in lock.direct if not package.editable)):
        archive.require(member_name(file))
    with tempfile.TemporaryDirectory(prefix="dsenv-sources-") as scratch:
        yield lock, BundleSource(DownloadCache(Site(offline=True)), Path.cwd(), archive, Path(scratch))


@dataclass
class BundleSource(PackageSource):
    archive: Archive
    scratch: Path  # where source trees are unpacked
    checks_commits = False

    @property
    def built(self) -> Path | None:
        return self._tree(BUILT, ".built", "compiled files") if BUILT in self.archive.members else None

    def locate(self, file: LockedFile) -> Download:
        return Download(file, str(self.archive.path), self.archive.members[member_name(file)].size)

    def fetch(self, download: Download, advance: Advance) -> Path:
        file = download.file
        return self._copy_to_cache(member_name(file), download_name(file), file.sha256, advance)

    def path(self, file: LockedFile) -> Path:
        if not isinstance(file, DirectPackage) or file.url or file.editable:
            return super().path(file)
        member = member_name(file)
        if file.sha256:
            return self._copy_to_cache(member, Path(file.path).name, file.sha256)
        return self._tree(member, file.name, f"sources of {file.name}")

    def _tree(self, member: str, name: str, what: str) -> Path:
        """Return the folder that a member unpacks to."""
        tree = self.scratch / name
        if not tree.exists():
            try:
                unpack_tree(self._copy_to_cache(member, "source.tar", self.archive.hashes[member]), tree)
            except (ValueError, tarfile.TarError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
                self.archive.refuse(f"has unusable {what}: {error}")
        return tree

    def _copy_to_cache(self, member: str, name: str, sha256: str, advance: Advance = ignore_progress) -> Path:
        def fill(partial: PartialFile) -> None:
            with self.archive.open(member) as (stream, size):
                stream.seek(partial.size, os.SEEK_CUR)
                partial.copy(stream, size)

        try:
            return self.downloads.receive(name, sha256, str(self.archive.path), fill, advance)
        except SurroundingsError:
            self.archive.refuse(f"is damaged: {name} does not have its sha256, and was not installed")
