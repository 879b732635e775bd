"""Find a stack that the user's other packages can live with.

The table knows nothing of those packages, and uv knows nothing of the table. So uv first resolves freely among the
torch and DeepSpeed releases that the table allows. If the preferred stack costs the user's packages nothing, it stays.
Otherwise uv's choice becomes a pin for the solver.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.fetch.conda import CONDA_CONFLICT
from dsenv.model.parts import PACKAGE_PARTS, Part
from dsenv.model.requirements import marker_applies, range_of, without_local
from dsenv.model.wheel_tags import best_wheel
from dsenv.resolve.conflict import smallest_conflict
from dsenv.resolve.stack_packages import StackPackages, asks_only_for_stack
from dsenv.resolve.uv.compile import NO_METADATA, PYPI_CONFLICT, Query
from dsenv.resolve.uv.needs import active_needs, declared_requirements
from dsenv.resolve.uv.resolution import Resolution
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.check import Check, Given, pin
from dsenv.stack.choose import choose
from dsenv.stack.problem import Problem
from dsenv.stack.refusal import refusal
from dsenv.table.combination import Combination, combine
from dsenv.table.rows import Series
from dsenv.util.log import log

_DEMAND = "demand of a package"
_MOST_STACKS = 8  # for each Python
_MAY_DEPEND_ON_PYTHON = (PYPI_CONFLICT, NO_METADATA, CONDA_CONFLICT)


@dataclass(frozen=True)
class Fit:
    problem: Problem  # with what the packages demand added as pins
    answer: Combination
    resolution: Resolution
    faults: tuple[tuple[str, str], ...] = ()  # as a lock has them

    @property
    def python(self) -> Version:
        return self.problem.python_in(self.answer)

    def applies(self, requirement: Requirement) -> bool:
        return marker_applies(requirement.marker, self.problem.target.platform, self.python)

    def needs(self, resolver: PypiResolver) -> dict[str, tuple[Requirement, ...]]:
        """Return what each package needs of the others."""
        python = self.python
        declared = declared_requirements(resolver, self.resolution, python)
        asked = filter(self.applies, self.problem.request.wanted)
        return active_needs(declared, asked, self.problem.target.platform, python)


class StackFitter:
    def __init__(self, problem: Problem, packages: StackPackages) -> None:
        self.problem = problem
        self.packages = packages
        self.resolver = packages.resolver
        self._failures: list[NoFitError] = []

    def fit(self, previous: Combination | None = None) -> Fit:
        """Return a stack with the packages resolved beside it. A `previous` lock's stack stays if it still fits."""
        problem = self.problem
        preferred = choose(problem)
        if previous and (fit := self._try(previous)):
            log.debug("decided: keep the stack of the previous lock")
            return fit
        if asks_only_for_stack(problem.request):
            return Fit(problem, preferred, self.packages.resolve_with(problem, preferred))
        for narrowed in (problem.among("torch", problem.usual_torches), problem):
            if narrowed.any_answer() and (fit := self._fit_any_python(narrowed)):
                return fit
        raise self._explain_failure(preferred)

    def fit_quickly(self, previous: Combination | None) -> Fit:
        """Do as `fit` does, but give up early and without an explanation. It is for trials, of which many fail."""
        start = previous or choose(self.problem)
        fit = self.fit_near(Fit(self.problem, start, {}))
        if fit is None:
            raise NoFitError(PYPI_CONFLICT, "The packages cannot be resolved together.")
        return fit

    def fit_near(self, near: Fit, *, keep_stack: bool = True) -> Fit | None:
        """Return a fit for a request that differs a little from that of `near`, with torch from the same index."""
        problem = self.problem
        if keep_stack and problem.admits(near.answer) and (fit := self._try(near.answer)):
            demands = [check for check in near.problem.checks if check.name == _DEMAND]
            if not _has_moved(demands, near.resolution, fit.resolution):
                return replace(fit, problem=problem.adding(*demands))
        narrowed = problem.among("torch", [row for row in problem.torches if row.index == near.answer["torch"].index])
        best = narrowed.best_answer()
        if best is None:
            return None
        if asks_only_for_stack(problem.request):
            return self._try(best)
        pythons = list(dict.fromkeys((best["python"], near.answer["python"])))
        return self._fit_any_python(narrowed.among("python", pythons))

    def resolve_freely(self, near: Combination) -> Resolution:
        """Return what uv picks on the Python of `near`, with any torch and DeepSpeed that the table allows."""
        choose(self.problem)
        return self.resolver.resolve(self._free_query(self.problem, near))

    def _free_query(self, problem: Problem, near: Combination) -> Query:
        allowed = [_allowed_releases(problem, part) for part in PACKAGE_PARTS]
        return self.packages.query(problem, near, ["deepspeed"], allowed)

    def _try(self, answer: Combination) -> Fit | None:
        try:
            return Fit(self.problem, answer, self.packages.resolve_with(self.problem, answer))
        except NoFitError as error:
            _log_failure(answer, error)
            return None

    def _fit_any_python(self, narrowed: Problem) -> Fit | None:
        """Try each Python in turn. One for which a pinned package has no wheel is only a last resort."""
        first = choose(narrowed)["python"]
        pythons = [first, *(python for python in narrowed.pythons if python is not first)]
        last_resort = None
        while pythons:
            fit = self._fit_python(narrowed, pythons.pop(0))
            if fit is None:
                continue
            better = self._pythons_with_wheels(fit.resolution)
            if better is None:
                return fit
            log.debug("decided: on Python %s a package would be compiled, so try the others", fit.answer["python"])
            last_resort = last_resort or fit
            pythons = [python for python in pythons if python in better]
        return last_resort

    def _pythons_with_wheels(self, resolution: Resolution) -> set[Series] | None:
        """Return the Pythons on which nothing would be compiled that has wheels for some. None if nothing is now."""
        target = self.problem.target
        each_package = []
        for package in resolution.values():
            wheels = self.resolver.unusable_wheels(package)
            pythons = {
                python
                for python in self.problem.pythons
                if best_wheel(wheels, target.platform, target.glibc, python.version)
            }
            if pythons:
                each_package.append(pythons)
        return set.intersection(*each_package) if each_package else None

    def _fit_python(self, narrowed: Problem, python: Series) -> Fit | None:
        try:
            return self._fit_torch_and_deepspeed(narrowed.among("python", [python]))
        except NoFitError as error:
            if error.code not in _MAY_DEPEND_ON_PYTHON:
                raise
            log.debug("decided: nothing fits on Python %s (%s)", python, error.code)
            self._failures.append(error)
            return None

    def _fit_torch_and_deepspeed(self, narrowed: Problem) -> Fit | None:
        """Let uv choose among the releases that the table allows. Pin its choice, or rule that out and go on."""
        failures = []
        for _ in range(_MOST_STACKS):
            preferred = narrowed.best_answer()
            if preferred is None:
                break
            query = self._free_query(narrowed, preferred)
            free = self.resolver.resolve(query)
            fit = self._try(preferred)
            if fit and self._costs_no_release(fit.resolution, free):
                return fit
            demands, answer = _as_many_as_fit(narrowed, self._demands(free, query, preferred), preferred)
            try:
                return Fit(self.problem.adding(*demands), answer, self.packages.resolve_with(narrowed, answer))
            except NoFitError as error:
                _log_failure(answer, error)
                failures.append(error)
            narrowed = _without_equivalents(narrowed, answer)
        if failures:
            raise failures[0]
        return None

    def _costs_no_release(self, pinned: Resolution, free: Resolution) -> bool:
        """Return whether the user's packages are as new beside the stack as without. The torch family follows torch."""
        wanted = {requirement.name for requirement in self.problem.request.wanted}
        names = wanted - {*PACKAGE_PARTS, *self.problem.table.torch_family}
        return all(pinned[name].version == free[name].version for name in names if name in pinned and name in free)

    def _demands(self, free: Resolution, query: Query, preferred: Combination) -> list[Check]:
        """Return a pin for torch and for DeepSpeed where a package needs uv's free choice in place of the preferred."""
        demands = []
        for part in PACKAGE_PARTS:
            if part not in free or not free[part].version:
                continue
            chosen = without_local(Version(free[part].version))
            release = preferred[part].release
            if chosen == release:
                continue
            dependents = [free[name] for name in self.resolver.dependents(query, part) if name in free]
            objectors = [one for one in dependents if self.resolver.rules_out(one, part, release, query.python)]
            if part == "deepspeed" and chosen > release and not objectors:
                continue  # uv merely took the newest
            # Without an objector, the cause lies deeper, such as in a pinned triton or nvidia-* wheel.
            names = ", ".join(f"{package.name}=={package.version}" for package in objectors) or "your other packages"
            log.debug("decided: %s %s in place of %s, for %s", part, chosen, release, names)
            demand = _release_pin(part, chosen, f"{part} {chosen} (for {names})")
            demands.append(replace(demand, made_by=tuple(package.name for package in objectors)))
        return demands

    def _explain_failure(self, preferred: Combination) -> NoFitError:
        """If the packages fit each other, say which torch they need and why that cannot be had. Else quote uv."""
        problem = self.problem
        failure = self._failures[0]
        is_pinned = any(wanted.name in PACKAGE_PARTS and wanted.specifier for wanted in problem.request.limits)
        own_query = None  # one that failed with only the user's own requirements, without dsenv's ranges
        for python in (preferred["python"], *problem.pythons):
            query = self.packages.query(problem, preferred | {"python": python}, (), ())
            try:
                demands = self._demands(self.resolver.resolve(query), query, preferred)
            except NoFitError as error:
                if python is preferred["python"] and (is_pinned or error.code == PYPI_CONFLICT):
                    failure, own_query = error, query
                continue
            if not problem.adding(*demands).any_answer():
                return refusal(problem.adding(*demands))
            break
        if own_query and failure.code == PYPI_CONFLICT:
            return smallest_conflict(self.resolver, own_query, failure)
        return failure


