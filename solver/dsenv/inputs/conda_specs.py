"""Translate a conda package into a part of the stack, a PyPI requirement, or a spec for conda-forge."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from dsenv.errors import InputError
from dsenv.fetch.urls import channel_name
from dsenv.inputs.declarations import Declarations, Declared, Location
from dsenv.model.parts import Part
from dsenv.model.requirements import parse_requirement
from dsenv.table.load import shipped_data
from dsenv.util.variables import expand_variables

# The lists of names in data/conda-names.toml.
_NameList = Literal["torch-variant", "toolkit", "compiler", "replaced", "conda-only", "unused-channels"]
_NAMES = "conda-names.toml"


def _is_in(name_list: _NameList, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in shipped_data(_NAMES)[name_list])


def pypi_name(conda_name: str, build: str = "") -> str:
    names = shipped_data(_NAMES)
    if "cuda" in build and conda_name in names["renamed-for-cuda"]:
        return str(names["renamed-for-cuda"][conda_name])
    return str(names["from-pypi"].get(conda_name) or names["renamed"].get(conda_name, conda_name))


@dataclass(frozen=True)
class CondaSpec:
    channel: str
    name: str
    version: str  # "", "1.2.*", "1.2" (exact, beside a build) or a range
    build: str

    @property
    def leading_numbers(self) -> list[str]:
        """The major and the minor version, as far as the spec names one release or series."""
        found = re.match(r"(?:==)?(\d+)(?:\.(\d+))?", self.version)
        return [number for number in found.groups() if number] if found else []

    def __str__(self) -> str:
        """The spec without its channel."""
        if self.build:
            return f"{self.name} {self.version or '*'} {self.build}"
        return self.name if self.version in ("", "*") else f"{self.name} {self.version}"


def parse_conda_spec(text: str) -> CondaSpec:
    """Parse a spec such as `bioconda::hmmer=3.3`. Raise an InputError if conda would not take it."""
    from dsenv.fetch.conda.channels import parse_spec  # py-rattler is slow to import

    channel, _, rest = text.strip().rpartition("::")  # a channel's address stays as it is written
    spec = parse_spec(rest)
    if spec.md5 or spec.sha256 or spec.build_number or spec.file_name or spec.channel or spec.subdir:
        raise InputError("bad-requirement", f"{text!r} asks for more than a version and a build.")
    name = spec.name.normalized or ""
    build = spec.build or ""
    if not spec.version or "[" in rest:
        return CondaSpec(channel, name, spec.version or "", build)
    return CondaSpec(channel, name, _version_as_written(rest.strip()[len(name) :], has_build=bool(build)), build)


def _version_as_written(after_name: str, *, has_build: bool) -> str:
    """Return the version in the user's own spelling, which a lock's digest covers.

    py-rattler would drop leading zeros.
    """
    squeezed = re.sub(r"(?<=[<>=!~,|])\s+|\s+(?=[,|])", "", after_name.strip())
    version = re.split(r"(?<=[\w*])(?:=(?!=)|\s+)", squeezed, maxsplit=1)[0]
    version = re.sub(r"^=(?!=)", "", version)
    if re.fullmatch(r"\d[\w.]*", version) and not has_build:
        return f"{version}.*"
    return version


def pip_specifier(version: str) -> str | None:
    """Return a conda version range in pip's terms, or None where pip has no way to say it."""
    clauses = []
    for written in version.split(","):
        if written in ("", "*"):
            continue
        clause = re.sub(r"\.?\*$", ".*", written)
        if clause[0].isdigit():
            clause = f"=={clause}"
        if not clause.startswith(("==", "!=")):
            clause = clause.removesuffix(".*")
        clauses.append(clause)
    try:
        return str(SpecifierSet(",".join(clauses)))
    except InvalidSpecifier:
        return None


def read_channel(channel: str, location: Location, declared: Declarations) -> str:
    """Note a channel, and return the name that the lock gives it. That is "" if it is conda-forge or is not used."""
    name = channel_name(channel)
    if "://" in channel:
        declared.channel_urls[name] = expand_variables(channel)
    if label := re.fullmatch(r"nvidia/label/cuda-(\d+\.\d+)\.\d+", name):
        declared.version_ranges["cuda"].append(f"=={label[1]}.*")
        return ""
    if name in ("conda-forge", "nodefaults"):
        return ""
    if _is_in("unused-channels", name):
        warning = f"the channel {name} is not used: torch comes from wheels, and conda packages from conda-forge"
        declared.warn(location, warning)
        return ""
    declared.channels.setdefault(name, location)
    return name


