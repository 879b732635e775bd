"""Facts: what an answer must be like, beyond the user's own lines. Looking into an answer teaches them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto

from packaging.version import Version

from dsenv.model.hold import Cause
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.stack.check import StackCheck
from dsenv.stack.extensions import WantedExtension
from dsenv.stack.model import Added
from dsenv.table.conditions import Versions


class Strength(IntEnum):
    """Of two facts that cannot both hold, the weaker yields. The weakest is first."""

    NOTICE = auto()  # nothing is done about it
    AFRESH = auto()  # no package is old only because an earlier answer had it so
    BEST_STACK = auto()  # the torch that the stack alone would get
    NOT_SUNK = auto()  # an asked package has not fallen to an old release for another's sake
    KEPT_STACK = auto()  # a part of the previous lock's stack
    NEWCOMER = auto()  # a newly asked package is not long outdated
    OF_ITS_TIME = auto()  # a fast-moving package is as old as the project, or as its pins
    NOTED = auto()  # a package is what the authors' notes say
    PREBUILT = auto()  # an extension has a prebuilt wheel
    WHEEL = auto()  # a package that publishes wheels is not compiled
    KEPT_PYTHON = auto()
    DOUBT = auto()  # this, the next two and FATAL are the severities of the table's rules
    PRECAUTION = auto()
    PARTIAL = auto()
    CODE = auto()  # a package has the names that the project uses
    FATAL = auto()
    FIX = auto()  # what `dsenv fix` found, and the packages that the project imports
    NEEDED = auto()  # it cannot yield, and `--accept` does not get past it


# A preference is kept only if it is worth what it costs the asked packages.
_PREFERENCES = (
    Strength.AFRESH,
    Strength.BEST_STACK,
    Strength.NOT_SUNK,
    Strength.NEWCOMER,
    Strength.PREBUILT,
    Strength.DOUBT,
)
# Every Python and both of torch's indexes are tried before one of these yields.
_WORTH_ANOTHER_PYTHON = (Strength.WHEEL, Strength.FATAL, Strength.FIX, Strength.NEEDED)


@dataclass(frozen=True, kw_only=True)
class Fact:
    strength: Strength
    rank: int = 0  # among facts of one strength, a lower rank is stronger

    @property
    def weight(self) -> tuple[Strength, int, str]:
        return self.strength, -self.rank, ""

    @property
    def is_preference(self) -> bool:
        return self.strength in _PREFERENCES

    @property
    def is_worth_another_python(self) -> bool:
        return self.strength in _WORTH_ANOTHER_PYTHON


@dataclass(frozen=True, kw_only=True)
class Fault(Fact):
    """Something that does not work. Where it has to yield, it stands in the lock, or the lock is refused."""

    rule: str  # what `--accept` and the lock call it
    packages: tuple[str, ...]  # those at odds
    reason: str
    wrong_results: bool = False
    is_told_bare: bool = False  # its reason names the packages itself

    @property
    def weight(self) -> tuple[Strength, int, str]:
        """No two faults weigh the same. Of two that exclude each other, each solve would else mend the other."""
        return self.strength, -self.rank, self.rule

    def is_among(self, accepted: tuple[str, ...]) -> bool:
        return self.rule in accepted and self.strength != Strength.NEEDED

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Party:
    """Some releases of a package. Those of torch are builds, such as 2.6.0+cu124."""

    name: str
    releases: frozenset[Version]
    is_given: bool  # the user's pins leave no way round them
    has_wheel: bool

    def is_in(self, versions: Versions) -> bool:
        return versions.get(self.name) in self.releases


@dataclass(frozen=True)
class Case:
    """Parties that may not all be installed together."""

    parties: tuple[Party, ...]
    reason: str
    cause: Cause = "rule"
    by_torch: Mapping[Version, str] = field(default_factory=dict, compare=False)  # the reason beside each build

    def reason_beside(self, torch: Version) -> str:
        return self.by_torch.get(torch, self.reason)

    def is_met_by(self, versions: Versions) -> bool:
        return all(party.is_in(versions) for party in self.parties)

    @property
    def open_parties(self) -> list[Party]:
        return [party for party in self.parties if not party.is_given]

    @property
    def is_of_stack(self) -> bool:
        """Whether nothing but torch and DeepSpeed can give way."""
        return all(party.name in PACKAGE_PARTS for party in self.open_parties)


@dataclass(frozen=True, kw_only=True)
class Clash(Fault):
    """The first case is the one that was met. The others are the same fault in other releases."""

    cases: tuple[Case, ...]


@dataclass(frozen=True, kw_only=True)
class Undeclared(Fault):
    """One release of a package needs another package, and does not say so."""

    release: Version
    requirement: str


@dataclass(frozen=True, kw_only=True)
class Limit(Fault):
    """A range for one package, or for Python, that is none of the user's and so may yield."""

    added: Added


@dataclass(frozen=True, kw_only=True)
class Fix(Fact):
    added: Added

    def __str__(self) -> str:
        return self.added.requirement


@dataclass(frozen=True, kw_only=True)
class Floor(Fact):
    """The package is newer than `above`, and is resolved before the others."""

    package: str
    above: Version
    is_for_wheel: bool = False  # it fell so that another package need not be compiled

    @property
    def is_worth_another_python(self) -> bool:
        return self.is_for_wheel

    def __str__(self) -> str:
        return f"{self.package}>{self.above}"


@dataclass(frozen=True, kw_only=True)
class Afresh(Fact):
    """The asked packages and the stack's keep their releases, and all others are picked anew."""

    pins: tuple[str, ...]

    def __str__(self) -> str:
        return "the newest of the packages that nobody asked for"


@dataclass(frozen=True, kw_only=True)
class WheelOnly(Fact):
    package: str

    def __str__(self) -> str:
        return f"a wheel of {self.package}"


@dataclass(frozen=True, kw_only=True)
class OfStack(Fact):
    """The stack passes the check, or suits the extension."""

    name: str
    check: StackCheck | None = field(default=None, compare=False)
    extension: WantedExtension | None = field(default=None, compare=False)
    wheel_of: str = ""  # a package that is to come as the wheel which such a stack can have

    def __str__(self) -> str:
        return self.name


def rule_name(*words: str) -> str:
    """Return the name of a fault that no rule of the table has."""
    return re.sub(r"[^\w.]+", "-", " ".join(words))
