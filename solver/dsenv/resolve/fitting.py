"""Find the stack and the packages together: around the compiled packages, the fixes and the package rules."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.lock.faults import KNOWN_FAULT
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.resolve.inspect.compiled import NO_BINARY, prebuilt_checks, with_compiled_packages
from dsenv.resolve.mismatches import Mismatch
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.stack_fit import Fit, StackFitter
from dsenv.resolve.stack_packages import StackPackages
from dsenv.resolve.steering import State, Steering, described, older_packages
from dsenv.resolve.uv.releases import list_releases
from dsenv.stack.check import Check
from dsenv.stack.model import Added, Fixes
from dsenv.stack.problem import Problem
from dsenv.util.log import log
from dsenv.util.text import bullet_list

_LONG_OUTDATED_DAYS = 180


@dataclass(frozen=True)
class _Outcome:
    problem: Problem  # with the checks for its compiled packages, and without fixes and remedies
    steering: Steering
    state: State
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Fitter:
    packages: StackPackages
    previous: PreviousPins | None
    fixes: Fixes

    def fit(self, problem: Problem, warn: Callable[[str], None]) -> Fit:
        """Return the best fit with its faults, and warn of those. Refuse one that is known not to work."""
        outcome = self._with_prebuilt_wheels(self._settle(problem))
        fit, mismatches = outcome.state.fit, outcome.state.mismatches
        skipped = problem.request.skipped_imports
        if fatal := [one for one in mismatches if one.is_fatal and skipped.isdisjoint(one.packages)]:
            raise _refusal(outcome, fatal)
        for warning in (*outcome.warnings, *(outcome.steering.warning(fit, one) for one in mismatches)):
            warn(warning)
        for accepted in outcome.state.accepted:
            warn(f"{described(fit, accepted)}. You accept that.")
        faults = {one.rule: described(fit, one) for one in (*mismatches, *outcome.state.accepted)}
        return replace(fit, faults=tuple(sorted(faults.items())))

    def _settle(self, problem: Problem) -> _Outcome:
        """Fit and steer. A compiled package that turns up on the way brings its checks, and the search starts again."""
        while True:
            warnings: list[str] = []
            with_fixes, fit = self._fit_with_fixes(problem, warnings.append)
            widened = with_compiled_packages(problem, fit, self.packages.resolver)
            if widened is problem:
                steering = Steering(with_fixes, self.packages)
                state = steering.steer(fit)
                widened = with_compiled_packages(problem, state.fit, self.packages.resolver)
                if widened is problem:
                    return _Outcome(problem, steering, state, tuple(warnings))
            problem = widened

    def _fit_with_fixes(self, unfixed: Problem, warn: Callable[[str], None]) -> tuple[Problem, Fit]:
        """Return the problem with those fixes added that the user's requirements still allow, and its fit."""

        def fit_with(fixes: Sequence[Added]) -> tuple[Problem, Fit]:
            problem = unfixed.with_added(fixes)
            fitter = StackFitter(problem, self.packages)
            previous = self.previous.stack(problem) if self.previous else None
            if self.fixes.must_fit:
                return problem, fitter.fit_quickly(previous)
            fit = fitter.fit(previous)
            if previous and fit.answer == previous and (stale := self._new_and_long_outdated(fit)):
                log.debug("decided: see whether another stack spares %s an old release", ", ".join(stale))
                with contextlib.suppress(NoFitError):
                    free = StackFitter(problem, self._without_stack_pins(problem)).fit()
                    fit = free if older_packages(free, fit) & set(stale) else fit
            return problem, fit

        if self.fixes.must_fit or not self.fixes.added:
            return fit_with(self.fixes.added)
        with contextlib.suppress(NoFitError):
            return fit_with(self.fixes.added)
        problem, fit = fit_with(())
        for fix in self.fixes.added:
            try:
                problem, fit = fit_with((*problem.added, fix))
            except NoFitError:
                warn(f"{fix.requirement}, which `dsenv fix` found, no longer fits your requirements, and is dropped.")
        return problem, fit

    def _new_and_long_outdated(self, fit: Fit) -> list[str]:
        """Return the newly asked packages whose release is far behind their newest. The kept stack may be the cause."""
        assert self.previous
        known = {package.name for package in self.previous.lock.python_packages}
        names = {wanted.name for wanted in fit.problem.request.wanted} - known
        stale = []
        for package in (fit.resolution[name] for name in sorted(names & fit.resolution.keys())):
            if not package.file or package.name in fit.problem.table.torch_family:
                continue
            python = fit.python
            releases = list_releases(self.packages.resolver.indexes, fit.problem, package.name, python)
            ours = next((one for one in releases if one.version == Version(package.version)), None)
            if ours and ours is not releases[-1] and _days_between(ours.day, releases[-1].day) > _LONG_OUTDATED_DAYS:
                stale.append(package.name)
        return stale

    def _without_stack_pins(self, problem: Problem) -> StackPackages:
        following = (*PACKAGE_PARTS, *problem.table.torch_family)
        prefer = {name: version for name, version in self.packages.prefer.items() if name not in following}
        return replace(self.packages, prefer=prefer)

    def _with_prebuilt_wheels(self, outcome: _Outcome) -> _Outcome:
        """Move to a stack that spares a package its build, wherever that costs the other packages nothing."""
        spared = set()
        for name, check in prebuilt_checks(outcome.problem, outcome.state.fit, self.packages.resolver):
            if name not in spared and (better := self._with_wheel_of(outcome, name, check)):
                outcome = better
                spared.add(name)
        return outcome

    def _with_wheel_of(self, outcome: _Outcome, name: str, check: Check) -> _Outcome | None:
        problem = outcome.problem.adding(check)
        fit = outcome.state.fit
        if check.holds(fit.answer):  # the stack's reasons name it all the same, as after a move
            state = replace(outcome.state, fit=replace(fit, problem=fit.problem.adding(check)))
            return replace(outcome, problem=problem, state=state)
        if self._keeps_stack_of(name) or not problem.any_answer():
            return None
        try:
            trial = self._settle(problem)
        except NoFitError as error:
            log.debug("decided: compile %s, as no stack with %s fits (%s)", name, check.name, error.code)
            return None
        costs = _cost(outcome.state.fit, trial.state.fit)
        if costs or trial.state.badness > outcome.state.badness or len(trial.warnings) > len(outcome.warnings):
            log.debug("decided: compile %s, as %s would cost: %s", name, check.name, ", ".join(costs) or "a mismatch")
            return None
        return trial

    def _keeps_stack_of(self, name: str) -> bool:
        """A previous lock that has the package has made this choice already."""
        return bool(self.previous and name in self.previous.pypi_versions() and self.previous.keeps("torch"))


