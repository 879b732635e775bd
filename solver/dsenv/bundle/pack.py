"""Write a bundle."""

from __future__ import annotations

import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from dsenv.bundle import trees
from dsenv.bundle.archive import BUILT, LOCK, MANIFEST, PROGRAM, Archive, write_archive
from dsenv.bundle.built import pack_built
from dsenv.bundle.source import member_name
from dsenv.errors import InputError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.inputs.credentials import holds_credential
from dsenv.inputs.folders import all_files, project_files
from dsenv.inputs.root import top_of
from dsenv.install.disk_space import check_space
from dsenv.install.package_source import PackageSource, downloading, missing_files
from dsenv.lock.format.write import dump_lock
from dsenv.lock.locate import Download, downloaded_files
from dsenv.lock.model import DirectPackage, Lock
from dsenv.util.files import cache_dir, file_digest, replacing
from dsenv.util.progress import Progress
from dsenv.util.threads import Workers

_TOOLS_THAT_ASK_GIT = {"setuptools-scm", "versioneer", "dunamai", "pbr", "setuptools-git-versioning"}


def pack_bundle(
    lock: Lock,
    source: PackageSource,
    output: Path,
    progress: Progress,
    *,
    with_dsenv: bool,
    built: bool,
    allow_paths: Sequence[Path],
) -> str:
    """Write the bundle and return its sha256. It replaces `output` only once it has been read back and checked."""
    _check_output(output)
    _check_folders(lock, source.base, allow_paths)
    with (
        reporting_full_disk(),
        cache.in_use(progress),
        tempfile.TemporaryDirectory(dir=cache_dir(), prefix="packing-") as folder,
    ):
        scratch = Path(folder)
        (scratch / LOCK).write_text(dump_lock(lock), encoding="utf-8")
        made_here = {LOCK: scratch / LOCK} | _pack_sources(lock, source, scratch, output, progress)
        missing = missing_files(source, downloaded_files(lock), progress)
        _check_room(lock, source, missing, output)
        with downloading(source, sorted(missing, key=lambda download: -download.size), progress):
            if with_dsenv:
                made_here[PROGRAM] = _pack_program(lock, source, scratch, progress)
        if built:
            made_here[BUILT] = pack_built(lock, source, scratch, progress)
        members = {name: (path, file_digest(path)) for name, path in made_here.items()}
        members |= {member_name(file): (source.path(file), file.sha256) for file in downloaded_files(lock)}
        return _write_and_check(members, output, progress)


def _check_output(output: Path) -> None:
    if not output.absolute().parent.is_dir():
        raise InputError("file-not-found", f"The folder of {output} does not exist.")
    if output.exists() and not _is_empty_or_bundle(output):
        raise InputError("bad-request", f"{output} exists and is no bundle, so it was not overwritten.")


def _check_folders(lock: Lock, base: Path, allow_paths: Sequence[Path]) -> None:
    """Refuse a folder that is no package of this project. Unlike a file, it has no hash that shows what is meant."""
    project = top_of(str(base))
    for package in lock.direct:
        folder = (base / package.path).resolve()
        if not package.path or package.editable or not folder.is_dir():
            continue
        is_package = any((folder / package.subdirectory / name).is_file() for name in ("pyproject.toml", "setup.py"))
        if any(folder.is_relative_to(allowed.resolve()) for allowed in allow_paths):
            continue
        if not folder.is_relative_to(project) or not is_package:
            why = "holds no package" if folder.is_relative_to(project) else f"lies outside the project, {project}"
            message = f"The lock takes {package.name} from {folder}, which {why}. Nothing was packed."
            hint = f"If all its files may go into the bundle, pass --allow-path {shlex.quote(str(folder))}"
            raise InputError("cannot-pack", message, hint)


def _is_empty_or_bundle(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(MANIFEST) + 1) in (b"", f"{MANIFEST}\0".encode())


def _check_room(lock: Lock, source: PackageSource, missing: Sequence[Download], output: Path) -> None:
    to_fetch = {download.file: download.size for download in missing}
    cached = sum(source.path(file).stat().st_size for file in downloaded_files(lock) if file not in to_fetch)
    check_space([(cache_dir(), sum(to_fetch.values())), (output, cached + sum(to_fetch.values()))])


def _pack_sources(
    lock: Lock, source: PackageSource, scratch: Path, output: Path, progress: Progress
) -> dict[str, Path]:
    """Return a file for each package from git or from a local path, by its member's name."""
    members = {}
    for package in lock.direct:
        if package.url:
            continue
        if package.editable:
            progress.warn(
                f"{package.name} is installed in place, so it is not in the bundle. Bring {package.path} along."
            )
            continue
        path = source.path(package)
        if path.is_dir():
            if not package.git and _asks_git_for_version(lock, package):
                progress.warn(
                    f"{package.name} asks git for its version, and its history is not packed. Lock its wheel."
                )
            names = list(all_files(path)) if package.git else _without_credentials(path, progress)
            packed = scratch / f"source-{package.name}"
            trees.pack_tree(path, [name for name in names if path / name != output.resolve()], packed)
            path = packed
        members[member_name(package)] = path
    return members


def _without_credentials(folder: Path, progress: Progress) -> list[str]:
    names = []
    for name in project_files(folder):
        if not (folder / name).is_symlink() and holds_credential(folder / name):
            progress.warn(f"{folder / name} has a password or a token, and is not packed.")
        else:
            names.append(name)
    return names


def _asks_git_for_version(lock: Lock, package: DirectPackage) -> bool:
    tools = [tool for recipe in lock.recipes if recipe.package == package.name for tool in recipe.tools]
    return any(tool.name in _TOOLS_THAT_ASK_GIT for tool in tools)


def _pack_program(lock: Lock, source: PackageSource, scratch: Path, progress: Progress) -> Path:
    from dsenv.bundle.program import assemble

    folder = scratch / "program"
    with progress.step("Putting dsenv itself together"):
        assemble(folder, lock, source.downloads)
        trees.pack_tree(folder, all_files(folder), scratch / PROGRAM, "dsenv-bundled/")
    return scratch / PROGRAM


def _write_and_check(members: Mapping[str, tuple[Path, str]], output: Path, progress: Progress) -> str:
    total = sum(path.stat().st_size for path, _ in members.values())
    with replacing(output) as draft:
        with progress.step(f"Writing {output}", total, "bytes") as advance:
            write_archive(draft, members, advance)
        with progress.step("Checking it", total, "bytes") as advance, Workers(2) as workers:
            written = Archive(draft)
            sha256 = workers.submit(file_digest, draft)
            for member in members:
                workers.submit(written.check, member, advance)
            workers.wait()
            return sha256.result()
