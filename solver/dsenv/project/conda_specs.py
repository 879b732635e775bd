"""Translate a conda package into a part of the stack, a PyPI requirement, or a conda spec."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from dsenv.model.requirements import parse_requirement
from dsenv.project.collected import Collected, Item, Place
from dsenv.util.files import data_file
from dsenv.util.text import parse_toml

_SPEC = re.compile(r"(?:(?P<channel>\S+)::)?(?P<name>\w[\w.+-]*)\s*(?P<rest>.*)")


@cache
def _names() -> dict[str, Any]:
    return parse_toml(data_file("conda-names.toml").read_text(encoding="utf-8"), "conda-names.toml", "bad-table")


def _is(kind: str, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _names()[kind])


def pypi_name(name: str) -> str:
    return str(_names()["from-pypi"].get(name) or _names()["renamed"].get(name, name))


def split_spec(spec: str) -> tuple[str, str, str, str] | None:
    """Channel, name, version and build. conda's `name=1.2` means 1.2.*, and with a build it means 1.2 exactly."""
    head, bracket, inside = spec.strip().partition("[")
    if bracket:  # numpy[version='>=1.2', build=py*]
        keys = {
            key: quoted or bare
            for key, quoted, bare in re.findall(r"""(\w+) *= *(?:['"]([^'"]*)['"]|([^,\]]+))""", inside)
        }
        if not keys or keys.keys() - {"version", "build"}:
            return None
        head = f"{head} {keys.get('version', '' if re.search(r'[ =<>]', head) else '*')} {keys.get('build', '')}"
    found = _SPEC.fullmatch(head.strip())
    if not found:
        return None
    rest = re.sub(r"(?<=[<>=!~,|])\s+|\s+(?=[,|])", "", found["rest"])
    version, *build = re.split(r"(?<=[\w*])(?:=(?!=)|\s+)", rest, maxsplit=1)
    if re.fullmatch(r"=?\d[\w.]*", version):
        version = version.lstrip("=") + ("" if build else ".*")
    return found["channel"] or "", found["name"].lower(), re.sub(r"^=(?!=)", "", version), build[0] if build else ""


def pip_specifier(version: str) -> str | None:
    """None where pip has no way to say it."""
    clauses = [re.sub(r"\.?\*$", ".*", clause) for clause in version.split(",") if clause not in ("", "*")]
    clauses = [f"=={clause}" if clause[0].isdigit() else clause for clause in clauses]
    try:
        return str(
            SpecifierSet(
                ",".join(clause if clause[:2] in ("==", "!=") else clause.removesuffix(".*") for clause in clauses)
            )
        )
    except InvalidSpecifier:
        return None


def channel_name(channel: str) -> str:
    """The end of an address: https://example.org/mirror/bioconda is bioconda."""
    return re.sub(r"^\w+://.*?/(?=[^/]+(/label/[^/]+)?$)", "", channel.rstrip("/")).lower()


def read_channel(channel: str, place: Place, into: Collected) -> str:
    """Note a channel, and return the name that the lock gives it: "" if it is not used."""
    name = channel_name(channel)
    if label := re.fullmatch(r"nvidia/label/cuda-(\d+\.\d+)\.\d+", name):
        into.versions["cuda"].append(f"=={label[1]}.*")
    elif name in _names()["unused-channels"]:
        if name != "nodefaults":
            into.warn(
                place, f"the channel {name} is not used: torch comes from wheels, and conda packages from conda-forge"
            )
    elif name != "conda-forge":
        into.channels.setdefault(name, place)
        if "://" in channel:
            into.channel_urls[name] = channel
        return name
    return ""


class CondaReader:
    """Reads one file's packages, and names together those that it leaves out."""

    def __init__(self, into: Collected) -> None:
        self.into = into
        self.variants: list[tuple[str, str, Place]] = []
        self.left: dict[str, list[tuple[Place, str]]] = {}

    def read(self, spec: str, place: Place, *, listed: bool = False) -> None:
        """`listed`: it is from a list of everything installed, of which most is dependencies from other channels."""
        channel, name, version, build = split_spec(spec) or place.fail(f"{spec!r} is not a conda package spec")
        into, number = self.into, re.match(r"(?:==)?(\d+)(?:\.(\d+))?", version)
        if name == "python":
            specifier = (
                f"=={number[1]}.{number[2]}.*"
                if number and number[2] and "," not in version
                else self._pip(version, place)
            )
            into.versions["python"].append(specifier)
        elif name in _names()["from-pypi"]:
            self._from_pypi(name, version, place)
            if cuda := re.search(r"cu(?:da)?(\d\d)\.?(\d)", build):
                into.variants.setdefault(f"cu{cuda[1]}{cuda[2]}", place)
            elif "cpu" in build + name:
                into.variants.setdefault("cpu", place)
        elif name == "cpuonly":
            into.variants.setdefault("cpu", place)
        elif _is("torch-variant", name) and number and number[2]:
            self.variants.append((name, f"cu{number[1]}{number[2]}", place))
        elif version.startswith(("<", ">", "!")) and (_is("toolkit", name) or _is("compiler", name)):
            into.versions["cuda" if _is("toolkit", name) else "gxx"].append(self._pip(version, place))
        elif _is("toolkit", name) and number and not (listed and "nvcc" not in name):
            into.versions["cuda"].append(f"=={'.'.join(filter(None, number.groups()))}.*")
        elif _is("compiler", name) and number:
            into.versions["gxx"].append(f"=={number[1]}.*")
        elif any(_is(kind, name) for kind in ("torch-variant", "toolkit", "compiler", "replaced")):
            self._leave("the stack brings its own toolchain and CUDA libraries", place, name)
        elif not listed:
            self._from_conda(channel, f"{name} {version or '*'} {build}".removesuffix(" * ").strip(), place)
        elif build.startswith("py") and not _is("conda-only", name):
            self._from_pypi(name, version, place)
        else:
            self._leave(
                "a listing's libraries are taken to be dependencies; ask for any that is not with --conda", place, name
            )

    def _from_conda(self, channel: str, spec: str, place: Place) -> None:
        # A channel that a spec names is meant, even one that is otherwise left out.
        name = channel if channel in ("nvidia", "pytorch") else channel and read_channel(channel, place, self.into)
        self.into.conda.append(Item(f"{name}::{spec}" if name else spec, place))

    def _from_pypi(self, name: str, version: str, place: Place) -> None:
        self.into.requirements.append(Item(str(parse_requirement(pypi_name(name) + self._pip(version, place))), place))

    def _pip(self, version: str, place: Place) -> str:
        specifier = pip_specifier(version)
        return (
            place.fail(f"the version {version!r} has no equivalent in pip's terms") if specifier is None else specifier
        )

    def _leave(self, why: str, place: Place, name: str) -> None:
        self.left.setdefault(why, []).append((place, name))

    def finish(self) -> None:
        # torch's own build says most about its CUDA, then the names in the order of the data file.
        for name, variant, place in sorted(self.variants, key=lambda entry: _names()["torch-variant"].index(entry[0])):
            if not self.into.variants:
                self.into.variants[variant] = place
            elif variant not in self.into.variants:
                self._leave(f"torch's build is {next(iter(self.into.variants))}", place, name)
        for why, entries in self.left.items():
            names = ", ".join(f"{name} (line {place.line})" if len(entries) > 1 else name for place, name in entries)
            self.into.warn(entries[0][0], f"left out, as {why}: {names}")
