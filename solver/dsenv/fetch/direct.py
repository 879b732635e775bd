"""Fetch a package that a requirement names by its address."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import parse_qs, urldefrag

from dsenv.errors import InputError
from dsenv.fetch.downloads import Store
from dsenv.fetch.git import GitUrl, checkout
from dsenv.fetch.site import file_name, local_path


def fetch_source(store: Store, address: str) -> tuple[Path, str]:
    """The local tree or archive, and the folder inside it that holds the package."""
    if address.startswith("git+"):
        git = GitUrl.parse(address)
        return checkout(git.url, git.ref, offline=store.http.site.offline)[0], git.subdirectory
    url, fragment = urldefrag(address)
    options = {key: values[0] for key, values in parse_qs(fragment).items()}
    if path := local_path(url):
        if not path.exists():
            raise InputError("file-not-found", f"There is no package at {path}.")
        return path, options.get("subdirectory", "")
    sha256 = options.get("sha256") or store.add(url, file_name(url))
    return store.fetch(url, file_name(url), sha256), options.get("subdirectory", "")
