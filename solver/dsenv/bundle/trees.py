"""A folder as one member of a bundle."""

from __future__ import annotations

import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from dsenv.errors import InputError
from dsenv.install.environment import MARKER
from dsenv.util import process

MAX_FILES = 500_000
_NEVER = (MARKER, "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")  # what marks an environment or a cache


def all_files(root: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(root):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        empty = [] if folders or files or parent == str(root) else [""]
        yield from (os.path.relpath(os.path.join(parent, name), root) for name in (*files, *links, *empty))


def project_files(root: Path) -> Iterator[str]:
    """A project's folder also holds data and environments. What git ignores is left out, and so are those."""
    listed = process.run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=root)
    known = [name for name in listed.stdout.split("\0") if name not in ("", "./")]  # ./ is an empty submodule
    names = known if listed.ok and known else all_files(root)
    unwanted: dict[PurePosixPath, bool] = {PurePosixPath(): False}
    for name in names:
        for folder in PurePosixPath(name).parents:
            if folder not in unwanted:
                unwanted[folder] = folder.name == ".git" or any((root / folder / mark).exists() for mark in _NEVER)
        if os.path.lexists(root / name) and not any(unwanted[folder] for folder in PurePosixPath(name).parents):
            is_submodule = (root / name).is_dir() and not (root / name).is_symlink()
            yield from (os.path.join(name, inner) for inner in project_files(root / name)) if is_submodule else [name]


def pack_tree(root: Path, names: Iterable[str], path: Path, top: str = "") -> None:
    """Without owners or times, so that the same files give the same bytes. Links must stay inside."""

    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
        if member.issym() and not (root / member.name.removeprefix(top)).resolve().is_relative_to(root.resolve()):
            raise InputError("cannot-pack", f"{root / member.name} is a link that leads out of {root}.")
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.mtime = 315532800 + 86400  # wheels cannot hold a time before 1980
        if member.issym():
            link = root / member.name.removeprefix(top)
            member.linkname = os.path.relpath(link.resolve(), link.parent.resolve())
        return member

    with tarfile.open(path, "w") as archive:
        for name in sorted(names):
            archive.inodes.clear()  # type: ignore[attr-defined]  # no hard links
            archive.add(root / name, top + name, recursive=False, filter=plain)


def unpack_tree(path: Path, root: Path) -> None:
    """Raises ValueError for a member that could leave `root`. Links come last, so nothing is written through one."""
    root.mkdir(parents=True)
    links = []
    with tarfile.open(path, "r:") as archive:
        for count, member in enumerate(archive):
            name = PurePosixPath(member.name)
            kind_is_plain = (member.isreg() and not member.issparse()) or member.isdir() or member.issym()
            if name.is_absolute() or ".." in name.parts or not kind_is_plain or count == MAX_FILES:
                raise ValueError(f"{member.name[:100]!r} is not a plain file inside its folder")
            (root / name if member.isdir() else (root / name).parent).mkdir(parents=True, exist_ok=True)
            if member.issym():
                links.append((root / name, member.linkname))
            elif content := archive.extractfile(member):
                with (root / name).open("wb") as stream:
                    shutil.copyfileobj(content, stream)
                (root / name).chmod(0o755 if member.mode & 0o100 else 0o644)
    for link, target in links:  # every folder above one is real by now, as it was made above
        link.symlink_to(target)
    for link, _ in links:
        if not Path(os.path.realpath(link)).is_relative_to(root.resolve()):
            raise ValueError(f"{str(link.relative_to(root))[:100]!r} is a link that leads out of its folder")
