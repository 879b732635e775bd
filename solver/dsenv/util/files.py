"""Reading users' text files, writing files atomically, and finding dsenv's own."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsenv.errors import surroundings_error

PACKAGE = Path(__file__).parents[1]
_PIECE = 1 << 18  # fits the CPU's cache
_LARGE = 16 << 20
_RWF_DONTCACHE = 0x80  # from Linux 6.14, on some filesystems


def data_file(name: str) -> Path:
    """A file of `data/`: beside the sources in a checkout, inside the package once installed."""
    checkout = PACKAGE.parent.parent
    in_checkout = PACKAGE.parent.name == "solver" and (checkout / "data" / name).exists()
    return (checkout if in_checkout else PACKAGE) / "data" / name


def cache_dir() -> Path:
    import platformdirs

    return Path(os.environ.get("DSENV_CACHE_DIR") or platformdirs.user_cache_dir("dsenv")).absolute()


def file_digest(path: str | Path, algorithm: str = "sha256", *, read_once: bool = False) -> str:
    """With `read_once`, a large file that is not in the page cache stays out of it, which is twice as quick."""
    import hashlib

    digest = hashlib.new(algorithm, usedforsecurity=False)
    with open(path, "rb", buffering=0) as stream:
        length = os.fstat(stream.fileno()).st_size
        buffer = memoryview(bytearray(min(length + 1, _PIECE)))
        if read_once and length > _LARGE and sys.platform == "linux":
            with suppress(OSError, NotImplementedError):  # the plain reads go on where these stop
                while size := os.preadv(stream.fileno(), [buffer], -1, _RWF_DONTCACHE):
                    digest.update(buffer[:size])
        while size := stream.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


def remove(path: Path) -> None:
    """A folder, a file or a link, if it is there."""
    import shutil

    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file() and not path.is_dir():
        path.write_text(text, encoding="utf-8")  # a pipe or a device cannot be replaced
        return
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then replaces `path` whole, keeping its permissions and any symlink to it."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        draft.touch(exist_ok=False)
        yield draft
        with draft.open("ab") as stream:
            os.fsync(stream.fileno())
        if target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    except OSError as error:
        raise surroundings_error("cannot-write", f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()
