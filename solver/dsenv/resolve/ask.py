"""Get an answer that obeys some facts: uv picks the packages, and resolvelib the stack around them.

uv resolves for one Python and one build of each torch release, so those are tried in turn.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from dsenv.errors import NoFitError
from dsenv.fetch.conda.channels import CONDA_CONFLICT
from dsenv.model.parts import PACKAGE_PARTS, Part
from dsenv.model.request import PYPI
from dsenv.model.requirements import without_local
from dsenv.resolve.answer import Answer, versions_in
from dsenv.resolve.facts import Case, Clash, Fact, Fix, Limit, OfStack, Strength
from dsenv.resolve.query import Queries
from dsenv.resolve.uv.output import NO_METADATA, PYPI_CONFLICT
from dsenv.resolve.uv.resolution import Resolution
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.check import StackCheck
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.table.conditions import Versions
from dsenv.table.rows import Series
from dsenv.util.log import log

_MAY_DEPEND_ON_PYTHON = (PYPI_CONFLICT, NO_METADATA, CONDA_CONFLICT)


@dataclass(frozen=True)
class DeadEnd:
    """There was no answer on this Python with these facts, so there is none with more."""

    python: Series
    has_all_torches: bool
    facts: frozenset[Fact]
    error: NoFitError


@dataclass(frozen=True)
class Asker:
    problem: Problem
    resolver: PypiResolver
    queries: Queries
    for_plan: bool  # a plan does not ask the PyTorch index. PyPI's torch of the same release needs the same packages.
    is_quick: bool = False  # it is one of many trials, so few Pythons are tried, and a failure is not explained
    failures: list[DeadEnd] = field(default_factory=list)

    def ask(self, facts: Sequence[Fact], *, near: Answer | None = None, widely: bool = False) -> Answer | None:
        """Return None if the facts cannot all hold. Unless `widely`, only the likeliest Pythons are tried."""
        problem = with_facts(self.problem, facts)
        usual = problem.usual_torches
        choices = [problem]
        if len(usual) < len(problem.torches):
            is_beyond = widely or (near is not None and near.stack["torch"] not in usual)
            choices = [problem.among("torch", usual), *(choices if is_beyond else ())]
        for choice in choices:
            for python in self._pythons(choice, facts, near, widely and not self.is_quick):
                key = (python, choice is problem)
                if any(
                    (dead_end.python, dead_end.has_all_torches) == key and dead_end.facts <= set(facts)
                    for dead_end in self.failures
                ):
                    continue
                try:
                    return self._answer(
                        choice.among("python", [python]), facts, near, may_go_straight=choice is choices[0]
                    )
                except NoFitError as error:
                    if error.code not in _MAY_DEPEND_ON_PYTHON:
                        raise
                    log.debug("decided: nothing fits on Python %s. %s", python, error.message)
                    self.failures.append(DeadEnd(*key, frozenset(facts), error))
        return None

    def leaning_to(self, answer: Answer) -> Asker:
        """Return an asker that keeps the answer's indirect packages where they fit.

        After some conflicts uv settles an asked package last. Beside the newest of all the others, it would sink.
        """
        indirect = answer.wheels.keys() - answer.asked - set(self.resolver.indexes.stack_packages)
        versions = {name: answer.resolution[name].version for name in sorted(indirect)}
        return replace(self, queries=replace(self.queries, prefer={**versions, **self.queries.prefer}))

    def _pythons(self, problem: Problem, facts: Sequence[Fact], near: Answer | None, widely: bool) -> Iterator[Series]:
        """Yield the Pythons that some stack has, the likeliest first."""
        best = _beside(problem, facts, near.versions if near else {}).best_answer() or problem.best_answer()
        likely = [stack["python"] for stack in (best, near and near.stack) if stack]
        for python in dict.fromkeys((*likely, *problem.pythons) if widely else likely):
            if problem.among("python", [python]).any_answer():
                yield python

    def _answer(self, problem: Problem, facts: Sequence[Fact], near: Answer | None, *, may_go_straight: bool) -> Answer:
        """Let uv pick torch's release. If its answer does not suit that release's build, ask again for that build."""
        best = problem.best_answer()
        assert best
        is_decided = len(problem.fitting_rows("torch")) == 1 or problem.request.is_only_stack
        if is_decided and may_go_straight:
            return self._for_build(problem, best, facts)
        at_near = problem.at_release("torch", near.stack["torch"].release).best_answer() if near else None
        guess = at_near or best
        resolution = self.resolver.resolve(self.queries.whole(problem, guess, facts, from_its_index=False))
        versions = versions_in(resolution, problem)
        at_release = problem.at_release("torch", versions["torch"])
        stack = _beside(at_release, facts, versions).best_answer() or at_release.best_answer() or best
        is_final = (
            stack["torch"].release == versions["torch"]
            and not self._is_from_its_index(stack)
            and self.queries.of_users_lines(problem, stack) == self.queries.of_users_lines(problem, guess)
        )
        if is_final and (answer := self._around(problem, stack, resolution, facts)):
            return answer
        try:
            return self._for_build(problem, stack, facts)
        except NoFitError as error:
            others = problem.among("torch", [row for row in problem.torches if row is not stack["torch"]])
            if error.code != PYPI_CONFLICT or not others.any_answer():
                raise
        return self._answer(others, facts, near, may_go_straight=False)

    def _for_build(self, problem: Problem, stack: Combination, facts: Sequence[Fact]) -> Answer:
        """Return the answer with exactly the stack's torch."""
        resolution: Resolution = {}
        request = problem.request
        if not (self.for_plan and request.is_only_stack and not request.conda and not problem.project.uses):
            pinned = problem.among("torch", [stack["torch"]])
            query = self.queries.whole(pinned, stack, facts, from_its_index=self._is_from_its_index(stack))
            resolution = self.resolver.resolve(query)
        answer = self._around(problem, stack, resolution, facts)
        if answer is None:
            raise NoFitError(PYPI_CONFLICT, f"No DeepSpeed fits both torch {stack['torch']} and your other packages.")
        return answer

    def _is_from_its_index(self, stack: Combination) -> bool:
        return stack["torch"].index != PYPI and not self.for_plan

    def _around(
        self, problem: Problem, near: Combination, resolution: Resolution, facts: Sequence[Fact]
    ) -> Answer | None:
        """Return the answer with uv's DeepSpeed and the torch of `near`, if there is such a stack."""
        versions = versions_in(resolution, problem)
        problem = _beside(problem, facts, versions)
        narrowed = problem.among("torch", [near["torch"]])
        if "deepspeed" in resolution and resolution["deepspeed"].file:
            narrowed = narrowed.at_release("deepspeed", without_local(versions["deepspeed"]))
        stack = narrowed.best_answer()
        if stack is None:
            return None
        binding = with_facts(self.problem, [fact for fact in facts if fact.strength >= Strength.FIX])
        from_conda = self.queries.from_conda(binding, stack)
        return Answer(self.resolver, binding, stack, resolution, problem.best_answer() or stack, from_conda)


