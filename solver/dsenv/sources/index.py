"""Project pages of a Python package index (PEP 503 HTML and PEP 691 JSON)."""

from __future__ import annotations

from dataclasses import dataclass
from html.parser import HTMLParser
from urllib.parse import urldefrag, urljoin

from packaging.utils import canonicalize_name

from dsenv.errors import SurroundingsError
from dsenv.sources.http import Http
from dsenv.sources.site import file_name, local_path

_JSON = "application/vnd.pypi.simple.v1+json"


@dataclass(frozen=True)
class IndexFile:
    name: str
    url: str
    sha256: str = ""
    size: int = 0
    uploaded: str = ""  # the day
    yanked: bool = False


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.page = page
        self.files: list[IndexFile] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = dict(attrs)
        if tag == "a" and (href := found.get("href")):
            url, fragment = urldefrag(urljoin(self.page, href))
            sha256 = fragment.removeprefix("sha256=") if fragment.startswith("sha256=") else ""
            uploaded = (found.get("data-upload-time") or "")[:10]
            self.files.append(IndexFile(file_name(url), url, sha256, 0, uploaded, "data-yanked" in found))


def _from_html(page: str, text: str) -> list[IndexFile]:
    links = _Links(page)
    links.feed(text)
    return links.files


def project_files(http: Http, index_url: str, project: str) -> list[IndexFile]:
    """Every file of a project; none if the index does not have it."""
    page = f"{index_url.rstrip('/')}/{canonicalize_name(project)}/"
    if folder := local_path(page):
        listing = folder / "index.html"
        return _from_html(page, listing.read_text(encoding="utf-8")) if listing.is_file() else []
    response = http.get(page, {"Accept": f"{_JSON}, text/html;q=0.1"}, allow=(404,))
    if response.status_code == 404:
        return []
    if not response.headers.get("Content-Type", "").startswith(_JSON):
        return _from_html(response.url, response.text)
    try:
        return [
            IndexFile(
                entry["filename"],
                urldefrag(urljoin(response.url, entry["url"])).url,
                entry["hashes"].get("sha256", ""),
                entry.get("size") or 0,
                (entry.get("upload-time") or "")[:10],
                bool(entry.get("yanked")),
            )
            for entry in response.json()["files"]
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise SurroundingsError("bad-index", f"{page} is not a valid project page.") from error
