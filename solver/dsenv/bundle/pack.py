"""Write a bundle."""

from __future__ import annotations

import tempfile
from pathlib import Path

from dsenv.bundle import trees
from dsenv.bundle.archive import LOCK, MANIFEST, PROGRAM, Archive, write_archive
from dsenv.bundle.supply import member_name
from dsenv.errors import InputError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install.package_source import Supply, downloading, missing_files, remote_files
from dsenv.install.preflight import check_space
from dsenv.lock.model import Lock
from dsenv.lock.write import dump_lock
from dsenv.util.files import cache_dir, file_digest, replacing
from dsenv.util.progress import Progress
from dsenv.util.threads import Workers

_ASK_GIT = {"setuptools-scm", "versioneer", "dunamai", "pbr", "setuptools-git-versioning"}


def pack(lock: Lock, supply: Supply, output: Path, progress: Progress, *, with_dsenv: bool) -> str:
    """Return the bundle's sha256. It replaces `output` only once it has been read back and checked."""
    _check_output(output)
    files = remote_files(lock)
    with (
        reporting_full_disk(),
        cache.in_use(progress),
        tempfile.TemporaryDirectory(dir=cache_dir(), prefix="packing-") as name,
    ):
        scratch = Path(name)
        (scratch / LOCK).write_text(dump_lock(lock), encoding="utf-8")
        others = {LOCK: scratch / LOCK} | _sources(lock, supply, scratch, output, progress)
        missing = missing_files(supply, files, progress)
        new = {remote.file: remote.size for remote in missing}
        whole = sum(new[file] if file in new else supply.path(file).stat().st_size for file in files)
        check_space([(cache_dir(), sum(new.values())), (output, whole)])
        with downloading(supply, sorted(missing, key=lambda remote: -remote.size), progress):
            if with_dsenv:
                others[PROGRAM] = _program(lock, supply, scratch, progress)
        members = {name: (path, file_digest(path)) for name, path in others.items()}
        members |= {member_name(file): (supply.path(file), file.sha256) for file in files}
        total = sum(path.stat().st_size for path, _ in members.values())
        with replacing(output) as draft:
            with progress.step(f"Writing {output}", total, "bytes") as advance:
                write_archive(draft, members, advance)
            with progress.step("Checking it", total, "bytes") as advance, Workers(2) as workers:
                written, sha256 = Archive(draft), workers.submit(file_digest, draft)
                for member in members:
                    workers.submit(written.check, member, advance)
                workers.wait()
                return sha256.result()


def _check_output(output: Path) -> None:
    if not output.absolute().parent.is_dir():
        raise InputError("file-not-found", f"The folder of {output} does not exist.")
    if output.exists() and (not output.is_file() or (output.stat().st_size and not _is_bundle(output))):
        raise InputError("bad-request", f"{output} exists and is no bundle, so it was not overwritten.")


def _is_bundle(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(MANIFEST) + 1) == f"{MANIFEST}\0".encode()


def _sources(lock: Lock, supply: Supply, scratch: Path, output: Path, progress: Progress) -> dict[str, Path]:
    """The packages from git and from the project's folder."""
    found = {}
    for entry in (entry for entry in lock.direct if not entry.url):
        if entry.editable:
            progress.warn(f"{entry.name} is installed in place, so it is not in the bundle. Bring {entry.path} along.")
            continue
        source = found[member_name(entry)] = supply.path(entry)
        if source.is_dir():
            tools = {tool.name for recipe in lock.recipes if recipe.package == entry.name for tool in recipe.tools}
            if not entry.git and tools & _ASK_GIT:
                progress.warn(f"{entry.name} asks git for its version, and its history is not packed. Lock its wheel.")
            found[member_name(entry)] = scratch / f"source-{entry.name}"
            names = trees.all_files(source) if entry.git else trees.project_files(source)
            kept = (name for name in names if source / name != output.resolve())
            trees.pack_tree(source, kept, found[member_name(entry)])
    return found


def _program(lock: Lock, supply: Supply, scratch: Path, progress: Progress) -> Path:
    from dsenv.bundle.program import assemble

    with progress.step("Putting dsenv itself together"):
        assemble(scratch / "program", lock, supply.store)
        trees.pack_tree(scratch / "program", trees.all_files(scratch / "program"), scratch / PROGRAM, "dsenv-bundled/")
    return scratch / PROGRAM
