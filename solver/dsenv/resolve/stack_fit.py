"""Find a stack that the user's other packages can live with, by their metadata."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.model.request import PYPI
from dsenv.model.requirements import marker_applies
from dsenv.resolve.pypi import Resolution, Resolved, Resolver
from dsenv.resolve.uv_compile import CONFLICT, Query
from dsenv.resolve.wheel_tags import best_wheel
from dsenv.stack.check import Check, Given, pin
from dsenv.stack.choose import choose
from dsenv.stack.describe import describe
from dsenv.stack.problem import Problem
from dsenv.stack.refusal import refusal
from dsenv.table.combination import Combination
from dsenv.table.reasons import fill_reason
from dsenv.table.rows import Series

# torch's cpp_extension and DeepSpeed import setuptools without declaring it.
# pip keeps `pip install` in the environment.
ALWAYS = ("setuptools", "pip")
_STEERED = ("torch", "deepspeed")
_MOST_STACKS = 8


@dataclass(frozen=True)
class Fit:
    problem: Problem  # with what the packages demand added
    answer: Combination
    resolution: Resolution


@dataclass
class Steering:
    resolver: Resolver
    prefer: Mapping[str, str] = field(default_factory=dict)  # an earlier lock's versions
    kept: Combination | None = None  # an earlier lock's stack, if it still passes the rules
    torch_from_index: bool = True  # PyPI's torch has the same needs, which is enough for a plan
    provided: Callable[[Problem, Combination], Mapping[str, str]] = lambda problem, answer: {}  # what conda installs

    def fit(self, problem: Problem) -> Fit:
        answer = choose(problem)
        if self.kept and (fit := self._try(problem, self.kept)):
            return fit
        if all(wanted.name in _STEERED and not wanted.extras for wanted in problem.request.wanted):
            return Fit(problem, answer, self._pinned(problem, answer))
        failures: list[NoFitError] = []
        on_pypi = [torch for torch in problem.options["torch"] if torch.index == PYPI]
        for narrowed in (problem.among("torch", on_pypi), problem):
            if narrowed.any_answer() and (fit := self._steer(problem, narrowed, failures)):
                return fit
        raise self._explain(problem, answer, failures[0])

    def _steer(self, problem: Problem, narrowed: Problem, failures: list[NoFitError]) -> Fit | None:
        """Try each Python in turn. One for which a pinned package has no wheel is only a last resort."""
        first = choose(narrowed)["python"]
        pythons = [first, *(python for python in problem.options["python"] if python is not first)]
        last_resort = None
        while pythons:
            python = pythons.pop(0)
            try:
                fit = self._with_python(problem, narrowed.among("python", [python]))
            except NoFitError as error:
                if error.code not in (CONFLICT, "no-metadata", "conda-conflict"):
                    raise
                failures.append(error)
                continue
            if fit is None:
                continue
            unbuilt = {
                name: found for name, package in fit.resolution.items() if (found := self._wheels_for(package, problem))
            }
            if not unbuilt:
                return fit
            last_resort = last_resort or fit
            pythons = [other for other in pythons if all(other in found for found in unbuilt.values())]
        return last_resort

    def _with_python(self, problem: Problem, narrowed: Problem) -> Fit | None:
        """Let uv pick among the torch and DeepSpeed releases that the table allows; then pin that, or try the next."""
        failure = None
        for _ in range(_MOST_STACKS):
            planned = narrowed.best_answer()
            if planned is None:
                break
            query = self._query(narrowed, planned, ["deepspeed"], [_allowed(narrowed, part) for part in _STEERED])
            free = self.resolver.resolve(query)
            fit = self._try(problem, planned)
            if fit and _same_versions(fit.resolution, free, problem):
                return fit
            demands = list(self._demands(free, query, planned))
            answer = narrowed.adding(*demands).best_answer()
            while answer is None:  # its torch and its DeepSpeed do not go together
                demands.pop()
                answer = narrowed.adding(*demands).best_answer()
            try:
                return Fit(problem.adding(*demands), answer, self._pinned(narrowed, answer))
            except NoFitError as error:
                failure = failure or error
            narrowed = _without_likes_of(narrowed, answer)
        if failure:
            raise failure
        return None

    def _try(self, problem: Problem, answer: Combination) -> Fit | None:
        try:
            return Fit(problem, answer, self._pinned(problem, answer))
        except NoFitError:
            return None

    def _pinned(self, problem: Problem, answer: Combination) -> Resolution:
        stack, torch = describe(problem, answer), answer["torch"]
        forked = any(wanted.name == "deepspeed" and wanted.url for wanted in problem.request.wanted)
        on_pypi = torch.index == PYPI or not self.torch_from_index
        pins = [f"torch=={torch.release if on_pypi else torch}", *ALWAYS]
        pins += [] if forked else [f"deepspeed=={answer['deepspeed']}"]
        family = {"torch"} | {wanted.name for wanted in problem.request.wanted} & set(problem.table.torch_family)
        while True:
            sources = {} if on_pypi else dict.fromkeys(sorted(family), stack.torch_source)
            query = self._query(problem, answer, [*pins, *sources], stack.constraints, sources)
            resolution = self.resolver.resolve(query)
            # uv applies a source only to a direct requirement, so members that others pulled in need a second round.
            pulled_in = resolution.keys() & set(problem.table.torch_family) - family
            if not sources or not pulled_in:
                break
            family |= pulled_in
        for defect in problem.table.defects:
            if defect.package in resolution and defect.when.applies(answer):
                raise NoFitError(
                    CONFLICT, f"Your packages pull in {defect.package}, and {fill_reason(defect.reason, answer)}."
                )
        return resolution

    def _query(
        self,
        problem: Problem,
        answer: Combination,
        pins: Iterable[str],
        constraints: Iterable[str],
        sources: Mapping[str, str] | None = None,
    ) -> Query:
        python, request = answer["python"].version, problem.request

        def lines(requirements: Iterable[Requirement]) -> list[str]:
            return [
                _spelt(requirement, problem)
                for requirement in requirements
                if marker_applies(requirement.marker, problem.target.platform, python)
            ]

        from_conda = [f"{name}=={version}" for name, version in self.provided(problem, answer).items()]
        limits = lines(request.limits[len(request.wanted) :])
        return Query(
            python, [*lines(request.wanted), *pins], [*limits, *constraints, *from_conda], sources or {}, self.prefer
        )

    def _demands(self, free: Resolution, query: Query, planned: Combination) -> Iterable[Check]:
        """Where uv's free choice differs from the plan because a package needs it so."""
        for part in _STEERED:
            wanted = Version(planned[part].version.public)
            if part not in free or not free[part].version or Version(Version(free[part].version).public) == wanted:
                continue
            version = Version(Version(free[part].version).public)
            dependents = [free[name] for name in self.resolver.dependents(query, part) if name in free]
            # With no objector among them, the cause lies deeper, such as a pinned triton or nvidia-* wheel.
            objectors = [package for package in dependents if self.resolver.rules_out(package, part, wanted)]
            if version > wanted and not objectors and part == "deepspeed":
                continue  # merely the newest
            names = ", ".join(f"{package.name}=={package.version}" for package in objectors) or "your other packages"
            yield _release_pin(part, version, f"{part} {version} (for {names})")

    def _wheels_for(self, package: Resolved, problem: Problem) -> list[Series]:
        """For a package that would be compiled: the Pythons for which it would not have to be."""
        names = self.resolver.wheels_of(package)
        target = problem.target
        return [
            row for row in problem.options["python"] if best_wheel(names, target.platform, target.glibc, row.version)
        ]

    def _explain(self, problem: Problem, answer: Combination, failure: NoFitError) -> NoFitError:
        """If the packages fit each other, say which torch they need and why that cannot be had."""
        pinned = {wanted.name for wanted in problem.request.limits if wanted.specifier} & set(_STEERED)
        for python in (answer["python"], *problem.options["python"]):
            query = self._query(problem, {**answer, "python": python}, (), ())
            try:
                demands = list(self._demands(self.resolver.resolve(query), query, answer))
            except NoFitError as error:
                if python is answer["python"] and (pinned or "torch" not in failure.message):
                    failure = error  # without dsenv's own ranges in it
                continue
            if not problem.adding(*demands).any_answer():
                return refusal(problem.adding(*demands))
            break
        return failure


