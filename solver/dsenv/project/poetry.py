"""Poetry's tables in pyproject.toml."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from packaging.utils import canonicalize_name

from dsenv.project.collected import Collected, Item, Place
from dsenv.project.requirement import read_requirement, source_address
from dsenv.util.schema import Element


def read_poetry(poetry: Element, place_of: Callable[[str], Place], into: Collected) -> Iterator[Item]:
    sources = {source["name"].text(): source for source in poetry["source"] if source["url"]}
    for name, source in sources.items():
        url = source["url"].text()
        if source["priority"].text("") != "explicit" and not into.torch_index(url, place_of(url)):
            into.indexes.setdefault(into.private_index(url, name), place_of(url))
    for key, _ in poetry["group"].items():
        into.warn(place_of(f"group.{key.text()}"), f"Poetry's group {key.text()} is left out")
    for key, entry in poetry["dependencies"].items():
        name, place = key.text(), place_of(f"{key.text()} =")
        for table in _alternatives(entry):
            if name.lower() == "python":
                into.versions["python"].append(_range(table["version"].text("*")))
            elif table["optional"].flag():
                into.warn(place, f"{name} is optional, and is left out")
            else:
                own = sources.get(table["source"].text(""))
                if own and not into.torch_index(own["url"].text(), place):
                    into.pinned_indexes[canonicalize_name(name)] = into.private_index(
                        own["url"].text(), table["source"].text()
                    )
                if item := read_requirement(_spelt(name, table), place, into, editable=table["develop"].flag()):
                    yield item


def _alternatives(entry: Element) -> list[Element]:
    """A dependency is a version, a table, or a list of tables."""
    if isinstance(entry.value, str):
        return [replace(entry, value={"version": entry.value})]
    return list(entry) if isinstance(entry.value, list) else [entry]


def _spelt(name: str, table: Element) -> str:
    extras = f"[{','.join(table['extras'].texts())}]" if table["extras"] else ""
    elsewhere = table["git"] or table["url"] or table["path"]
    where = f" @ {source_address(table)}" if elsewhere else _range(table["version"].text("*"))
    pythons = re.findall(r"([<>=!~]+)([^,]+)", _range(table["python"].text("*")))
    markers = [f"python_full_version {operator} '{version}'" for operator, version in pythons]
    markers += [f"sys_platform == '{table['platform'].text()}'"] if table["platform"] else []
    markers += [f"({table['markers'].text()})"] if table["markers"] else []
    return name + extras + where + (f" ; {' and '.join(markers)}" if markers else "")


def _range(text: str) -> str:
    """^1.2 is >=1.2,<2; ~1.2 is >=1.2,<1.3; a bare version is exact."""
    clauses = []
    for clause in filter(None, re.split(r"\s*,\s*|(?<=[\d*])\s+", text.strip().removeprefix("*"))):
        if found := re.fullmatch(r"([\^~])\s*(\d+(?:\.\d+)*)", clause):
            numbers = [int(number) for number in found[2].split(".")]
            first_nonzero = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
            at = first_nonzero if found[1] == "^" else min(1, len(numbers) - 1)
            clauses += [f">={found[2]}", "<" + ".".join(map(str, [*numbers[:at], numbers[at] + 1]))]
        else:
            clauses.append(f"=={clause}" if clause[0].isdigit() else clause)
    return ",".join(clauses)
