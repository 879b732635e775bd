"""Lock a package that is on no index: one from git, a URL or a local path."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from dsenv.fetch.addresses import address_for_lock
from dsenv.fetch.direct import fetch_source
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.git import GitUrl
from dsenv.fetch.urls import local_path
from dsenv.inputs.read import Inputs
from dsenv.lock.model import DirectPackage
from dsenv.model.request import Request
from dsenv.model.requirements import parse_requirement
from dsenv.resolve.uv.resolution import ResolvedPackage
from dsenv.util.files import file_digest


def address_of(package: ResolvedPackage, request: Request) -> str:
    """Return where uv found the package, with the user's own credentials, and for git at the resolved commit."""
    asked = _asked_address(package.name, request)
    entry = package.entry
    if entry.vcs:
        url = GitUrl.parse(asked).url if asked else entry.vcs.url
        return str(GitUrl(url or "", entry.vcs.commit_id, entry.vcs.subdirectory or ""))
    if asked:
        return asked
    if entry.archive and entry.archive.url:
        return entry.archive.url
    on_disk = entry.archive or entry.directory
    assert on_disk and on_disk.path  # a valid pylock has one of the three
    return Path(on_disk.path).as_uri()


def lock_direct(downloads: DownloadCache, package: ResolvedPackage, inputs: Inputs) -> DirectPackage:
    address = address_of(package, inputs.request)
    in_lock = address_for_lock(address, inputs.address_variables)
    locked = DirectPackage(name=package.name, version=package.version)
    if package.entry.vcs:
        git = GitUrl.parse(address)
        asked = _asked_address(package.name, inputs.request)
        ref = GitUrl.parse(asked).ref if asked else ""
        return replace(locked, git=in_lock, ref=ref, commit=git.ref, subdirectory=git.subdirectory)
    path, subdirectory = fetch_source(downloads, address)
    locked = replace(locked, subdirectory=subdirectory, sha256=file_digest(path) if path.is_file() else "")
    if not local_path(address):
        return replace(locked, url=in_lock)
    is_editable = any(parse_requirement(text).name == package.name for text in inputs.request.editables)
    if package.entry.directory and not _asked_address(package.name, inputs.request):  # another package names it
        is_editable = bool(package.entry.directory.editable)
    return replace(locked, path=os.path.relpath(path, inputs.base), editable=is_editable)


def _asked_address(name: str, request: Request) -> str:
    """Return the address that the user gave. It is "" for a package that another one requires by its address."""
    return next((wanted.url for wanted in request.wanted if wanted.name == name and wanted.url), "")
