"""What the user says about which files may be installed. pip and uv have the same settings, in files and variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name

from dsenv.model.cutoff import parse_cutoff

ALL = ":all:"
_NONE = ":none:"
_PRERELEASES = ("disallow", "allow", "if-necessary", "explicit", "if-necessary-or-explicit")
_TRUE = ("true", "1", "yes", "on", "y", "t")
_FALSE = ("false", "0", "no", "off", "n", "f", "")
# The names as a settings file spells them. A variable or an option is spelt to match.
SETTINGS = (
    "no-index",
    "only-binary",
    "no-build",
    "no-build-package",
    "no-binary",
    "no-binary-package",
    "pre",
    "prerelease",
    "exclude-newer",
    "exclude-newer-package",
    "uploaded-prior-to",
    "require-hashes",
)


@dataclass(frozen=True)
class Integrity:
    """A limit has, as its value, the place where the user has set it."""

    no_index: str = ""
    only_binary: Mapping[str, str] = field(default_factory=dict)  # by package, or ALL
    no_binary: Mapping[str, str] = field(default_factory=dict)
    require_hashes: str = ""
    hashes: Mapping[str, frozenset[str]] = field(default_factory=dict)  # by package: the sha256 that its file may have
    prerelease: str = ""  # as uv takes it
    exclude_newer: str = ""  # as `parse_cutoff` takes it
    exclude_newer_package: tuple[str, ...] = ()  # PACKAGE=CUTOFF

    def why_no_build(self, package: str) -> str:
        """Return the place that forbids building the package, or "". As in pip, a name outranks ALL."""
        return self.only_binary.get(package, "" if package in self.no_binary else self.only_binary.get(ALL, ""))

    def why_no_wheel(self, package: str) -> str:
        return self.no_binary.get(package, "" if package in self.only_binary else self.no_binary.get(ALL, ""))

    def allows_hash(self, package: str, sha256: str) -> bool:
        return package not in self.hashes or sha256 in self.hashes[package]

    def joined(self, other: Integrity) -> Integrity:
        """Return the limits of both. Where only one value can hold, the stricter date does, and else `other`'s."""
        cutoffs = [text for text in (self.exclude_newer, other.exclude_newer) if text]
        return Integrity(
            no_index=other.no_index or self.no_index,
            only_binary={**self.only_binary, **other.only_binary},
            no_binary={**self.no_binary, **other.no_binary},
            require_hashes=other.require_hashes or self.require_hashes,
            hashes={**self.hashes, **other.hashes},
            prerelease=other.prerelease or self.prerelease,
            exclude_newer=min(cutoffs, key=parse_cutoff, default=""),
            exclude_newer_package=(*self.exclude_newer_package, *other.exclude_newer_package),
        )

    def with_setting(self, name: str, value: str, place: str) -> Integrity:
        """Add one of SETTINGS. Raise ValueError for a value that it cannot have."""
        value = value.strip()
        if name in ("only-binary", "no-build", "no-build-package"):
            return replace(self, only_binary=_with_names(self.only_binary, value, place))
        if name in ("no-binary", "no-binary-package"):
            return replace(self, no_binary=_with_names(self.no_binary, value, place))
        if name == "exclude-newer-package":
            return self.joined(
                Integrity(exclude_newer_package=tuple(re.findall(r"[\w.-]+=(?:(?! [\w.-]+=).)+", value)))
            )
        if name in ("exclude-newer", "uploaded-prior-to"):
            return self if value.lower() in _FALSE else self.joined(Integrity(exclude_newer=value))
        if name == "prerelease":
            if value not in _PRERELEASES:
                raise ValueError(f"{value!r} is not one of {', '.join(_PRERELEASES)}")
            return replace(self, prerelease=value)
        if value.lower() not in (*_TRUE, *_FALSE):
            raise ValueError(f"{value!r} is neither true nor false")
        if value.lower() in _FALSE:
            return self
        if name == "pre":
            return replace(self, prerelease="allow")
        return replace(self, no_index=place) if name == "no-index" else replace(self, require_hashes=place)


NO_LIMITS = Integrity()


def _with_names(places: Mapping[str, str], value: str, place: str) -> dict[str, str]:
    """uv writes `true` where pip writes ALL."""
    found = dict(places)
    for word in filter(None, re.split(r"[\s,]+", value.lower())):
        if word == _NONE:
            found = {}
        elif word in (ALL, "true", "1"):
            found[ALL] = place
        elif re.fullmatch(r"[a-z0-9][\w.-]*", word):
            found |= {} if word in ("false", "0") else {canonicalize_name(word): place}
        else:
            raise ValueError(f"{word!r} is not a package's name, {ALL} or {_NONE}")
    return found
