"""Find the most preferred rows that pass every check, with resolvelib.

Parts are picked in a fixed order, and each of resolvelib's candidates carries the rows that were picked before it. That
keeps the graph acyclic, and lets a check concern three parts at once, which a plain dependency cannot.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import resolvelib

from dsenv.model.parts import Part
from dsenv.stack.check import StackCheck
from dsenv.table.combination import Combination, combine
from dsenv.table.rows import Row

# The rows that each part may be, most preferred first.
Options = Mapping[Part, Sequence[Row]]
# Puts a part's rows in the order of preference, given the rows that were picked so far.
Ranking = Callable[[Part, Sequence[Row], Combination], Sequence[Row]]
_Picked = tuple[tuple[Part, Row], ...]  # resolvelib's candidate: the last pair is its own


def search(options: Options, checks: Sequence[StackCheck], ranking: Ranking) -> Combination | None:
    """Return one row for each part in `options`, or None if nothing fits. Earlier parts get their preference first."""
    viable = _without_dead_ends(options, checks)
    if not all(viable.values()):
        return None
    provider = _Provider(viable, [check for check in checks if len(check.parts) > 1], ranking)
    resolver = resolvelib.Resolver(provider, resolvelib.BaseReporter())
    first, *_, last = viable
    try:
        result = resolver.resolve([_Need(first, (), ())], max_rounds=1_000_000)
    except resolvelib.ResolutionImpossible:
        return None
    return combine(result.mapping[last])


def _without_dead_ends(options: Options, checks: Sequence[StackCheck]) -> Options:
    """Drop the rows that fail on their own, or beside every row of a later part.

    The search would otherwise find the same dead end again under every torch and DeepSpeed.
    """
    viable = dict(options)
    first = next(iter(options))
    for check in sorted(checks, key=lambda check: len(check.parts)):
        if len(check.parts) == 1:
            (part,) = check.parts
            viable[part] = [row for row in viable[part] if check.holds(combine([(part, row)]))]
        elif len(check.parts) == 2 and first not in check.parts:
            early, late = (part for part in options if part in check.parts)
            viable[early] = [row for row in viable[early] if _has_partner(check, early, row, late, viable[late])]
    return viable


def _has_partner(check: StackCheck, part: Part, row: Row, other_part: Part, others: Sequence[Row]) -> bool:
    return any(check.holds(combine([(part, row), (other_part, other)])) for other in others)


@dataclass(frozen=True)
class _Need:
    """resolvelib's requirement: a row for `part` that passes `checks` beside the rows that were picked."""

    part: Part
    checks: tuple[StackCheck, ...]
    picked: _Picked

    def allows(self, row: Row) -> bool:
        combination = combine((*self.picked, (self.part, row)))
        return all(check.holds(combination) for check in self.checks)


class _Provider(resolvelib.AbstractProvider[_Need, _Picked, Part]):
    def __init__(self, options: Options, checks: Iterable[StackCheck], ranking: Ranking) -> None:
        self.options = options
        self.ranking = ranking
        self.order = list(options)
        # A check is a dependency from its last part but one to its last part.
        self.checks_between: dict[tuple[Part, Part], list[StackCheck]] = defaultdict(list)
        for check in checks:
            *_, dependent, last = sorted(check.parts, key=self.order.index)
            self.checks_between[dependent, last].append(check)

    def identify(self, requirement_or_candidate: _Need | _Picked) -> Part:
        if isinstance(requirement_or_candidate, _Need):
            return requirement_or_candidate.part
        part, _ = requirement_or_candidate[-1]
        return part

    def get_preference(self, identifier: Part, *_: Any, **__: Any) -> int:
        return self.order.index(identifier)

    def find_matches(
        self,
        identifier: Part,
        requirements: Mapping[Part, Iterator[_Need]],
        incompatibilities: Mapping[Part, Iterator[_Picked]],
    ) -> Callable[[], Iterator[_Picked]]:
        needs = list(requirements[identifier])
        failed = set(incompatibilities[identifier])
        picked = max((need.picked for need in needs), key=len)
        rows = self.ranking(identifier, self.options[identifier], combine(picked))

        def matches() -> Iterator[_Picked]:
            for row in rows:
                candidate = (*picked, (identifier, row))
                if candidate not in failed and all(need.allows(row) for need in needs):
                    yield candidate

        return matches

    def is_satisfied_by(self, requirement: _Need, candidate: _Picked) -> bool:
        _, row = candidate[-1]
        return requirement.allows(row)

    def get_dependencies(self, candidate: _Picked) -> list[_Need]:
        part = self.identify(candidate)
        later = self.order[self.order.index(part) + 1 :]
        return [_Need(other, tuple(self.checks_between[part, other]), candidate) for other in later]
