"""The `when` and `needs` of a rule: version ranges for the subjects of a combination."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.parts import Subject
from dsenv.table.combination import Combination
from dsenv.util.schema import Element


class Key(NamedTuple):
    """Something that a condition can compare. Where `read` gives None, as for a CPU torch's CUDA, no range matches."""

    subject: Subject
    read: Callable[[Combination], Version | None]


KEYS = {
    "torch": Key("torch", lambda stack: stack["torch"].release),
    "deepspeed": Key("deepspeed", lambda stack: stack["deepspeed"].version),
    "cuda": Key("cuda", lambda stack: stack["cuda"].version),
    "gxx": Key("gxx", lambda stack: stack["gxx"].version),
    "python": Key("python", lambda stack: stack["python"].version),
    "driver": Key("driver", lambda stack: stack["driver"].version),
    "torch.cuda": Key("torch", lambda stack: stack["torch"].cuda),
    "deepspeed.std": Key("deepspeed", lambda stack: stack["deepspeed"].std),
    "gpu": Key("gpu", lambda stack: Version(str(stack["gpu"].capability))),
    "glibc": Key("glibc", lambda stack: stack["glibc"]),
}


@cache
def _is_within(specifier: str, version: Version) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)


@dataclass(frozen=True)
class Condition:
    """Version ranges, such as {deepspeed = "<=0.8.1"}, that must all match."""

    ranges: tuple[tuple[str, str], ...] = ()  # a name in KEYS, and a specifier

    @cached_property
    def subjects(self) -> frozenset[Subject]:
        return frozenset(KEYS[key].subject for key, _ in self.ranges)

    def matches(self, combination: Combination) -> bool:
        """Return whether every range matches. The combination must have all of the condition's subjects."""
        for key, specifier in self.ranges:
            version = KEYS[key].read(combination)
            if version is None or not _is_within(specifier, version):
                return False
        return True

    def applies(self, combination: Combination) -> bool:
        """Return whether the combination has all of the condition's subjects, and matches."""
        return self.subjects <= combination.keys() and self.matches(combination)


def read_condition(element: Element) -> Condition:
    ranges = []
    for key, specifier in element.items():
        name = key.choice(KEYS)
        specifier.parse(SpecifierSet)
        ranges.append((name, specifier.text()))
    return Condition(tuple(ranges))
