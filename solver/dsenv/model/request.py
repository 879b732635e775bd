"""What the user asks for."""

from __future__ import annotations

import datetime
import re
from dataclasses import dataclass, fields
from functools import cached_property

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.errors import InputError
from dsenv.model.machine import PLATFORMS

PYPI = "pypi"
PYTORCH = "pytorch"
TORCH_INDEXES = (PYPI, PYTORCH)
CUDA_CHANNELS = ("conda-forge", "nvidia")


@dataclass(frozen=True, kw_only=True)
class Request:
    """Every field is optional. Versions take "3.11" or a range such as ">=3.10,<3.13"."""

    requirements: tuple[str, ...] = ()  # as pip takes them
    editables: tuple[str, ...] = ()  # folders to install in place, as with pip's -e
    constraints: tuple[str, ...] = ()  # limit a package without installing it
    conda: tuple[str, ...] = ()  # further conda packages
    channels: tuple[str, ...] = ()  # further conda channels, by name
    indexes: tuple[str, ...] = ()  # private indexes, by alias, searched before PyPI
    pinned_indexes: tuple[str, ...] = ()  # PACKAGE=ALIAS: that package comes from there only
    files: tuple[str, ...] = ()  # requirements.txt, environment.yml, pyproject.toml or conda-lock.yml
    constraint_files: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()  # of a pyproject.toml in `files`, like `groups`
    groups: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()  # beyond cpu_adam and fused_adam
    python: str = ""
    cuda: str = ""  # the toolkit's version
    gxx: str = ""
    torch_variant: str = ""  # "cu118"
    torch_index: str = ""  # "pypi" or "pytorch"; by default PyPI where it has a fit
    cuda_channel: str = ""  # "conda-forge" or "nvidia"; by default conda-forge where it has the toolkit
    cuda_home: str = ""  # a site's own toolkit, used instead of installing one
    exclude_newer: str = ""  # a day, such as "2023-06-30"
    default_sources_only: bool = False  # leave out, and name, whatever is not from PyPI or conda-forge

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default == ():  # take lists, and a lone string
                object.__setattr__(self, field.name, (value,) if isinstance(value, str) else tuple(value))
        for name in ("python", "cuda", "gxx"):
            version_range(name, getattr(self, name))
        for name, choices in (("torch_index", TORCH_INDEXES), ("cuda_channel", CUDA_CHANNELS)):
            if getattr(self, name) not in ("", *choices):
                raise InputError("bad-request", f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}.")
        for alias in (*self.indexes, *(pair.partition("=")[2] for pair in self.pinned_indexes)):
            if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", alias) or alias in TORCH_INDEXES:
                raise InputError("bad-request", f"{alias!r} cannot be the name of a private index.")
        if not re.fullmatch(r"(cpu|cu\d{3})?", self.torch_variant):
            raise InputError("bad-request", f"{self.torch_variant!r} is not a torch variant such as cu118 or cpu.")
        if self.cuda_home and self.cuda_channel:
            raise InputError(
                "bad-request", "--cuda-home uses the site's toolkit, so --cuda-channel has nothing to install."
            )
        try:
            if self.exclude_newer and datetime.date.fromisoformat(self.exclude_newer).isoformat() != self.exclude_newer:
                raise ValueError
        except ValueError:
            raise InputError("bad-request", f"{self.exclude_newer!r} is not a date such as 2023-06-30.") from None

    @cached_property
    def wanted(self) -> tuple[Requirement, ...]:
        return tuple(map(parse_requirement, self.requirements + self.editables))

    @cached_property
    def limits(self) -> tuple[Requirement, ...]:
        """Requirements and constraints: everything that limits a version."""
        return self.wanted + tuple(map(parse_requirement, self.constraints))


def parse_requirement(text: str) -> Requirement:
    """With its name in canonical form."""
    try:
        requirement = Requirement(text.strip())
    except InvalidRequirement as error:
        hint = (
            "Write == for an exact version." if re.search(r"\w=\d", text) else 'Write it as pip would: "torch==2.4.*".'
        )
        problem = str(error).splitlines()[0]
        raise InputError("bad-requirement", f"{text!r} is not a requirement: {problem}.", hint) from error
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def version_range(what: str, text: str) -> SpecifierSet:
    """A bare version stands for its whole series: 3.11 is ==3.11.*."""
    try:
        return SpecifierSet(f"=={text}.*" if re.fullmatch(r"\d+(\.\d+)*", text) else text)
    except InvalidSpecifier as error:
        raise InputError("bad-request", f"{text!r} is not a version or range for {what}.") from error


def series(version: Version) -> SpecifierSet:
    """Every release of a series that the table names, such as Python 3.11."""
    return SpecifierSet(f"=={version}.*")


def latest_patch(python: Version) -> str:
    """conda installs the newest patch release, which is not known before it has solved."""
    return f"{python.major}.{python.minor}.99"


def applies(marker: Marker | None, platform: str, python: Version) -> bool:
    """Evaluate a marker for the target, not for the machine that solves."""
    return marker is None or marker.evaluate(
        {
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": PLATFORMS[platform],
            "platform_release": "",
            "platform_version": "",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "python_version": f"{python.major}.{python.minor}",
            "python_full_version": latest_patch(python),
            "implementation_version": latest_patch(python),
            "extra": "",
        }
    )
