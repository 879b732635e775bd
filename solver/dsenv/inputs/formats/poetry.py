"""Read Poetry's tables in pyproject.toml."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from operator import or_

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.inputs.declarations import Declarations, Declared, Location
from dsenv.inputs.requirement import read_requirement, source_address
from dsenv.model.requirements import parse_requirement
from dsenv.util.schema import Element

_MOST_SERIES = 50


def read_poetry(poetry: Element, locate: Callable[[str], Location], declared: Declarations) -> Iterator[Declared]:
    """Yield the main dependencies, and note the sources and the Python. `locate` finds a text's line in the file."""
    source_urls = _read_sources(poetry, locate, declared)
    for key, _ in poetry["group"].items():
        declared.warn(locate(f"group.{key.text()}"), f"Poetry's group {key.text()} is left out")
    for key, entry in poetry["dependencies"].items():
        name = key.text()
        location = locate(f"{name} =")
        for table in _alternatives(entry):
            if name.lower() == "python":
                declared.version_ranges["python"].append(_in_pip_terms(table["version"].text("*")))
            elif table["optional"].flag():
                declared.warn(location, f"{name} is optional, and is left out")
            else:
                read = read_requirement(
                    pip_requirement(name, table), location, declared, editable=table["develop"].flag()
                )
                source = table["source"].text("")
                if source and declared.applies(parse_requirement(read.text).marker):
                    _pin_source(canonicalize_name(name), source, source_urls.get(source, ""), location, declared)
                yield read


def _pin_source(package: str, source: str, url: str, location: Location, declared: Declarations) -> None:
    if url and not declared.take_torch_index(url, location):
        declared.pinned_indexes[package] = declared.add_index_url(url, source)
    elif not url and source.lower() != "pypi":  # the site's settings may know it
        declared.pinned_indexes[package] = source


def _read_sources(poetry: Element, locate: Callable[[str], Location], declared: Declarations) -> dict[str, str]:
    """Note the sources that are searched for every package, and return all sources' addresses by name."""
    urls = {}
    for source in poetry["source"]:
        if not source["url"]:
            continue
        name, url = source["name"].text(), source["url"].text()
        urls[name] = url
        if source["priority"].text("") != "explicit" and not declared.take_torch_index(url, locate(url)):
            declared.search_index(url, locate(url), name)
    return urls


def _alternatives(entry: Element) -> list[Element]:
    """Return a dependency as a list of tables. It may be written as a version, a table, or a list of tables."""
    if isinstance(entry.value, str):
        return [replace(entry, value={"version": entry.value})]
    if isinstance(entry.value, list):
        return list(entry)
    return [entry]


def pip_requirement(name: str, table: Element) -> str:
    """Return a dependency in pip's spelling."""
    text = name
    if table["extras"]:
        text += f"[{','.join(table['extras'].texts())}]"
    if table["git"] or table["url"] or table["path"]:
        text += f" @ {source_address(table)}"
    else:
        text += _in_pip_terms(table["version"].text("*"))
    if markers := _markers(table):
        text += f" ; {' and '.join(markers)}"
    return text


def _markers(table: Element) -> list[str]:
    # For Poetry, a bare 3.10 is every release of that Python.
    series = re.sub(
        r"(^|[=|, ])(?<![<>~]=)(?<![<>^~] )(?<![<>~]= )(\d+(?:\.\d+)?)(?![\d.*])", r"\1\2.*", table["python"].text("*")
    )
    pythons = re.findall(r"([<>=!~]+)([^,]+)", _in_pip_terms(series))
    markers = [f"python_full_version {operator} '{version}'" for operator, version in pythons]
    if table["platform"]:
        markers.append(f"sys_platform == '{table['platform'].text()}'")
    if table["markers"]:
        markers.append(f"({table['markers'].text()})")
    return markers


def _in_pip_terms(text: str) -> str:
    """Translate a range: ^1.2 is >=1.2,<2, ~1.2 is >=1.2,<1.3, and a bare version is exact."""
    if "|" in text:
        with contextlib.suppress(ValueError):  # what is no range is reported where the requirement is read
            return _union([SpecifierSet(_in_pip_terms(entry)) for entry in re.split(r"\|\|?", text)])
    clauses = []
    for clause in re.split(r"\s*,\s*|(?<=[\d*])\s+", text.strip().removeprefix("*")):
        if found := re.fullmatch(r"([\^~])\s*(\d+(?:\.\d+)*)", clause):
            clauses += [f">={found[2]}", f"<{_upper_bound(found[1], found[2])}"]
        elif clause[:1].isdigit():
            clauses.append(f"=={clause}")
        elif clause:
            clauses.append(clause)
    return ",".join(clauses)


def _union(alternatives: list[SpecifierSet]) -> str:
    """pip has no "or". Return the range around all alternatives, less each major or minor series that none allows."""
    named = sorted(Version(clause.version.removesuffix(".*")) for alternative in alternatives for clause in alternative)

    def is_allowed(text: str) -> bool:
        return not all(alternative.is_disjoint(SpecifierSet(text)) for alternative in alternatives)

    exact = reduce(or_, (alternative.to_range() for alternative in alternatives)).to_specifier_set()
    if exact is not None:
        return str(exact)
    lowest, highest = named[0], named[-1]
    clauses = []
    for major in range(lowest.major, min(highest.major, lowest.major + _MOST_SERIES) + 1):
        last_minor = max((entry.minor for entry in named if entry.major == major), default=0)
        minors = [f"{major}.{minor}" for minor in range(min(last_minor, _MOST_SERIES) + 1)]
        series = minors if is_allowed(f"=={major}.*") else [str(major)]
        clauses += [
            f"!={clause}.*"
            for clause in series
            if lowest <= Version(clause) < highest and not is_allowed(f"=={clause}.*")
        ]
    if not is_allowed(f"<{lowest}"):
        clauses.append(f">={lowest}")
    if not is_allowed(f">{highest}"):
        clauses.append(f"<={highest}" if is_allowed(f"=={highest}") else f"<{highest}")
    elif not is_allowed(f">={highest.major}.{highest.minor + 1}"):
        clauses.append(f"<{highest.major}.{highest.minor + 1}")
    return ",".join(clauses)


def _upper_bound(operator: str, version: str) -> str:
    """^ raises the first number that is not zero, and ~ raises the minor version."""
    numbers = [int(number) for number in version.split(".")]
    last = len(numbers) - 1
    if operator == "^":
        raised = next((at for at, number in enumerate(numbers) if number), last)
    else:
        raised = min(1, last)
    return ".".join(map(str, [*numbers[:raised], numbers[raised] + 1]))