def with_facts(problem: Problem, facts: Iterable[Fact]) -> Problem:
    """Return the problem with the fixes, and with the checks of all facts that only the stack can meet."""
    for fact in facts:
        match fact:
            case Fix():
                problem = problem.with_added([fact.added])
            case Limit():
                problem = problem.adding(*problem.checks_of(fact.added))
            case OfStack(extension=extension) if extension:
                problem = problem.with_extension(extension)
            case OfStack(check=check) if check:
                problem = problem.adding(check)
            case Clash():
                problem = problem.adding(*(_check(case) for case in fact.cases if case.is_of_stack))
    return problem


def _beside(problem: Problem, facts: Iterable[Fact], versions: Versions) -> Problem:
    """Return the problem with the checks that the facts give, where the other packages have these versions."""
    cases = [case for fact in facts if isinstance(fact, Clash) for case in fact.cases]
    for case in cases:
        others = [party for party in case.open_parties if party.name not in PACKAGE_PARTS]
        if 0 < len(others) < len(case.open_parties) and all(party.is_in(versions) for party in others):
            problem = problem.adding(_check(case))
    return problem


def _check(case: Case) -> StackCheck:
    """Return the check that torch and DeepSpeed are not both among the case's releases."""
    releases = {party.name: party.releases for party in case.parties}
    parts: list[Part] = [part for part in PACKAGE_PARTS if part in releases]
    return StackCheck(
        name=case.reason,
        parts=frozenset(parts or ["torch"]),
        holds=lambda stack: not all(stack[part].version in releases[part] for part in parts),
        explain=lambda _: case.reason,
    )
