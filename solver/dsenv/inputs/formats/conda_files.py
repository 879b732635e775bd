"""Read environment.yml, conda-lock.yml and the output of `conda list`."""

from __future__ import annotations

import re
from dataclasses import replace

from dsenv.fetch.urls import channel_name
from dsenv.inputs.conda_specs import CondaSpecReader, read_channel
from dsenv.inputs.declarations import BAD_INPUT, Location
from dsenv.inputs.formats.requirements_file import PipReader
from dsenv.inputs.formats.selectors import for_platform
from dsenv.util.schema import Element

# One package in `conda list --export`, in plain `conda list` and in `conda list --explicit`.
_EXPORTED = re.compile(r"[\w.-]+=[\w.+!]+=[\w.+]+")
_COLUMNS = re.compile(r"[\w.-]+\s+\d[\w.+!]*\s+[\w.+]+(\s+\S+)?")
_EXPLICIT = re.compile(r".*/(?P<name>[^/]+)-(?P<version>[^/-]+)-(?P<build>[^/-]+)\.(?:conda|tar\.bz2)(?:#.*)?")
_NO_PACKAGE = re.compile(r"(?i)$|#|@EXPLICIT|name\s+version|list of packages|[─-]{5}")
_ENVIRONMENT_KEYS = ("name", "prefix", "channels", "dependencies", "platforms")
_PIP_BUILDS = ("pypi_0", "<pip>", "dev_0")


def _at(start: Location, element: Element) -> Location:
    """Return the location of a YAML scalar."""
    return replace(start, line=getattr(element.value, "line", 0))


def read_yaml(text: str, start: Location, pip: PipReader) -> None:
    """Read an environment.yml or a conda-lock.yml. `pip` reads its PyPI packages."""
    from dsenv.util.yaml_text import parse_yaml  # slow to import

    as_written = parse_yaml(for_platform(text, pip.declared.platform, start), start.file, BAD_INPUT)
    root = replace(as_written, value={key.text().lower(): value.value for key, value in as_written.items()})
    if root["package"] and root["metadata"]:
        _read_conda_lock(root, start, pip)
        return
    if not root["dependencies"]:
        start.fail("has no `dependencies`, so it is not an environment.yml")
    for key, _ in as_written.items():
        if key.text().lower() not in _ENVIRONMENT_KEYS:
            pip.declared.warn(_at(start, key), f"`{key.text()}` is not honoured")
    for channel in root["channels"]:
        read_channel(channel.text(), _at(start, channel), pip.declared)
    _read_dependencies(root["dependencies"], start, pip)


def _read_dependencies(dependencies: Element, start: Location, pip: PipReader) -> None:
    entries = [entry for entry in dependencies if entry]
    specs = [entry.text() for entry in entries if not isinstance(entry.value, dict)]
    is_export = len(specs) > 5 and all(map(_EXPORTED.fullmatch, specs))  # from `conda env export`
    conda = CondaSpecReader(pip.declared)
    for entry in entries:
        if isinstance(entry.value, dict):
            _read_pip_section(entry, start, pip)
        else:
            conda.read(entry.text(), _at(start, entry), from_listing=is_export)
    conda.finish()


def _read_pip_section(section: Element, start: Location, pip: PipReader) -> None:
    for key, lines in section.items():
        if key.text().lower() != "pip":
            _at(start, key).fail(f"`{key.text()}:` is not understood; only `pip:` may hold a list here")
        for line in lines:
            if line:
                pip.read_text(line.text(), _at(start, line))


def _read_conda_lock(root: Element, start: Location, pip: PipReader) -> None:
    declared = pip.declared
    packages = [package for package in root["package"] if package["platform"].text() == declared.platform]
    if not packages:
        start.fail(f"locks nothing for {declared.platform}")
    from_pip = {package["name"].text().lower() for package in packages if package["manager"].text() == "pip"}
    conda = CondaSpecReader(declared)
    for package in packages:
        name = package["name"].text()
        version = package["version"].text()
        url = package["url"].text("")
        category = package["category"].text("main")
        location = _at(start, package["name"])
        if category != "main":
            declared.warn(location, f"{name} is left out: it is in the category {category}")
        elif package["manager"].text() == "pip":
            sha256 = package["hash"]["sha256"].text("")
            pin = f"{name}=={version}" + (f" --hash=sha256:{sha256}" if sha256 else "")
            pip.read_line(f"{name} @ {url}" if url.startswith("git+") else pin, location)
        elif name.lower() not in from_pip:  # pip's copy is installed later, and wins
            _read_locked_conda_package(conda, name, version, url, location)
    conda.finish()


def _read_locked_conda_package(conda: CondaSpecReader, name: str, version: str, url: str, location: Location) -> None:
    """conda-forge's packages are asked for again. Another channel's are treated as those of a listing are."""
    on_conda_forge = channel_name(url.rsplit("/", 2)[0]) == "conda-forge"
    spec = f"{name}=={version}"
    if not on_conda_forge or name == "pytorch":  # the build tells a Python package, and torch's CUDA
        file = _EXPLICIT.fullmatch(url)
        spec += f"={file['build'] if file else '*'}"
    conda.read(spec, location, from_listing=not on_conda_forge)


def is_conda_listing(text: str) -> bool:
    if re.search(r"^(@EXPLICIT|#?\s*Name\s+Version\s+Build)", text, re.MULTILINE | re.IGNORECASE):
        return True
    stripped = [line.strip() for line in text.splitlines()]
    lines = [line for line in stripped if line and not line.startswith("#")]
    return bool(lines) and all(_EXPORTED.fullmatch(line) or _COLUMNS.fullmatch(line) for line in lines)


def read_listing(text: str, start: Location, pip: PipReader) -> None:
    """Read the output of `conda list`, plain or with --export or --explicit, or of mamba's."""
    conda = CondaSpecReader(pip.declared)
    for number, raw in enumerate(text.splitlines(), 1):
        line = raw.strip()
        if _NO_PACKAGE.match(line):
            continue
        location = replace(start, line=number)
        name, version, build = _listed_package(line, location)
        if build.lower() in _PIP_BUILDS:
            pip.read_line(f"{name}=={version}", location)
        else:
            conda.read(f"{name}={version}={build}", location, from_listing=True)
    conda.finish()


def _listed_package(line: str, location: Location) -> tuple[str, str, str]:
    """Return the name, the version and the build."""
    if file := _EXPLICIT.fullmatch(line):
        return file["name"], file["version"], file["build"]
    cells = re.split(r"[=\s]+", line)
    if len(cells) < 3 or not re.match(r"\w", cells[0]):
        location.fail(f"{line[:60]!r} is not a line of `conda list`")
    return cells[0], cells[1], cells[2]
