"""What uv is asked to resolve."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from packaging.version import Version

from dsenv.model.requirements import extras_in

Guard = Mapping[str, Sequence[str]]  # by package: versions. One of each may not all be installed together.


@dataclass(frozen=True)
class Query:
    python: Version
    requirements: Sequence[str]
    last: Sequence[str] = ()  # the packages among the requirements that are to follow all the others
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    guards: Sequence[Guard] = ()
    more_needs: Sequence[tuple[str, str, str]] = ()  # a package, its version, and a requirement that it lacks
    sources: Mapping[str, str] = field(default_factory=dict)  # packages that must come from a certain index
    prefer: Mapping[str, str] = field(default_factory=dict)  # versions to keep where they fit
    only_wheels: Sequence[str] = ()
    metadata: Sequence[KnownMetadata] = ()  # outranks what the packages say


@dataclass(frozen=True)
class KnownMetadata:
    """A source package's requirements. uv is told them, so that it does not build the package to learn them."""

    name: str
    version: str
    requires: Sequence[str]
    requires_python: str = ""

    @cached_property
    def as_setting(self) -> str:
        """Its table in uv.toml. A run of uv gets over a hundred, and JSON's lists and strings are TOML's too."""
        setting: dict[str, object] = {
            "name": self.name,
            "version": self.version,
            "requires-dist": list(self.requires),
            "provides-extras": sorted(extras_in(self.requires)),
        }
        if self.requires_python:
            setting["requires-python"] = self.requires_python
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in setting.items()]
        return "\n[[dependency-metadata]]\n" + "".join(lines)
