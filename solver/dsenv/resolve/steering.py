"""Add requirements to a request until its packages work together, as far as the user's pins allow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.requirements import name_with_extras, parse_requirement
from dsenv.resolve.inspect.binaries import Binaries
from dsenv.resolve.mismatches import Mismatch, MismatchFinder, versions_of
from dsenv.resolve.stack_fit import Fit, StackFitter
from dsenv.resolve.stack_packages import StackPackages
from dsenv.resolve.uv.releases import list_releases
from dsenv.stack.model import Added
from dsenv.stack.problem import Problem
from dsenv.table.conditions import is_within
from dsenv.util.log import log

_MOST_TRIALS = 60
_MOST_NEAR_RELEASES = 3


@dataclass(frozen=True)
class State:
    fit: Fit
    mismatches: list[Mismatch]
    accepted: list[Mismatch]  # nothing is done about these

    @property
    def keys(self) -> set[str]:
        return {mismatch.key for mismatch in self.mismatches}

    @property
    def badness(self) -> tuple[int, int, int]:
        fatal = sum(mismatch.is_fatal for mismatch in self.mismatches)
        certain = sum(not mismatch.precaution for mismatch in self.mismatches)
        return fatal, certain, len(self.mismatches)


class Steering:
    def __init__(self, problem: Problem, packages: StackPackages) -> None:
        """`problem` is the user's own, with nothing added but what `dsenv fix` found."""
        self.problem = problem
        self.packages = packages
        self._tried: dict[frozenset[Added], State | None] = {}

    def steer(self, fit: Fit) -> State:
        """Return the fit with the fewest mismatches that can be reached from `fit`."""
        return self._without_needless(self._settle(self._state(fit), set()))

    def _state(self, fit: Fit) -> State:
        resolver = self.packages.resolver
        from_conda = self.packages.from_conda(fit.problem, fit.answer)
        found = [*MismatchFinder(resolver, fit, from_conda).find(), *Binaries(resolver, fit, from_conda).mismatches()]
        found.sort(key=lambda mismatch: mismatch.precaution)
        accepted = [mismatch for mismatch in found if mismatch.rule in self.problem.request.accept]
        return State(fit, [mismatch for mismatch in found if mismatch not in accepted], accepted)

    def _settle(self, state: State, given_up: set[str]) -> State:
        """Mend the first mismatch, and then the rest. A remedy is undone if it brings one that cannot be mended."""
        mismatch = next((one for one in state.mismatches if one.key not in given_up), None)
        if mismatch is None:
            return state
        outcomes = []
        for trial in self._trials(state, mismatch):
            outcome = self._settle(trial, given_up)
            if outcome.keys <= state.keys - {mismatch.key}:
                return outcome
            outcomes.append(outcome)
        unmended = self._settle(state, given_up | {mismatch.key})
        return min([unmended, *outcomes], key=lambda outcome: outcome.badness)

    def _trials(self, state: State, mismatch: Mismatch) -> list[State]:
        """Return the state after each remedy that can be had. The one that takes fewest packages back is first."""
        limits = state.fit.problem.request.limits
        trials = []
        for remedy in mismatch.remedies():
            wanted = parse_requirement(remedy.requirement)
            pins = [limit for limit in limits if limit.name == wanted.name and not limit.marker]
            is_pinned = any(pin.url or pin.specifier.is_disjoint(wanted.specifier) for pin in pins)
            if is_pinned or remedy in state.fit.problem.added:
                continue
            log.debug("decided: try %s, as %s", remedy.requirement, remedy.reason)
            trial = self._try((*state.fit.problem.added, remedy), state.fit)
            if trial and not (mismatch.is_doubtful and _older_asked(state.fit, trial.fit) - {*mismatch.packages}):
                trials.append(trial)
        return sorted(trials, key=lambda trial: _downgrades(state.fit, trial.fit))

    def _try(self, added: tuple[Added, ...], near: Fit, *, keep_stack: bool = True) -> State | None:
        key = frozenset(added)
        if key not in self._tried and len(self._tried) < _MOST_TRIALS:
            problem = self.problem.with_added(one for one in added if one not in self.problem.added)
            fit = StackFitter(problem, self.packages).fit_near(near, keep_stack=keep_stack)
            self._tried[key] = self._state(fit) if fit else None
        return self._tried.get(key)

    def _without_needless(self, state: State) -> State:
        """Drop each added requirement that a later one has made needless."""
        for added in state.fit.problem.added[len(self.problem.added) : -1]:
            fewer = tuple(one for one in state.fit.problem.added if one != added)
            trial = self._try(fewer, state.fit, keep_stack=False)
            if trial and trial.keys <= state.keys:
                state = trial
        return state

    def warning(self, fit: Fit, mismatch: Mismatch) -> str:
        text = f"{described(fit, mismatch)}."
        if mismatch.is_notice:
            return text
        if nearest := list(self.nearest_that_work(fit, mismatch)):
            return f"{text} Your pins keep them so. The nearest that works is {' or '.join(nearest)}."
        return f"{text} No change that your requirements allow mends that."

    def nearest_that_work(self, fit: Fit, mismatch: Mismatch) -> Iterator[str]:
        """Yield a pin for each package that the user could move alone. Each is tried in place of their own."""
        pinned = {limit.name for limit in self.problem.request.limits if limit.specifier}
        for wanted in (parse_requirement(remedy.requirement) for remedy in mismatch.remedies()):
            if wanted.name not in pinned:
                continue
            for version in self._nearest_releases(fit, wanted.name, wanted.specifier):
                trial = StackFitter(_repinned(self.problem, wanted.name, version), self.packages).fit_near(fit)
                left = self._state(trial).mismatches if trial else [mismatch]
                if not any(one.key == mismatch.key or (one.is_fatal and wanted.name in one.packages) for one in left):
                    yield f"{wanted.name}=={version}"
                    break

    def _nearest_releases(self, fit: Fit, name: str, wanted: SpecifierSet) -> list[Version]:
        current = versions_of(fit)[name]
        releases = list_releases(self.packages.resolver.indexes, fit.problem, name, fit.answer["python"].version)
        allowed = [release.version for release in releases if is_within(release.version, wanted)]
        newer = [version for version in allowed if version > current]
        older = [version for version in reversed(allowed) if version < current]
        return (newer or older)[:_MOST_NEAR_RELEASES]


