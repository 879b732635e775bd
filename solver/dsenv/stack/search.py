"""Find the most preferred rows that pass every check, with resolvelib.

Parts are pinned in a fixed order, and a candidate carries the rows chosen before it. That keeps the graph acyclic,
and lets a check concern three parts at once, which a plain dependency cannot.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import resolvelib

from dsenv.table.rules import Binding


@dataclass(frozen=True)
class Fact:
    """Something that the user or their machine brings, as a refusal names it."""

    kind: str  # a party such as "driver" or "torch", or "package", "op" or "option"
    label: str


@dataclass(frozen=True, eq=False)
class Check:
    """A rule with its machine fact filled in, or one of the user's pins."""

    name: str
    parts: frozenset[str]
    holds: Callable[[Binding], bool]
    explain: Callable[[Binding], str] | None = None  # a pin explains itself
    fact: Fact | None = None


Pools = Mapping[str, Sequence[Any]]
# Puts a part's rows in the order of preference, given the rows chosen so far.
Rank = Callable[[str, Sequence[Any], Binding], Sequence[Any]]
_Chosen = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class _Need:
    part: str
    checks: tuple[Check, ...]
    chosen: _Chosen

    def allows(self, row: Any) -> bool:
        binding = {**dict(self.chosen), self.part: row}
        return all(check.holds(binding) for check in self.checks)


class _Provider(resolvelib.AbstractProvider[_Need, _Chosen, str]):
    def __init__(self, pools: Pools, checks: Iterable[Check], rank: Rank) -> None:
        self.pools, self.rank = pools, rank
        self.order = list(pools)
        # A check is asked of its last part, by the part before that one.
        self.asked: dict[tuple[str, str], list[Check]] = defaultdict(list)
        for check in checks:
            *_, asker, last = sorted(check.parts, key=self.order.index)
            self.asked[asker, last].append(check)

    def identify(self, requirement_or_candidate: _Need | _Chosen) -> str:
        thing = requirement_or_candidate
        return thing.part if isinstance(thing, _Need) else thing[-1][0]

    def get_preference(self, identifier: str, *_: Any, **__: Any) -> int:
        return self.order.index(identifier)

    def find_matches(
        self,
        identifier: str,
        requirements: Mapping[str, Iterator[_Need]],
        incompatibilities: Mapping[str, Iterator[_Chosen]],
    ) -> Callable[[], Iterator[_Chosen]]:
        needs, failed = list(requirements[identifier]), set(incompatibilities[identifier])
        chosen = max((need.chosen for need in needs), key=len)
        rows = self.rank(identifier, self.pools[identifier], dict(chosen))
        candidates = ((*chosen, (identifier, row)) for row in rows if all(need.allows(row) for need in needs))
        return lambda: (candidate for candidate in candidates if candidate not in failed)

    def is_satisfied_by(self, requirement: _Need, candidate: _Chosen) -> bool:
        return requirement.allows(candidate[-1][1])

    def get_dependencies(self, candidate: _Chosen) -> list[_Need]:
        part = self.identify(candidate)
        later = self.order[self.order.index(part) + 1 :]
        return [_Need(other, tuple(self.asked[part, other]), candidate) for other in later]


def _narrowed(pools: Pools, checks: Sequence[Check]) -> dict[str, Sequence[Any]]:
    """Drop rows that fail on their own, or beside every row of another later part.

    The search would otherwise find the same dead end again under every torch and DeepSpeed.
    """
    left = dict(pools)
    first = next(iter(pools))
    for check in sorted(checks, key=lambda check: len(check.parts)):
        if len(check.parts) == 1:
            (part,) = check.parts
            left[part] = [row for row in left[part] if check.holds({part: row})]
        elif len(check.parts) == 2 and first not in check.parts:
            early, late = (part for part in pools if part in check.parts)
            left[early] = [
                row for row in left[early] if any(check.holds({early: row, late: mate}) for mate in left[late])
            ]
    return left


def search(pools: Pools, checks: Sequence[Check], rank: Rank) -> Binding | None:
    """One row for each part in `pools`; earlier parts get their preference first. None if nothing fits."""
    left = _narrowed(pools, checks)
    if not all(left.values()):
        return None
    provider = _Provider(left, (check for check in checks if len(check.parts) > 1), rank)
    resolver = resolvelib.Resolver(provider, resolvelib.BaseReporter())
    try:
        result = resolver.resolve([_Need(provider.order[0], (), ())], max_rounds=1_000_000)
    except resolvelib.ResolutionImpossible:
        return None
    return dict(result.mapping[provider.order[-1]])
