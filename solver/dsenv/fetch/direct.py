"""Fetch a package that a requirement names by its address."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import urldefrag

from dsenv.errors import InputError
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.git import GitUrl, checkout
from dsenv.fetch.urls import file_name, fragment_options, local_path


def fetch_source(downloads: DownloadCache, address: str) -> tuple[Path, str]:
    """Return the local tree or archive for `address`, and the folder inside it that holds the package."""
    if address.startswith("git+"):
        git = GitUrl.parse(address)
        return checkout(git.url, git.ref, offline=downloads.site.offline), git.subdirectory
    url, fragment = urldefrag(address)
    options = fragment_options(fragment)
    subdirectory = options.get("subdirectory", "")
    if path := local_path(url):
        if not path.exists():
            raise InputError("file-not-found", f"There is no package at {path}.")
        return path, subdirectory
    sha256 = options.get("sha256") or downloads.fetch_unhashed(url, file_name(url))
    return downloads.fetch(url, file_name(url), sha256), subdirectory
