"""Resolve the user's PyPI packages beside a stack: with its torch and DeepSpeed pinned, or left free."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.model.parts import ALWAYS_INSTALLED, PACKAGE_PARTS
from dsenv.model.request import PYPI, Request
from dsenv.model.requirements import marker_applies, name_with_extras, parse_requirement
from dsenv.resolve.uv.compile import Query
from dsenv.resolve.uv.extension_releases import extension_constraints, extension_metadata
from dsenv.resolve.uv.linked_wheels import linked_constraints
from dsenv.resolve.uv.releases import list_releases
from dsenv.resolve.uv.resolution import Resolution
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.describe import describe
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.table.rows import Torch


@dataclass(frozen=True)
class StackPackages:
    resolver: PypiResolver
    prefer: Mapping[str, str]  # a previous lock's versions
    # Returns the Python packages that the user's conda packages bring, with their versions.
    from_conda: Callable[[Problem, Combination], Mapping[str, str]]
    # A plan does not ask the PyTorch index. PyPI's torch of the same release needs the same packages.
    for_plan: bool

    def query(self, problem: Problem, answer: Combination, add: Iterable[str], constraints: Iterable[str]) -> Query:
        """Return the query for the user's packages on the answer's Python, with more requirements and constraints."""
        python = problem.python_in(answer)
        request = problem.request

        def for_uv(requirements: Iterable[Requirement]) -> list[str]:
            applying = [need for need in requirements if marker_applies(need.marker, problem.target.platform, python)]
            return [_without_marker_and_variant(need, problem) for need in applying]

        # uv favours what comes first. Left behind, a package that dsenv holds back can sink to an ancient release,
        # the last one that does not object to the newest of everything else.
        steered = {added.name for added in problem.added if not added.install}
        wanted = sorted(request.wanted, key=lambda need: need.name not in steered)
        users_constraints = for_uv(request.limits[len(request.wanted) :])
        conda_pins = [f"{name}=={version}" for name, version in self.from_conda(problem, answer).items()]
        indexes = self.resolver.indexes
        compiled = [
            *linked_constraints(indexes, problem, answer),
            *extension_constraints(indexes, problem, answer, self.prefer),
        ]
        return Query(
            python=python,
            requirements=[*for_uv(wanted), *add],
            constraints=[*users_constraints, *for_uv(map(parse_requirement, constraints)), *conda_pins, *compiled],
            overrides=for_uv(map(parse_requirement, request.overrides)),
            prefer=self.prefer,
            metadata=list(extension_metadata(problem, answer)),
        )

    def resolve_with(self, problem: Problem, answer: Combination) -> Resolution:
        """Resolve with exactly the answer's torch and DeepSpeed. Raise a NoFitError if the packages do not fit them."""
        if self.for_plan and asks_only_for_stack(problem.request) and not problem.request.conda:
            return {}
        stack = describe(problem, answer)
        torch = answer["torch"]
        from_torch_index = torch.index != PYPI and not self.for_plan
        pins = [f"torch=={torch.version if from_torch_index else torch.release}", *ALWAYS_INSTALLED]
        if not any(wanted.name == "deepspeed" and wanted.url for wanted in problem.request.wanted):
            pins.append(f"deepspeed=={answer['deepspeed']}")
        query = self.query(problem, answer, pins, stack.constraints)
        if from_torch_index:
            resolution = self._resolve_with_torch_index(problem, query, torch, stack.torch_source)
        else:
            resolution = self.resolver.resolve(query)
        return resolution

    def _resolve_with_torch_index(self, problem: Problem, query: Query, torch: Torch, index: str) -> Resolution:
        """Take the whole torch family from `index`.

        uv honours a package's own index only for a direct requirement, so a member that is pulled in takes a new round.
        """
        family = set(problem.table.torch_family)
        members = {"torch"} | (family & {wanted.name for wanted in problem.request.wanted})
        while True:
            sources = dict.fromkeys(sorted(members), index)
            requirements = [*query.requirements, *sources]
            constraints = [*query.constraints, *self._in_time(problem, members - {"torch"}, query.python)]
            try:
                resolution = self.resolver.resolve(
                    replace(query, requirements=requirements, constraints=constraints, sources=sources)
                )
            except NoFitError as error:
                if not (pulled_in := {name for name in torch.brings if name in error.message} - members):
                    raise
            else:
                if not (pulled_in := (family & resolution.keys()) - members):
                    return resolution
            members |= pulled_in

    def _in_time(self, problem: Problem, names: set[str], python: Version) -> Iterator[str]:
        """The PyTorch index has no true dates, so --exclude-newer goes by the same releases on PyPI."""
        for name in sorted(names & set(problem.table.torch_family)) if problem.request.exclude_newer else ():
            if releases := list_releases(self.resolver.indexes, problem, name, python):
                yield f"{name}<={releases[-1].version}"


def asks_only_for_stack(request: Request) -> bool:
    """Return whether no PyPI package but torch and DeepSpeed is asked for."""
    return all(wanted.name in PACKAGE_PARTS and not wanted.extras for wanted in request.wanted)


def _without_marker_and_variant(requirement: Requirement, problem: Problem) -> str:
    """Spell a requirement for uv. Its marker has been judged, and the stack decides the torch family's variant."""
    if requirement.url:
        return f"{name_with_extras(requirement)} @ {requirement.url}"
    specifier = requirement.specifier
    if requirement.name in problem.table.torch_family:
        clauses = [clause for clause in specifier if not (clause.operator == "!=" and "+" in clause.version)]
        specifier = SpecifierSet(",".join(str(clause).partition("+")[0] for clause in clauses))
    return f"{name_with_extras(requirement)}{specifier}"
