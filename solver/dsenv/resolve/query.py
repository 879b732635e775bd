"""Put the user's lines, the stack's releases and the facts into one query for uv."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from dsenv.model.parts import ALWAYS_INSTALLED, PACKAGE_PARTS
from dsenv.model.requirements import is_exact, marker_applies, name_with_extras, parse_requirement, range_of
from dsenv.resolve.facts import Afresh, Case, Clash, Fact, Fix, Floor, Limit, OfStack, Party, Undeclared, WheelOnly
from dsenv.resolve.uv.extension_releases import extension_constraints, extension_metadata
from dsenv.resolve.uv.indexes import Indexes
from dsenv.resolve.uv.linked_wheels import linked_constraints
from dsenv.resolve.uv.query import Query
from dsenv.resolve.uv.releases import list_releases
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.table.rows import Torch


@dataclass(frozen=True)
class Queries:
    indexes: Indexes
    # Returns the Python packages that the user's conda packages bring, with their versions.
    from_conda: Callable[[Problem, Combination], Mapping[str, str]]
    prefer: Mapping[str, str]  # a previous lock's versions
    upgrade: Collection[str] = ()

    def of_users_lines(self, problem: Problem, stack: Combination) -> Query:
        """Return the query for the user's own lines, with any torch. `stack` gives the Python."""
        python, request = problem.python_in(stack), problem.request

        def for_uv(requirements: Iterable[Requirement]) -> list[str]:
            applying = [need for need in requirements if marker_applies(need.marker, problem.target.platform, python)]
            return [_without_marker_and_variant(need, problem) for need in applying]

        constraints = for_uv(request.limits[len(request.wanted) :])
        constraints += [f"{name}=={version}" for name, version in self.from_conda(problem, stack).items()]
        constraints += linked_constraints(self.indexes, problem, stack)
        constraints += extension_constraints(self.indexes, problem, stack, self.prefer)
        return Query(
            python=python,
            requirements=for_uv(request.wanted),
            constraints=constraints,
            overrides=for_uv(map(parse_requirement, request.overrides)),
            prefer={"deepspeed": str(stack["deepspeed"]), **self.prefer},
            metadata=list(extension_metadata(problem, stack)),
        )

    def whole(self, problem: Problem, stack: Combination, facts: Sequence[Fact], *, from_its_index: bool) -> Query:
        """Return the query for a problem with one Python. uv picks among the releases that some stack has.

        PyPI's torch stands in for every build of its release, unless the stack's is to come `from_its_index`.
        """
        query = self.of_users_lines(problem, stack)
        torches = {release: [row.version for row in rows] for release, rows in problem.fitting_rows("torch").items()}
        ranges = [
            "torch" + range_of(torches, {row.release for row in problem.table.torches}),
            "deepspeed"
            + range_of(problem.fitting_rows("deepspeed"), {row.release for row in problem.table.deepspeeds}),
        ]
        best = problem.best_answer() or stack
        query = replace(
            self._in_order(query, problem, facts),
            constraints=[*query.constraints, *ranges],
            prefer={**query.prefer, "torch": str(best["torch"].release)},
        )
        variant = ""
        if from_its_index:
            query, variant = self._from_torch_index(query, problem, stack["torch"]), stack["torch"].variant

        def spelt(party: Party) -> list[str]:
            """Return the party's versions as uv meets them."""
            versions = sorted(party.releases)
            if party.name == "torch":
                versions = [release for release, builds in torches.items() if party.releases.issuperset(builds)]
            if variant and party.name in problem.table.torch_family:
                return [f"{version}+{variant}" for version in versions]
            return list(map(str, versions))

        for fact in facts:
            query = _with_fact(query, fact, spelt)
        return query

    def _in_order(self, query: Query, problem: Problem, facts: Sequence[Fact]) -> Query:
        """Add the stack's packages. uv favours what comes first, so torch gives way to the user's packages."""
        leading = {*self.upgrade, *(fact.package for fact in facts if isinstance(fact, Floor))}
        leading |= {fact.added.name for fact in facts if isinstance(fact, Fix) and not fact.added.install}
        of_stack = list(dict.fromkeys((*PACKAGE_PARTS, *problem.table.torch_family, *ALWAYS_INSTALLED)))

        def place(text: str) -> int:
            name = parse_requirement(text).name
            if name in leading:
                return -2
            return of_stack.index(name) if name in of_stack else -1

        requirements = sorted(dict.fromkeys((*query.requirements, *PACKAGE_PARTS, *ALWAYS_INSTALLED)), key=place)
        settled = {need.name for need in map(parse_requirement, requirements) if need.url or is_exact(need)}
        last = [name for name in of_stack if name not in leading | settled]
        return replace(query, requirements=requirements, last=last)

    def _from_torch_index(self, query: Query, problem: Problem, torch: Torch) -> Query:
        """Take the whole torch family from this build's index."""
        family = [name for name in problem.table.torch_family if name != "torch"]
        constraints = list(query.constraints)
        if problem.request.exclude_newer:  # that index has no true dates, so the same releases on PyPI tell
            for name in family:
                releases = list_releases(self.indexes, problem, name, query.python)
                constraints += [f"{name}<={release.version}" for release in releases[-1:]]
        return replace(
            query,
            requirements=[*query.requirements, f"torch=={torch.version}"],
            constraints=constraints,
            sources=dict.fromkeys(("torch", *family, *torch.brings), f"{torch.index}/{torch.variant}"),
        )


