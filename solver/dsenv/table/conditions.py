"""The `when` and `needs` of a rule: version ranges for the stack, the machine and packages."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.parts import Subject
from dsenv.table.combination import Combination
from dsenv.util.schema import Element

TORCH_CUDA = "torch.cuda"  # a rule can ask about it, but no requirement changes it
Versions = Mapping[str, Version]  # by package, and TORCH_CUDA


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
    TORCH_CUDA: Key("torch", lambda stack: stack["torch"].cuda),
    "deepspeed.std": Key("deepspeed", lambda stack: stack["deepspeed"].std),
    "gpu": Key("gpu", lambda stack: Version(str(stack["gpu"].capability))),
    "glibc": Key("glibc", lambda stack: stack["glibc"]),
}


@cache
def is_within(version: Version, wanted: str | SpecifierSet) -> bool:
    return SpecifierSet(str(wanted)).contains(version, prereleases=True)


class Condition(dict[str, str]):
    """Version ranges, such as {deepspeed = "<=0.8.1"}, that must all match. A name that is not in KEYS is a package."""

    @cached_property
    def subjects(self) -> frozenset[Subject]:
        return frozenset(KEYS[name].subject for name in self if name in KEYS)

    @property
    def packages(self) -> list[str]:
        return [name for name in self if name not in KEYS]

    def matches(self, combination: Combination) -> bool:
        """Return whether every range matches. It must name no package, and the combination have all its subjects."""
        for name, wanted in self.items():
            version = KEYS[name].read(combination)
            if version is None or not is_within(version, wanted):
                return False
        return True

    def applies(self, combination: Combination) -> bool:
        """Return whether the combination has all of the condition's subjects, and matches."""
        return self.subjects <= combination.keys() and self.matches(combination)


def read_condition(element: Element) -> Condition:
    """Read one that names only the stack and the machine."""
    return Condition({key.choice(KEYS): str(wanted.parse(SpecifierSet)) for key, wanted in element.items()})
