"""The user's files that go into a container image, and the copies of them that an export writes."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dsenv.errors import InputError, NoFitError
from dsenv.exporters.exporter import Exporter
from dsenv.exporters.own_wheel import wheel_bytes, wheel_name
from dsenv.fetch.urls import local_path
from dsenv.inputs.credentials import holds_credential
from dsenv.inputs.folders import project_files, tracked_files
from dsenv.inputs.root import PYPROJECT
from dsenv.lock.format.write import dump_lock
from dsenv.lock.locate import locate
from dsenv.lock.model import own_folders
from dsenv.model.request import FIND_LINKS
from dsenv.util.files import remove, replacing

CANNOT_EXPORT = "cannot-export"
CODE = "code"  # among the copies, the folder of the user's code
_BUILD_FILES = (PYPROJECT, "setup.py")
_PLAIN = re.compile(r"(?!-|/)[\w./+-]+", re.ASCII)  # these names go into recipe syntax
_PRODUCTS = (".sif", ".bundle")
_MOST_FOLDERS = 50  # each costs a Dockerfile a layer
# By this file, backup programs and dsenv itself know a folder that can be made again.
_TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Written by `dsenv export`, which replaces this folder.\n"


@dataclass(frozen=True)
class ImageFiles:
    """Each name is relative to the lock's folder."""

    fixed: list[str]  # the lock, and the local files whose hashes it has
    wheel_folders: list[str]  # where --find-links found some of those
    code: list[str]  # what changes from day to day: the files of local packages, and DeepSpeed's configs
    fork: list[str]  # the folders in `code` that are DeepSpeed itself, and so are needed first
    place: str  # the folder with copies of all these, with a slash. It is "" if a recipe takes them where they are.


def image_files(exporter: Exporter) -> ImageFiles:
    lock = exporter.lock
    if lock.request.cuda_home:
        message = "The lock uses a site's own toolkit, which an image does not have."
        raise NoFitError(CANNOT_EXPORT, message, "Solve without --cuda-home.")
    linked = [file for file in lock.pypi_files if file.index == FIND_LINKS]
    on_disk = [local_path(locate(exporter.context.downloads, file).url) for file in linked]
    wheels = [_plain(os.path.relpath(path, exporter.base)) for path in on_disk if path]
    archives = [package.path for package in lock.direct if package.path and package.sha256]
    folders = {package: _plain(package.path) for package in lock.direct if package.path and not package.sha256}
    named = [*_included(exporter), *_configs(exporter)]
    tracked = [name for folder in folders.values() for name in _tracked(exporter, folder, named)]
    code = list(_without_credentials(exporter, dict.fromkeys((*tracked, *named)), folders.values()))
    return ImageFiles(
        fixed=list(dict.fromkeys(map(_plain, (exporter.lock_name, *wheels, *archives)))),
        wheel_folders=sorted({os.path.dirname(name) for name in wheels}),
        code=code,
        fork=[folder for package, folder in folders.items() if package not in own_folders(lock)],
        place=_place_for_copies(exporter, code),
    )


def write_beside_recipe(exporter: Exporter, files: ImageFiles) -> None:
    """Write dsenv's wheel, and the copies of the user's files if the recipe needs those."""
    assert exporter.output
    folder = exporter.output.parent / files.place
    if files.place:
        _copy(exporter, files, folder)
    with replacing(folder / wheel_name()) as draft:
        draft.write_bytes(wheel_bytes())


def _place_for_copies(exporter: Exporter, code: list[str]) -> str:
    """A recipe beside the lock names each file, as a folder would bring along whatever else lies in it."""
    output = exporter.output
    is_beside = output is None or (exporter.is_file and output.parent.resolve() == exporter.base.resolve())
    are_plain = all(_PLAIN.fullmatch(name) and not (exporter.base / name).is_symlink() for name in code)
    if is_beside and are_plain and len(set(map(os.path.dirname, code))) <= _MOST_FOLDERS:
        return ""
    if output is None:
        message = "The recipe cannot name each of your files, so it needs a folder with copies of them."
        raise NoFitError(CANNOT_EXPORT, message, "Write it with -o FILE.")
    return f"{_plain(f'{output.name}.files')}/"


