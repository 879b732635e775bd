"""Several environments in one lock. Each line is written once: at the top if all have it, and else under `only`.

    environments: [cluster, ci]
    pypi: ...          # what both have
    only:
      ci:
        machines: ...
        pypi: ...

This works on any section alike, so a new key of the lock needs nothing here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dsenv.inputs.manifest import ENVIRONMENT_NAME
from dsenv.lock.format import schema
from dsenv.lock.model import FORMAT
from dsenv.util.schema import Element

_WHOLE = ("machines:", "stack:")  # a reviewer wants these in one piece
_Entry = tuple[tuple[str, ...], str]  # the lines of the keys above it, and its own text


def merged_text(texts: Mapping[str, str]) -> str:
    """Return one lock's text for those of several environments, which are given by name."""
    holders: dict[_Entry, list[str]] = {}
    entries = {name: list(_entries(text)) for name, text in texts.items()}
    for name, own in entries.items():
        for entry in own:
            holders.setdefault(entry, []).append(name)

    def sections(group: list[str]) -> list[list[str]]:
        return _sections([entry for entry in entries[group[0]] if holders[entry] == group])

    names = list(texts)
    listed = ", ".join(f'"{name}"' for name in names)
    paragraphs = [[schema.HEADER, f"format: {FORMAT}", f"environments: [{listed}]"], *sections(names)]
    groups = {tuple(group) for group in holders.values() if group != names}
    heading = ["# What only some environments have, beyond the sections above.", "only:"]
    for group in sorted(groups, key=lambda group: (len(group), list(map(names.index, group)))):
        lines = [f"    {line}" for section in sections(list(group)) for line in section]
        paragraphs.append([*heading, f'  "{", ".join(group)}":', *lines])
        heading = []
    return "\n\n".join("\n".join(lines) for lines in (*paragraphs, ["end: true"])) + "\n"


def _entries(text: str) -> Iterator[_Entry]:
    """Yield each line that has a value, with the keys that it stands under."""
    for paragraph in text.split("\n\n")[1:-1]:
        lines = [line for line in paragraph.split("\n") if not line.startswith("#")]
        if lines[0] in _WHOLE:
            yield (), "\n".join(lines)
            continue
        above: list[str] = []
        for line in lines:
            del above[(len(line) - len(line.lstrip())) // 2 :]
            if line.endswith(":"):
                above.append(line)
            if not line.endswith(":") or line.strip() == "tools:":  # a build may need no tool, and is one all the same
                yield tuple(above), "" if line.endswith(":") else line


def _sections(entries: list[_Entry]) -> list[list[str]]:
    sections: list[list[str]] = []
    before: tuple[str, ...] = ()
    for above, text in entries:
        kept = next((at for at, pair in enumerate(zip(before, above, strict=False)) if pair[0] != pair[1]), None)
        kept = min(len(before), len(above)) if kept is None else kept
        if kept == 0:
            sections.append([])
        sections[-1] += [*above[kept:], *filter(None, text.split("\n"))]
        before = above
    return sections


def split(root: Element) -> dict[str, Element]:
    """Return each environment's document, as if it were a lock of its own."""
    names = [name.matching(ENVIRONMENT_NAME, "an environment's name") for name in root["environments"]]
    if not 0 < len(names) <= schema.MOST_ENVIRONMENTS or len(set(names)) < len(names):
        root["environments"].fail(f"must list from 1 to {schema.MOST_ENVIRONMENTS} different names")
    common = {key.text(): value.value for key, value in root.items() if key.value not in ("environments", "only")}
    documents: dict[str, object] = dict.fromkeys(names, common)
    for key, part in root["only"].items():
        part.only(*schema.SECTIONS)
        for name in map(str.strip, key.text().split(",")):
            if name not in documents:
                key.fail(f"names {name[:80]!r}, which is not among the `environments`")
            documents[name] = _joined(documents[name], part, name)
    return {name: replace(root, value=value, origin=f"{root.origin} ({name})") for name, value in documents.items()}


def _joined(value: object, more: Element, name: str) -> object:
    """A line that stood in two places could hide one of its values from a reviewer."""
    if value is None or not more:
        return more.value if value is None else value
    is_one_line = isinstance(value, dict) and ("sha256" in value or "by" in value or more.path.endswith(".stack"))
    if not isinstance(value, dict) or not isinstance(more.value, dict) or is_one_line:
        more.fail(f"is given twice for {name}")
    return value | {key.text(): _joined(value.get(key.text()), inner, name) for key, inner in more.items()}
