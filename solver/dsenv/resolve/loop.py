"""The resolver's loop: ask uv, look into its answer, and ask again with what that taught, until nothing is new."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dsenv.resolve.answer import Answer
from dsenv.resolve.ask import Asker
from dsenv.resolve.facts import Afresh, Fact, Fault, Fix, Strength
from dsenv.resolve.inspect.code import undeclared_packages
from dsenv.resolve.inspect.compiled import needs_of_compiled, wheels_in_place_of_builds
from dsenv.resolve.inspect.faults import faults_of
from dsenv.resolve.of_its_time import broken_limits
from dsenv.resolve.preferences import is_worth_its_cost, unmet_preferences
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.refusal import why_need_fails, why_nothing_fits
from dsenv.resolve.rules import broken_caps
from dsenv.stack.model import Added
from dsenv.util.log import log


@dataclass(frozen=True)
class Settled:
    answer: Answer
    held: dict[Fact, Answer]  # the facts that it obeys, each with the answer that taught it
    faults: list[Fault]  # those that had to yield, or that the user accepts


class Loop:
    def __init__(self, asker: Asker, fixes: tuple[Added, ...] = (), previous: PreviousPins | None = None) -> None:
        self.asker = asker
        self.previous = previous
        self.fixes = [Fix(strength=Strength.FIX, rank=rank, added=fix) for rank, fix in enumerate(fixes)]
        self.kept = previous.facts(asker.problem) if previous else []

    def first_answer(self) -> tuple[Answer, list[Fact]]:
        """Return an answer with the fixes and the previous stack if they all fit, and else one with none of them."""
        for facts in ([*self.fixes, *self.kept], []):
            if answer := self.asker.ask(facts, widely=True):
                return answer, facts
        raise why_nothing_fits(self.asker)

    def run(self) -> Settled:
        first, facts = self.first_answer()
        answer, held = first, dict.fromkeys(facts, first)
        yielded: set[Fact] = set()
        while broken := self._new_facts(answer, first, held, yielded):
            fact = broken[0]
            asker = self.asker if isinstance(fact, Afresh) else self.asker.leaning_to(answer)
            for facts, widely in _attempts(list(held), broken):
                trial = asker.ask(facts, near=answer, widely=widely)
                if trial and is_worth_its_cost(fact, answer, trial):
                    if not held.keys() <= set(facts):  # what yielded to a dropped fact gets another chance
                        yielded = {other for other in yielded if other.weight >= fact.weight}
                    answer, held = trial, {other: held.get(other, answer) for other in facts}
                    break
            else:
                if fact.strength == Strength.NEEDED:
                    raise why_need_fails(self.asker, fact, list(held), answer)
                log.debug("decided: this has to yield: %s", fact)
                yielded.add(fact)
        return Settled(answer, held, [*faults_of(answer), *broken_limits(answer, self.previous)])

    def _new_facts(self, answer: Answer, first: Answer, held: dict[Fact, Answer], yielded: set[Fact]) -> list[Fact]:
        """Return the undecided facts that the answer goes against. Those that are no preferences lead, by strength."""
        accepted = self.asker.problem.request.accept
        for facts in self._inspections(answer, first, held, yielded):
            new = [fact for fact in facts if fact not in held and fact not in yielded]
            new = [fact for fact in new if fact.strength > Strength.NOTICE]
            new = [fact for fact in new if not (isinstance(fact, Fault) and fact.is_among(accepted))]
            if new:
                return sorted(new, key=lambda fact: (not fact.is_preference, fact.weight), reverse=True)
        return []

    def _inspections(
        self, answer: Answer, first: Answer, held: dict[Fact, Answer], yielded: set[Fact]
    ) -> Iterator[list[Fact]]:
        """Yield what each look at the answer finds. An earlier one may change it so much that the others are wasted."""
        lost = [fact for fact in self.kept if fact.check and not fact.check.holds(answer.stack)]
        yield [*self.fixes, *lost, *undeclared_packages(answer)]
        yield list(broken_limits(answer, self.previous, yielded))
        yield [*needs_of_compiled(answer), *wheels_in_place_of_builds(answer, self.previous)]
        yield [*broken_caps(answer), *faults_of(answer)]
        yield list(unmet_preferences(answer, first, held, self.previous))


def _attempts(held: list[Fact], broken: list[Fact]) -> Iterator[tuple[list[Fact], bool]]:
    """Yield the sets of facts to try for the first of `broken`, each with whether to try every Python for it."""
    fact = broken[0]
    log.debug("decided: try to have this hold: %s", fact)
    # A weaker preference was judged without this fact, so it is judged again.
    firm = [other for other in held if not other.is_preference or other.weight >= fact.weight]
    together = [other for other in broken if not other.is_preference]
    if len(together) > 1:
        yield [*firm, *together], False
    yield [*firm, fact], fact.is_worth_another_python
    stronger = [other for other in held if other.weight >= fact.weight]
    if stronger != firm:
        yield [*stronger, fact], fact.is_worth_another_python