def _release_pin(part: str, version: Version, label: str) -> Check:
    return pin(part, Given("package", label), lambda stack: stack[part].release == version)


def _spelt(requirement: Requirement, problem: Problem) -> str:
    """Markers are already applied, and the stack decides the torch family's variant."""
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    if requirement.url:
        return f"{requirement.name}{extras} @ {requirement.url}"
    specifier = requirement.specifier
    if requirement.name in problem.table.torch_family:
        specifier = SpecifierSet(
            ",".join(
                str(spec).partition("+")[0]
                for spec in specifier
                if not str(spec).startswith("!=") or "+" not in str(spec)
            )
        )
    return f"{requirement.name}{extras}{specifier}"


def _allowed(problem: Problem, part: str) -> str:
    """A constraint that admits the releases of `part` that some stack has."""
    rows: dict[Version, list[object]] = {}
    for row in problem.options[part]:
        rows.setdefault(Version(row.version.public), []).append(row)
    fitting = [version for version, group in rows.items() if problem.among(part, group).any_answer()]
    gaps = [
        f"!={version}" for version in sorted(rows) if min(fitting) < version < max(fitting) and version not in fitting
    ]
    return ",".join([f"{part}>={min(fitting)}", f"<={max(fitting)}", *gaps])


def _same_versions(pinned: Resolution, free: Resolution, problem: Problem) -> bool:
    """Whether the preferred stack cost none of the user's packages a release. The torch family follows torch."""
    names = {wanted.name for wanted in problem.request.wanted} - {*_STEERED, *problem.table.torch_family}
    return all(pinned[name].version == free[name].version for name in names & pinned.keys() & free.keys())


def _without_likes_of(problem: Problem, failed: Combination) -> Problem:
    """Rule out this torch with every DeepSpeed that would ask uv the same question."""

    def question(binding: Combination) -> tuple[object, ...]:
        caps = [cap for cap in problem.table.caps if cap.when.applies(binding)]
        return binding["torch"].release, binding["deepspeed"].requires, caps

    asked = question({part: failed[part] for part in _STEERED})
    parts = frozenset(_STEERED)
    return problem.adding(
        Check("tried", parts, lambda binding: question({part: binding[part] for part in parts}) != asked)
    )
