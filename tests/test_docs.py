"""The manual's links lead somewhere."""

import re

import pytest

from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_page_and_heading(page):
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        linked = page.parent / file if file else page
        assert linked.is_file(), link
        assert not anchor or anchor in anchors(linked), link


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


def test_the_pages_that_code_and_data_name_exist():
    files = [ROOT / "Makefile", *ROOT.glob("data/*.toml"), *ROOT.glob("solver/**/*.py"), *ROOT.glob("tools/**/*.py")]
    named = {path for file in files for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named and [path for path in named if not (ROOT / path).is_file()] == []