def _log_failure(answer: Combination, error: NoFitError) -> None:
    torch, deepspeed, python = answer["torch"], answer["deepspeed"], answer["python"]
    log.debug("decided: not torch %s, DeepSpeed %s and Python %s. %s", torch, deepspeed, python, error.message)


def _release_pin(part: Part, release: Version, label: str) -> Check:
    return replace(pin(part, Given("package", label), lambda stack: stack[part].release == release), name=_DEMAND)


def _has_moved(demands: Sequence[Check], before: Resolution, after: Resolution) -> bool:
    """Return whether a package that made one of the demands has another version now, which may demand less."""
    makers = {name for demand in demands for name in demand.made_by if name in before}
    return any(name not in after or after[name].version != before[name].version for name in makers)


def _as_many_as_fit(
    problem: Problem, demands: Sequence[Check], otherwise: Combination
) -> tuple[Sequence[Check], Combination]:
    """Return the first demands that can all be met, and the answer. uv's torch and DeepSpeed may not go together."""
    for count in range(len(demands), 0, -1):
        if answer := problem.adding(*demands[:count]).best_answer():
            return demands[:count], answer
    return (), otherwise


def _allowed_releases(problem: Problem, part: Part) -> str:
    """Return a constraint for uv that admits just the releases of `part` that some stack has."""
    releases = sorted({row.release for row in problem.options[part]})
    fitting = []
    answer: Combination | None = None
    for release in releases:
        narrowed = problem.at_release(part, release)
        # The last answer mostly works with the next release too, and trying that is far quicker than a search.
        nearby = [answer | combine([(part, row)]) for row in narrowed.options[part]] if answer else []
        if found := next(filter(problem.admits, nearby), None) or narrowed.any_answer():
            answer = found
            fitting.append(release)
    return part + range_of(fitting, releases)


def _without_equivalents(problem: Problem, failed: Combination) -> Problem:
    """Rule out this torch with every DeepSpeed that would give uv the same query."""

    def query_of(stack: Combination) -> tuple[object, ...]:
        pair: Combination = {"torch": stack["torch"], "deepspeed": stack["deepspeed"]}
        caps = [cap for cap in problem.table.caps if cap.when.applies(pair)]
        return pair["torch"].release, pair["deepspeed"].requires, caps

    failed_query = query_of(failed)
    return problem.adding(Check("tried", frozenset(PACKAGE_PARTS), lambda stack: query_of(stack) != failed_query))
