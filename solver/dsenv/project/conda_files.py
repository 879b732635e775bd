"""environment.yml, conda-lock.yml and the output of `conda list`."""

from __future__ import annotations

import re
from dataclasses import replace

from dsenv.project.collected import Collected, Place
from dsenv.project.conda_specs import CondaReader, channel_name, read_channel, split_spec
from dsenv.project.requirements_file import Include, read_pip_line, read_pip_text
from dsenv.util.schema import Element

_EXPORTED = re.compile(r"[\w.-]+=[\w.+!]+=[\w.+]+")
_COLUMNS = re.compile(r"[\w.-]+\s+\d[\w.+!]*\s+[\w.+]+(\s+\S+)?")
_EXPLICIT = re.compile(r".*/([^/]+)-([^/-]+)-([^/-]+)\.(?:conda|tar\.bz2)(?:#.*)?")


def _at(start: Place, node: Element) -> Place:
    return replace(start, line=getattr(node.value, "line", 0))


def read_yaml(text: str, start: Place, into: Collected, include: Include) -> None:
    from dsenv.util.yaml_text import parse_yaml  # slow to import

    parsed = parse_yaml(text, start.file, "bad-input")
    root = replace(parsed, value={key.text().lower(): value.value for key, value in parsed.items()})
    if root["package"] and root["metadata"]:
        _read_conda_lock(root, start, into, include)
        return
    if not root["dependencies"]:
        start.fail("has no `dependencies`, so it is not an environment.yml")
    for key, _ in parsed.items():
        if key.text().lower() not in ("name", "prefix", "channels", "dependencies", "platforms"):
            into.warn(_at(start, key), f"`{key.text()}` is not honoured")
    for channel in root["channels"]:
        read_channel(channel.text(), _at(start, channel), into)
    entries = [entry for entry in root["dependencies"] if entry]
    specs = [entry.text() for entry in entries if not isinstance(entry.value, dict)]
    exported = len(specs) > 5 and all(map(_EXPORTED.fullmatch, specs))  # by `conda env export`
    reader = CondaReader(into)
    for entry in entries:
        if not isinstance(entry.value, dict):
            reader.read(entry.text(), _at(start, entry), listed=exported)
            continue
        for key, lines in entry.items():
            if key.text().lower() != "pip":
                _at(start, key).fail(f"`{key.text()}:` is not understood; only `pip:` may hold a list here")
            for line in filter(None, lines):
                read_pip_text(line.text(), _at(start, line), into, include)
    reader.finish()


def _read_conda_lock(root: Element, start: Place, into: Collected, include: Include) -> None:
    packages = [package for package in root["package"] if package["platform"].text() == into.platform]
    if not packages:
        start.fail(f"locks nothing for {into.platform}")
    from_pip = {package["name"].text().lower() for package in packages if package["manager"].text() == "pip"}
    reader = CondaReader(into)
    for package in packages:
        name, version, place = package["name"].text(), package["version"].text(), _at(start, package["name"])
        if package["category"].text("main") != "main":
            into.warn(place, f"{name} is left out: it is in the category {package['category'].text()}")
        elif package["manager"].text() == "pip":
            url = package["url"].text("")
            read_pip_line(f"{name} @ {url}" if url.startswith("git+") else f"{name}=={version}", place, into, include)
        elif name.lower() not in from_pip:  # pip's copy is installed later, and wins
            url = package["url"].text("")
            channel = channel_name(url.rsplit("/", 2)[0])
            build = found[3] if (found := _EXPLICIT.fullmatch(url)) else "*"
            on_forge = channel == "conda-forge"
            reader.read(
                f"{name}=={version}" + f"={build}" * (not on_forge or name == "pytorch"), place, listed=not on_forge
            )
    reader.finish()


def is_conda_listing(text: str) -> bool:
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if re.search(r"^(@EXPLICIT|#?\s*Name\s+Version\s+Build)", text, re.MULTILINE | re.IGNORECASE):
        return True
    return bool(lines) and all(_EXPORTED.fullmatch(line) or _COLUMNS.fullmatch(line) for line in lines)


def read_listing(text: str, start: Place, into: Collected, include: Include) -> None:
    """`conda list`, plain or with --export or --explicit, and mamba's."""
    rows = []
    for number, raw in enumerate(text.splitlines(), 1):
        line, place = raw.strip(), replace(start, line=number)
        if re.match(r"(?i)$|#|@EXPLICIT|name\s+version|list of packages|[─-]{5}", line):
            continue
        explicit = _EXPLICIT.fullmatch(line)
        cells = list(explicit.groups()) if explicit else re.split(r"[=\s]+", line)
        if len(cells) < 3 or not split_spec(cells[0]):
            place.fail(f"{line[:60]!r} is not a line of `conda list`")
        rows.append((place, cells[0], cells[1], cells[2]))
    reader = CondaReader(into)
    for place, name, version, build in rows:
        if build.lower() in ("pypi_0", "<pip>", "dev_0"):
            read_pip_line(f"{name}=={version}", place, into, include)
        else:
            reader.read(f"{name}={version}={build}", place, listed=True)
    reader.finish()