def _refusal(outcome: _Outcome, fatal: list[Mismatch]) -> NoFitError:
    fit = outcome.state.fit
    message = "Your requirements allow only what is known not to work:"
    message += bullet_list(described(fit, one) for one in fatal)
    nearest = dict.fromkeys(way for one in fatal for way in outcome.steering.nearest_that_work(fit, one))
    hints = [f"The nearest that works is {' or '.join(nearest)}."] if nearest else []
    is_of_binaries = all(one.key.startswith(("binary ", "overlap ")) for one in fatal)
    if is_of_binaries:
        names = [one.packages[0] for one in fatal]
        asked = [wanted.name for wanted in outcome.problem.request.wanted if wanted.name in names]
        hints.append(f"{'Or do' if nearest else 'Do'} without {(asked or names)[0]}.")
    if any(one.wrong_results for one in fatal) and not outcome.problem.request.ds_configs:
        hints.append("If you train with other settings, name your config with --ds-config.")
    hints.append(f"To lock it all the same, pass {' '.join(f'--accept {one.rule}' for one in fatal)}.")
    return NoFitError(NO_BINARY if is_of_binaries else KNOWN_FAULT, message, " ".join(hints))


def _days_between(first: str, second: str) -> float:
    """An index that tells no dates gives infinity."""
    return (date.fromisoformat(second[:10]) - date.fromisoformat(first[:10])).days if first and second else math.inf


def _cost(before: Fit, after: Fit) -> list[str]:
    """Return the user's packages that became older. Those that are built for one torch have to follow it."""
    table = before.problem.table
    following = {*PACKAGE_PARTS, *table.torch_family, *table.extensions, *table.binaries.built_for}
    following |= {name for name, package in after.resolution.items() if "+" in package.version}
    asked = {wanted.name for wanted in before.problem.request.wanted}
    return sorted((older_packages(before, after) & asked) - following)
