"""Project pages of a Python package index (PEP 503 HTML and PEP 691 JSON)."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from html.parser import HTMLParser
from typing import TYPE_CHECKING
from urllib.parse import urldefrag, urljoin

from packaging.utils import InvalidSdistFilename, canonicalize_name, parse_sdist_filename
from packaging.version import InvalidVersion, Version

from dsenv.errors import InputError, SurroundingsError
from dsenv.fetch.http.client import Http
from dsenv.fetch.http.login_pages import asks_for_login, login_page_error
from dsenv.fetch.urls import SDIST_ENDINGS, below, file_name, local_path, name_and_version
from dsenv.util.schema import Element
from dsenv.util.text import read_text

if TYPE_CHECKING:
    import requests

_LINK_TO_PACKAGE = re.compile("|".join(map(re.escape, (".whl", *SDIST_ENDINGS))))
_JSON = "application/vnd.pypi.simple.v1+json"
_SHA256 = r"[0-9a-fA-F]{64}"


@dataclass(frozen=True)
class IndexFile:
    name: str
    url: str
    sha256: str = ""
    size: int = 0
    uploaded: str = ""  # the day
    yanked: bool = False

    @property
    def is_wheel(self) -> bool:
        return self.name.endswith(".whl")

    @cached_property
    def version(self) -> Version | None:
        """None for a file that is no wheel or sdist, or whose name has no valid version."""
        return _version(name_and_version(self.name)[1])


@cache  # a release has up to a hundred files
def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.page = page
        self.files: list[IndexFile] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = dict(attrs)
        if tag == "a" and (href := found.get("href")):
            url, fragment = urldefrag(urljoin(self.page, href))
            sha256 = _valid_sha256(fragment.removeprefix("sha256=")) if fragment.startswith("sha256=") else ""
            uploaded = (found.get("data-upload-time") or "")[:10]
            self.files.append(IndexFile(file_name(url), url, sha256, 0, uploaded, "data-yanked" in found))


def parse_page(page: str, text: str, content_type: str = "text/html", only: str = "") -> list[IndexFile]:
    """Return the files that a page lists, or `only` that one. `page` is the address that relative links start from."""
    try:
        files = _from_json(page, text, only) if content_type.startswith(_JSON) else _from_html(page, text)
    except (ValueError, RecursionError, AssertionError, InputError) as error:
        raise SurroundingsError("bad-index", f"{page} is not a valid project page.") from error
    return [file for file in files if file.name and "/" not in file.name and only in ("", file.name)]


def _valid_sha256(text: str) -> str:
    return text.lower() if re.fullmatch(_SHA256, text) else ""


def _from_html(page: str, text: str) -> list[IndexFile]:
    links = _Links(page)
    links.feed(text)
    return links.files


def _from_json(page: str, text: str, only: str) -> list[IndexFile]:
    return [
        IndexFile(
            entry["filename"].text(),
            urldefrag(urljoin(page, entry["url"].text())).url,
            _valid_sha256(entry["hashes"]["sha256"].text("")),
            max(0, entry["size"].integer()) if entry["size"] else 0,
            entry["upload-time"].text("")[:10],
            bool(entry["yanked"].value),
        )
        for entry in Element(json.loads(text), page, "bad-index")["files"]
        if not only or entry["filename"].value == only
    ]


def project_files(http: Http, index_url: str, project: str, only: str = "") -> list[IndexFile]:
    """Return every file of a project, or `only` that one. The list is empty if the index does not have it."""
    page = below(index_url, f"{canonicalize_name(project)}/")
    if folder := local_path(page):
        require_there(index_url)
        listing = folder / "index.html"
        return parse_page(page, listing.read_text("utf-8", "replace"), only=only) if listing.is_file() else []
    response = http.get(page, {"Accept": f"{_JSON}, text/html;q=0.1"}, allow=(404,))
    if response.status_code == 404:
        return []
    return _files_in(response, page, only, canonicalize_name(project))


def require_there(address: str) -> None:
    """Refuse a local index, folder or page that is missing, as on a share that is not mounted."""
    path = local_path(address)
    if path and not path.exists():
        message = f"{path} is named as a source of packages, and does not exist. They are not looked for elsewhere."
        raise SurroundingsError("bad-index", message, "Mount it, or take it out of your files and settings.")


def _files_in(response: requests.Response, page: str, only: str = "", project: str = "") -> list[IndexFile]:
    """Return the files in the answer for `page`, and refuse a login page."""
    text = response.content.decode(errors="replace")
    content_type = response.headers.get("Content-Type", "")
    if not content_type.startswith(_JSON) and not _LINK_TO_PACKAGE.search(text):
        words = f"{response.url if response.history else ''} {text}".lower()
        if asks_for_login(words.replace(project, "")):  # an empty page of flask-login is none
            raise login_page_error(page)
    return parse_page(response.url, text, content_type, only)


def sdists_by_version(files: Iterable[IndexFile]) -> dict[Version, IndexFile]:
    """Return each release's sdist, apart from the yanked ones."""
    found = {}
    for file in files:
        try:
            found[parse_sdist_filename(file.name)[1]] = file
        except InvalidSdistFilename:
            continue
    return {version: file for version, file in found.items() if not file.yanked}


def linked_files(http: Http, address: str) -> list[IndexFile]:
    """Return the files in a folder, or those that a page links to, as pip's --find-links does."""
    path = local_path(address)
    if path is None:
        return _files_in(http.get(address, {"Accept": "text/html"}), address)
    require_there(address)
    if path.is_dir():
        return [IndexFile(file.name, file.as_uri()) for file in sorted(path.iterdir()) if file.is_file()]
    return parse_page(address, read_text(path, "page of links"))
