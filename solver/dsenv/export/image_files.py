"""The user's files that go into a container image, and the copies of them that an export writes."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dsenv.errors import InputError, NoFitError
from dsenv.export.exporter import Exporter
from dsenv.export.own_wheel import wheel_bytes, wheel_name
from dsenv.fetch.urls import local_path
from dsenv.lock.locate import locate
from dsenv.lock.model import Lock, own_folders
from dsenv.lock.write import dump_lock
from dsenv.masking import redact
from dsenv.model.request import FIND_LINKS
from dsenv.project.folders import project_files
from dsenv.util.files import remove, replacing

CANNOT_EXPORT = "cannot-export"
_PLAIN = re.compile(r"(?!-|/)[\w./+-]+", re.ASCII)  # these names go into recipe syntax
_PRODUCTS = (".sif", ".bundle")
# By this file, backup programs and dsenv itself know a folder that can be made again.
_TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Written by `dsenv export`, which replaces this folder.\n"


@dataclass(frozen=True)
class ImageFiles:
    """Each name is relative to the lock's folder."""

    fixed: list[str]  # the lock, and the local files whose hashes it has
    wheel_folders: list[str]  # where --find-links found some of those
    code: list[str]  # what changes from day to day: local packages' folders, and DeepSpeed's configs
    fork: list[str]  # the part of `code` that is DeepSpeed itself, and so is needed first
    place: str  # what a recipe puts before each name: "" if it lies beside the lock


def image_files(exporter: Exporter) -> ImageFiles:
    lock = exporter.lock
    if lock.request.cuda_home:
        message = "The lock uses a site's own toolkit, which an image does not have."
        raise NoFitError(CANNOT_EXPORT, message, "Solve without --cuda-home.")
    linked = [file for file in lock.pypi_files if file.index == FIND_LINKS]
    on_disk = [local_path(locate(exporter.context.downloads, file).url) for file in linked]
    wheels = [_plain(os.path.relpath(path, exporter.base)) for path in on_disk if path]
    archives = [package.path for package in lock.direct if package.path and package.sha256]
    folders = {one: _entries(exporter, _plain(one.path)) for one in lock.direct if one.path and not one.sha256}
    fork = [name for package, names in folders.items() if package not in own_folders(lock) for name in names]
    code = [name for names in folders.values() for name in names]
    _refuse_credentials(lock, exporter.base, code)
    return ImageFiles(
        fixed=list(dict.fromkeys(map(_plain, (exporter.lock_name, *wheels, *archives)))),
        wheel_folders=sorted({os.path.dirname(name) for name in wheels}),
        code=_outermost([*code, *_configs(exporter)]),
        fork=fork,
        place=f"{_plain(folder.name)}/" if (folder := _folder_for_copies(exporter)) else "",
    )


def write_beside_recipe(exporter: Exporter, files: ImageFiles) -> None:
    """Write dsenv's wheel. A recipe that lies elsewhere than the lock also gets copies of the user's files."""
    assert exporter.output
    folder = _folder_for_copies(exporter)
    if folder:
        _copy(exporter, files, folder)
    with replacing((folder or exporter.output.parent) / wheel_name()) as draft:
        draft.write_bytes(wheel_bytes())


def _folder_for_copies(exporter: Exporter) -> Path | None:
    output = exporter.output
    if output is None or (exporter.is_file and output.parent.resolve() == exporter.base.resolve()):
        return None
    return output.with_name(f"{output.name}.files")


def _copy(exporter: Exporter, files: ImageFiles, folder: Path) -> None:
    base = exporter.base
    if os.path.lexists(folder) and not (folder / _TAG).is_file():
        raise InputError("bad-request", f"{folder} is in the way, and dsenv did not write it.", "Move it.")
    names = []
    for name in (*files.fixed[1:], *files.code):
        if not (base / name).exists():
            raise NoFitError(CANNOT_EXPORT, f"The lock needs {base / name}, which does not exist.")
        if not (base / name).resolve().is_relative_to(base.resolve()):
            raise NoFitError(CANNOT_EXPORT, f"{base / name} is a link that leads out of the lock's folder.")
        inner = [f"{name}/{one}" for one in project_files(base / name) if not _is_hidden(one)]
        names += inner if (base / name).is_dir() else [name]
    remove(folder)
    folder.mkdir(parents=True)
    (folder / _TAG).write_text(_TAG_TEXT)
    lock = (base / exporter.lock_name).read_bytes() if exporter.is_file else dump_lock(exporter.lock).encode()
    (folder / exporter.lock_name).write_bytes(lock)
    for name in files.code:
        (folder / name if (base / name).is_dir() else (folder / name).parent).mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_named = name in files.fixed or name in files.code
        if is_named or (base / name).is_symlink() or not (base / name).is_dir():
            shutil.copy(base / name, folder / name, follow_symlinks=is_named)


def _entries(exporter: Exporter, folder: str) -> list[str]:
    """Return what to copy of a package's folder. One that is the lock's own also holds environments and results."""
    if folder != ".":
        return [folder]
    tops = {PurePosixPath(name).parts[0] for name in project_files(exporter.base)}
    tops -= {exporter.lock_name, wheel_name(), exporter.output.name if exporter.output else ""}
    wanted = sorted(name for name in tops if not _is_hidden(name) and not name.endswith(_PRODUCTS))
    for name in (name for name in wanted if not _PLAIN.fullmatch(name)):
        exporter.warn(f"{name!r} is left out of the image: a recipe cannot hold that name.")
    return list(filter(_PLAIN.fullmatch, wanted))


def _configs(exporter: Exporter) -> Iterator[str]:
    for name in exporter.lock.request.ds_configs:
        if _PLAIN.fullmatch(name) and not _is_hidden(name) and (exporter.base / name).exists():
            yield os.path.normpath(name)
        else:
            exporter.warn(f"{name!r} cannot be copied into the image, so training with it is not proven there.")


def _refuse_credentials(lock: Lock, base: Path, code: list[str]) -> None:
    for name in map(os.path.normpath, (*lock.request.files, *lock.request.constraint_files)):
        if _is_among(name, code) and (base / name).is_file():
            text = (base / name).read_text(errors="replace")
            addresses = [url for url in re.findall(r"https?://[^\s'\"]+", text) if "${" not in url]
            if any(redact(url) != url for url in addresses):
                message = f"{name} has an address with a password or a token, and would be copied into the image."
                raise NoFitError(CANNOT_EXPORT, message, "Put a variable such as ${TOKEN} in its place.")


def _outermost(names: list[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if not _is_among(os.path.dirname(name), names)]


def _is_among(name: str, folders: list[str]) -> bool:
    return any(PurePosixPath(name).is_relative_to(folder) for folder in folders)


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in PurePosixPath(name).parts)


def _plain(name: str) -> str:
    if not _PLAIN.fullmatch(name) or ".." in name.split("/"):
        why = "it must lie under the lock's folder and have a plain name"
        raise NoFitError(CANNOT_EXPORT, f"{name!r} cannot be copied into an image: {why}.")
    return os.path.normpath(name)
