"""Read the manual's pages for what they show."""

import re

from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Their commands need real packages, so tests/real runs them.
REAL_PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/how-to/editors.md"]


def blocks(page, kinds):
    return re.findall(rf"(?s)```(?:{kinds})\n(.*?)```", (ROOT / "docs" / page).read_text())


def commands_of(block):
    """Return each command of a block, with the output that stands below it."""
    if block.startswith("$ "):
        return re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block)
    return [(line, "") for line in block.replace("\\\n", "").splitlines()]


def commands_in_sentences(page):
    return re.findall(r"`(dsenv [a-z][^`]*)`", re.sub(r"(?s)```.*?```", "", page.read_text()))