def _copy(exporter: Exporter, files: ImageFiles, folder: Path) -> None:
    """The code goes into a folder of its own, which a recipe takes whole."""
    base = exporter.base
    if os.path.lexists(folder) and not (folder / _TAG).is_file():
        raise InputError("bad-request", f"{folder} is in the way, and dsenv did not write it.", "Move it.")
    for name in files.fixed[1:]:
        if not (base / name).exists():
            raise NoFitError(CANNOT_EXPORT, f"The lock needs {base / name}, which does not exist.")
    for path in (*(base / name for name in files.fixed[1:]), *((base / name).parent for name in files.code)):
        if not path.resolve().is_relative_to(base.resolve()):
            raise NoFitError(CANNOT_EXPORT, f"{path} is a link that leads out of the lock's folder.")
    remove(folder)
    folder.mkdir(parents=True)
    (folder / _TAG).write_text(_TAG_TEXT)
    lock = (base / exporter.lock_name).read_bytes() if exporter.is_file else dump_lock(exporter.lock).encode()
    (folder / exporter.lock_name).write_bytes(lock)
    copies = {folder / name: name for name in files.fixed[1:]} | {folder / CODE / name: name for name in files.code}
    for copy, name in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(base / name, copy, follow_symlinks=name in files.fixed)


def _tracked(exporter: Exporter, folder: str, named: list[str]) -> list[str]:
    """Return the files of a package's folder that git tracks. Refuse if it is no package with those."""
    if not (exporter.base / folder).is_dir():
        raise NoFitError(CANNOT_EXPORT, f"The lock needs {exporter.base / folder}, which does not exist.")
    inner = tracked_files(exporter.base / folder) or []
    names = _code_among(exporter, folder, inner)
    if {os.path.normpath(f"{folder}/{name}") for name in _BUILD_FILES}.isdisjoint((*names, *named)):
        message = f"An image gets only files that git tracks, and git does not track {folder}/{PYPROJECT}."
        raise NoFitError(CANNOT_EXPORT, message, f"Run `git add` there, or name it: --include {folder}")
    return names


def _included(exporter: Exporter) -> Iterator[str]:
    """Of a folder that is named, what git ignores, hidden files and environments are still left out."""
    for path in exporter.included:
        name = os.path.relpath(path, exporter.base)
        if name.startswith(".."):
            raise NoFitError(
                CANNOT_EXPORT, f"{path} cannot be copied into an image: it is not under the lock's folder."
            )
        if not path.is_dir():
            yield name
            continue
        yield from _code_among(exporter, name, project_files(path))


def _code_among(exporter: Exporter, folder: str, inner: Iterable[str]) -> list[str]:
    """Return these files of a folder, without hidden files, the lock, and what an export or an image's build writes."""
    own = (exporter.lock_name, wheel_name(), os.path.relpath(exporter.output or "-", exporter.base))
    names = [os.path.normpath(f"{folder}/{name}") for name in inner if not _is_hidden(name)]
    files = [name for name in names if (exporter.base / name).is_symlink() or not (exporter.base / name).is_dir()]
    return [name for name in files if name not in own and not name.endswith(_PRODUCTS)]


def _configs(exporter: Exporter) -> Iterator[str]:
    for name in exporter.lock.request.ds_configs:
        if _PLAIN.fullmatch(name) and not _is_hidden(name) and (exporter.base / name).exists():
            yield os.path.normpath(name)
        else:
            exporter.warn(f"{name!r} cannot be copied into the image, so training with it is not proven there.")


def _without_credentials(exporter: Exporter, names: Iterable[str], folders: Iterable[str]) -> Iterator[str]:
    """Leave out each file that has one. Refuse if the image cannot do without that file."""
    request = exporter.lock.request
    needed = [*request.files, *request.constraint_files, *request.ds_configs]
    needed += [f"{folder}/{name}" for folder in folders for name in _BUILD_FILES]
    for name in names:
        if (exporter.base / name).is_symlink() or not holds_credential(exporter.base / name):
            yield name
        elif name in map(os.path.normpath, needed):
            message = f"{name} has a password or a token, and would be copied into the image."
            raise NoFitError(CANNOT_EXPORT, message, "Put a variable such as ${TOKEN} in its place.")
        else:
            exporter.warn(f"{name} has a password or a token, and is left out of the image.")


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in PurePosixPath(name).parts)


def _plain(name: str) -> str:
    if not _PLAIN.fullmatch(name) or ".." in name.split("/"):
        why = "it must lie under the lock's folder and have a plain name"
        raise NoFitError(CANNOT_EXPORT, f"{name!r} cannot be copied into an image: {why}.")
    return os.path.normpath(name)