def _with_fact(query: Query, fact: Fact, spelt: Callable[[Party], list[str]]) -> Query:
    """The facts about the stack, and the fixes, are in the problem already."""
    match fact:
        case Floor():
            return replace(query, constraints=[*query.constraints, str(fact)])
        case Limit() if fact.added.name not in (*PACKAGE_PARTS, "python"):
            return replace(query, constraints=[*query.constraints, fact.added.requirement])
        case Afresh():
            return replace(query, constraints=[*query.constraints, *fact.pins])
        case WheelOnly():
            return replace(query, only_wheels=[*query.only_wheels, fact.package])
        case OfStack() if fact.wheel_of:
            return replace(query, only_wheels=[*query.only_wheels, fact.wheel_of])
        case Undeclared():
            return replace(
                query, more_needs=[*query.more_needs, (fact.packages[0], str(fact.release), fact.requirement)]
            )
        case Clash():
            for case in fact.cases:
                query = _with_case(query, case, spelt)
    return query


def _with_case(query: Query, case: Case, spelt: Callable[[Party], list[str]]) -> Query:
    parties = {party.name: spelt(party) for party in case.open_parties}
    if case.is_of_stack or not all(parties.values()):
        return query
    if len(parties) == 1:
        [(name, versions)] = parties.items()
        return replace(query, constraints=[*query.constraints, name + ",".join(f"!={version}" for version in versions)])
    # uv reads each release that a guard then rules out. Of an ancient one, that would take a build.
    with_wheels = [party.name for party in case.open_parties if party.has_wheel]
    return replace(query, guards=[*query.guards, parties], only_wheels=[*query.only_wheels, *with_wheels])


def _without_marker_and_variant(requirement: Requirement, problem: Problem) -> str:
    """Spell a requirement for uv. Its marker has been judged, and the stack decides the torch family's variant."""
    if requirement.url:
        return f"{name_with_extras(requirement)} @ {requirement.url}"
    specifier = requirement.specifier
    if requirement.name in problem.table.torch_family:
        clauses = [clause for clause in specifier if not (clause.operator == "!=" and "+" in clause.version)]
        specifier = SpecifierSet(",".join(str(clause).partition("+")[0] for clause in clauses))
    return f"{name_with_extras(requirement)}{specifier}"