def described(fit: Fit, mismatch: Mismatch) -> str:
    """Say what is wrong, with the versions."""
    if mismatch.is_notice:
        return mismatch.reason
    versions = versions_of(fit)
    names = " and ".join(f"{name} {versions.get(name, '')}".rstrip() for name in mismatch.packages)
    if mismatch.wrong_results:
        verdict = "will train wrongly" if mismatch.is_fatal else "may train wrongly"
    elif mismatch.is_fatal:
        verdict = "cannot work together" if len(mismatch.packages) > 1 else "cannot work"
    elif len(mismatch.packages) > 1:
        verdict = "work together only in part" if mismatch.precaution else "may not work together"
    else:
        verdict = "may not work"
    return f"{names} {verdict}: {mismatch.reason}"


def _downgrades(before: Fit, after: Fit) -> tuple[int, int]:
    """Count the packages that became older: those that were asked for, and all."""
    return len(_older_asked(before, after)), len(older_packages(before, after))


def older_packages(before: Fit, after: Fit) -> set[str]:
    old, new = versions_of(before), versions_of(after)
    return {name for name in old.keys() & new.keys() if new[name] < old[name]}


def _older_asked(before: Fit, after: Fit) -> set[str]:
    return older_packages(before, after) & {wanted.name for wanted in before.problem.request.wanted}


def _repinned(problem: Problem, name: str, version: Version) -> Problem:
    """Return the problem with this version in place of whatever the user said about `name`."""

    def repin(texts: tuple[str, ...]) -> tuple[str, ...]:
        pairs = zip(texts, map(parse_requirement, texts), strict=True)
        return tuple(f"{name_with_extras(one)}=={version}" if one.name == name else text for text, one in pairs)

    request = problem.request
    request = replace(request, requirements=repin(request.requirements), constraints=repin(request.constraints))
    return Problem.of(problem.table, problem.target, request)