class CondaSpecReader:
    """Reads one file's conda packages. Call `finish` after the last, which names together those that were left out."""

    def __init__(self, declared: Declarations) -> None:
        self.declared = declared
        self._variant_hints: list[tuple[str, str, Location]] = []  # a package, and the build of torch that it implies
        self._left_out: dict[str, list[tuple[Location, str]]] = {}  # by the reason

    def read(self, text: str, location: Location, *, from_listing: bool = False) -> None:
        """`from_listing` means a list of everything installed, of which most is dependencies from other channels."""
        try:
            spec = parse_conda_spec(text)
        except InputError:
            location.fail(f"{text!r} is not a conda package spec")
        if spec.name == "python":
            self._read_python(spec, location)
        elif spec.name in shipped_data(_NAMES)["from-pypi"]:
            self._take_from_pypi(spec, location)
            self._read_torch_build(spec, location)
        elif spec.name == "cpuonly":
            self.declared.torch_variants.setdefault("cpu", location)
        elif _is_toolchain(spec.name):
            self._read_toolchain(spec, location, from_listing)
        elif not from_listing:
            self._take_from_conda(spec, location)
        elif spec.build.startswith("py") and not _is_in("conda-only", spec.name):
            self._take_from_pypi(spec, location)
        else:
            why = "a listing's libraries are taken to be dependencies; ask for any that is not with --conda"
            self._leave_out(why, location, spec.name)

    def finish(self) -> None:
        self._settle_torch_variant()
        for why, entries in self._left_out.items():
            first_location, names = entries[0]
            if len(entries) > 1:
                names = ", ".join(f"{name} (line {location.line})" for location, name in entries)
            self.declared.warn(first_location, f"left out, as {why}: {names}")

    def _read_python(self, spec: CondaSpec, location: Location) -> None:
        """A patch release stands for its series."""
        if len(spec.leading_numbers) == 2 and "," not in spec.version:
            self.declared.version_ranges["python"].append(_series(spec.leading_numbers))
        else:
            self.declared.version_ranges["python"].append(_in_pip_terms(spec, location))

    def _read_torch_build(self, spec: CondaSpec, location: Location) -> None:
        if cuda := re.search(r"cu(?:da)?(\d\d)\.?(\d)", spec.build):
            self.declared.torch_variants.setdefault(f"cu{cuda[1]}{cuda[2]}", location)
        elif "cpu" in spec.build + spec.name:
            self.declared.torch_variants.setdefault("cpu", location)

    def _read_toolchain(self, spec: CondaSpec, location: Location, from_listing: bool) -> None:
        """The stack brings its own toolchain, so such a package can only say which version is wanted."""
        numbers = spec.leading_numbers
        ranges = self.declared.version_ranges
        part = _part_named_by(spec.name)
        if _is_in("torch-variant", spec.name) and len(numbers) == 2:
            self._variant_hints.append((spec.name, f"cu{numbers[0]}{numbers[1]}", location))
        elif part and spec.version.startswith(("<", ">", "!")):
            ranges[part].append(_in_pip_terms(spec, location))
        elif part == "cuda" and numbers and (not from_listing or "nvcc" in spec.name):
            ranges[part].append(_series(numbers))
        elif part == "gxx" and numbers:
            ranges[part].append(_series(numbers[:1]))
        else:
            self._leave_out("the stack brings its own toolchain and CUDA libraries", location, spec.name)

    def _take_from_conda(self, spec: CondaSpec, location: Location) -> None:
        channel = spec.channel
        # A channel that a spec names is meant, even one that is otherwise left out.
        if channel and channel not in ("nvidia", "pytorch"):
            channel = read_channel(channel, location, self.declared)
        self.declared.conda.append(Declared(f"{channel}::{spec}" if channel else str(spec), location))

    def _take_from_pypi(self, spec: CondaSpec, location: Location) -> None:
        requirement = parse_requirement(pypi_name(spec.name, spec.build) + _in_pip_terms(spec, location))
        self.declared.requirements.append(Declared(str(requirement), location, conda_name=spec.name))

    def _leave_out(self, why: str, location: Location, name: str) -> None:
        self._left_out.setdefault(why, []).append((location, name))

    def _settle_torch_variant(self) -> None:
        """torch's own build says most about its CUDA. After it come the names in the order of the data file."""
        order = shipped_data(_NAMES)["torch-variant"]
        variants = self.declared.torch_variants
        for name, variant, location in sorted(self._variant_hints, key=lambda hint: order.index(hint[0])):
            if not variants:
                variants[variant] = location
            elif variant not in variants:
                self._leave_out(f"torch's build is {next(iter(variants))}", location, name)


def _is_toolchain(name: str) -> bool:
    return _is_in("torch-variant", name) or _is_in("replaced", name) or _part_named_by(name) is not None


def _part_named_by(name: str) -> Part | None:
    if _is_in("toolkit", name):
        return "cuda"
    if _is_in("compiler", name):
        return "gxx"
    return None


def _series(numbers: list[str]) -> str:
    return f"=={'.'.join(numbers)}.*"


def _in_pip_terms(spec: CondaSpec, location: Location) -> str:
    specifier = pip_specifier(spec.version)
    if specifier is None:
        location.fail(f"the version {spec.version!r} has no equivalent in pip's terms")
    return specifier
