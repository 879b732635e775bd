"""Find dsenv's own files, hash files, and write files atomically."""

from __future__ import annotations

import errno
import glob
import hashlib
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsenv.errors import InputError, surroundings_error
from dsenv.util.threads import check_stopped

PACKAGE = Path(__file__).parents[1]
MARKER = ".dsenv-state"  # whatever folder holds it may be emptied, so it has a name that no user would choose
_NO_LINK = (errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP)
_CHUNK = 1 << 18  # fits the CPU's cache


def data_file(name: str) -> Path:
    """Return the path of a file of `data/`: beside the sources in a checkout, and inside the package in a wheel."""
    in_checkout = PACKAGE.parents[1] / "data" / name
    if PACKAGE.parent.name == "solver" and in_checkout.exists():
        return in_checkout
    return PACKAGE / "data" / name


def cache_dir() -> Path:
    if named := os.environ.get("DSENV_CACHE_DIR"):
        return Path(expand_home(named)).absolute()
    if not os.environ.get("XDG_CACHE_HOME") and os.path.expanduser("~") == "~":
        raise InputError("no-home", "This user has no home folder for the cache.", "Set DSENV_CACHE_DIR, or HOME.")
    import platformdirs

    return Path(expand_home(platformdirs.user_cache_dir("dsenv"))).absolute()


def cache_part(name: str) -> Path:
    """Return a folder of the cache that is wholly dsenv's. One that the user names may hold another `uv` or `logs`."""
    return cache_dir() / (f"dsenv-{name}" if os.environ.get("DSENV_CACHE_DIR") else name)


def expand_home(path: str | Path) -> str:
    """Replace a leading ~. Refuse one that stands for no folder, as a folder of that name would be made."""
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise InputError("no-home", f"{path} starts with a home folder that does not exist.", "Give the whole path.")
    return expanded


def file_digest(path: str | Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with open(path, "rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def remove(path: Path) -> None:
    """Remove a folder, a file or a link, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def walk(
    root: str | Path, is_skipped: Callable[[os.DirEntry[str]], bool] = lambda _: False
) -> Iterator[os.DirEntry[str]]:
    """Yield all that is below a folder, each folder before what it holds. No link is followed."""
    folders = [str(root)]
    while folders:
        check_stopped()
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if not is_skipped(entry):
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)


def unlink_from_others(path: str) -> None:
    """Replace a file that has other hard links by a copy."""
    shutil.copy2(path, f"{path}.dsenv-copy")
    os.replace(f"{path}.dsenv-copy", path)


def unpack_archive(archive: Path, folder: Path) -> Path:
    """Unpack a source archive, and return its top folder."""
    if archive.suffix == ".zip":
        shutil.unpack_archive(archive, folder)
    else:
        shutil.unpack_archive(archive, folder, filter=_if_harmless)
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 else folder


def _if_harmless(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """Leave out what leads out of the folder, such as the links of a venv that was packed by mistake."""
    try:
        return tarfile.data_filter(member, folder)
    except tarfile.FilterError:
        return None


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make a hard link, or a copy where there can be none."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINK:
            raise
        shutil.copy2(source, target)


def write_to_cache(path: Path, content: bytes) -> None:
    """Replace a file whose loss costs only time: it is not flushed, and a failure passes. Only this user reads it."""
    with suppress(OSError), drafting(path) as draft:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(0o600)
        draft.write_bytes(content)
        draft.replace(path)


def write_privately(path: Path, text: str) -> None:
    """Do as `write_atomically` does. A file that is new can be read only by this user."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    write_atomically(path, text)


def write_atomically(path: Path, text: str) -> None:
    """Replace the file at `path` whole, or leave it as it was."""
    if path.exists() and not path.is_file() and not path.is_dir():
        path.write_text(text, encoding="utf-8")  # a pipe or a device cannot be replaced
        return
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then replaces `path` whole. Its owner, its permissions and any link to it stay."""
    target = path.resolve()
    try:
        with drafting(target) as draft:
            draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            yield draft
            with draft.open("ab") as stream:
                os.fsync(stream.fileno())
            if not target.exists() or _can_stand_in(draft, target):
                draft.replace(target)
            else:
                shutil.copyfile(draft, target)
    except OSError as error:
        raise surroundings_error("cannot-write", f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a free name beside `path`. What is still under that name afterwards is removed."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        yield draft
    finally:
        if draft.exists():
            draft.unlink()


def drafts_of(path: Path) -> list[Path]:
    """Return what `replacing` has left beside the file when it was killed."""
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"))


def _can_stand_in(draft: Path, target: Path) -> bool:
    """Give the draft the target's owner and permissions. Only root can give a file away."""
    status = target.stat()
    try:
        os.chown(draft, status.st_uid, status.st_gid)
    except OSError:
        return False
    shutil.copystat(target, draft)
    os.utime(draft)
    return True
