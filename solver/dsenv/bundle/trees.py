"""A folder as one member of a bundle."""

from __future__ import annotations

import os
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from dsenv.errors import InputError

MAX_FILES = 500_000
_FIXED_TIME = 315532800 + 86400  # a day after the oldest time that a wheel can hold


def pack_tree(root: Path, names: Iterable[str], path: Path, top: str = "") -> None:
    """Write a tar without owners or times, so that the same files give the same bytes. Links must stay inside."""

    def without_owner_and_time(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.mtime = _FIXED_TIME
        if member.issym():
            link = root / member.name.removeprefix(top)
            if not link.resolve().is_relative_to(root.resolve()):
                raise InputError("cannot-pack", f"{link} is a link that leads out of {root}.")
            member.linkname = os.path.relpath(link.resolve(), link.parent.resolve())
        return member

    with tarfile.open(path, "w") as archive:
        for name in sorted(names):
            archive.inodes.clear()  # type: ignore[attr-defined]  # no hard links
            archive.add(root / name, top + name, recursive=False, filter=without_owner_and_time)


def unpack_tree(path: Path, root: Path) -> None:
    """Unpack into a new folder. Raise ValueError for a member that could leave it."""
    root.mkdir(parents=True)
    links = []  # they are made last, so that nothing is written through one
    with tarfile.open(path, "r:") as archive:
        for count, member in enumerate(archive):
            if count == MAX_FILES or not _is_plain_and_inside(member):
                raise ValueError(f"{member.name[:100]!r} is not a plain file inside its folder")
            destination = root / member.name
            folder = destination if member.isdir() else destination.parent
            folder.mkdir(parents=True, exist_ok=True)
            if member.issym():
                links.append((destination, member.linkname))
            elif content := archive.extractfile(member):
                with destination.open("wb") as stream:
                    shutil.copyfileobj(content, stream)
                destination.chmod(0o755 if member.mode & 0o100 else 0o644)
    for link, target in links:
        link.symlink_to(target)
    for link, _ in links:
        if not Path(os.path.realpath(link)).is_relative_to(root.resolve()):
            raise ValueError(f"{str(link.relative_to(root))[:100]!r} is a link that leads out of its folder")


def _is_plain_and_inside(member: tarfile.TarInfo) -> bool:
    name = PurePosixPath(member.name)
    is_plain = (member.isreg() and not member.issparse()) or member.isdir() or member.issym()
    return is_plain and not name.is_absolute() and ".." not in name.parts
