"""Resolve a problem's packages: set the loop up, run it, and word its outcome or refuse it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from dsenv.context import Context
from dsenv.errors import NoFitError
from dsenv.fetch.urls import local_path
from dsenv.inputs.gather import gather_package, requires_of_package
from dsenv.metadata.source_package import read_source_package
from dsenv.model.machine import Target
from dsenv.model.parts import PARTS
from dsenv.resolve.answer import Answer
from dsenv.resolve.ask import Asker
from dsenv.resolve.conda import CondaResolver
from dsenv.resolve.explain import added_requirements, described, explained_problem
from dsenv.resolve.facts import Fault, Limit, Strength
from dsenv.resolve.loop import Loop, Settled
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.query import Queries
from dsenv.resolve.refusal import refusal_of_faults, warning_of_fault
from dsenv.resolve.uv.deepspeed_metadata import declare_deepspeed
from dsenv.resolve.uv.query import KnownMetadata
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.describe import describe
from dsenv.stack.model import NO_FIXES, Fixes
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.util.progress import SILENT


@dataclass(frozen=True)
class Solution:
    answer: Answer
    problem: Problem  # with the added requirements, and with the checks that tell why the stack is what it is
    faults: tuple[tuple[str, str], ...]  # as a lock has them
    warnings: tuple[str, ...]  # already reported


class Packages:
    """The resolvers for one problem."""

    def __init__(
        self, context: Context, problem: Problem, previous: PreviousPins | None = None, fixes: Fixes = NO_FIXES
    ) -> None:
        self.context = context
        self.problem = replace(problem, prefers_recorded=not previous or all(map(previous.keeps, PARTS)))
        self.previous = previous
        self.fixes = fixes
        stack_packages = ("deepspeed", *problem.table.torch_family)
        self.pypi = PypiResolver(context.downloads, problem.target, problem.request, stack_packages)
        self._from_conda: dict[tuple[object, ...], Mapping[str, str]] = {}

    @cached_property
    def conda(self) -> CondaResolver:
        prefer = self.previous.conda_files() if self.previous else []
        return CondaResolver(self.context.downloads, self.problem.target.platform, prefer)

    def for_target(self, target: Target) -> Packages:
        """Return silent resolvers for the same request on other machines."""
        problem = self.problem.anew(target=target)
        other = Packages(self.context.with_progress(SILENT), problem, self.previous, self.fixes)
        other.pypi.learn_from(self.pypi)
        return other

    def loop(self, *, for_plan: bool) -> Loop:
        previous, fixes = self.previous, self.fixes
        queries = Queries(self.pypi.indexes, self._python_packages_from_conda, {})
        if previous:
            upgrade = set(map(canonicalize_name, previous.upgrade))
            queries = replace(queries, prefer=previous.pypi_versions(), upgrade=upgrade)
        if fixes.must_fit:
            asker = Asker(self.problem.with_added(fixes.added), self.pypi, queries, for_plan, is_quick=True)
            return Loop(asker, (), previous)
        return Loop(Asker(self.problem, self.pypi, queries, for_plan), fixes.added, previous)

    def solve(self, *, for_plan: bool = False) -> Solution:
        """Return the best answer, and warn of its faults. Refuse one that is known not to work."""
        with self.context.progress.step("Resolving PyPI packages"):
            self.declare_metadata()
            loop = self.loop(for_plan=for_plan)
            outcome = loop.run()
            answer, request = outcome.answer, self.problem.request
            fatal = [fault for fault in outcome.faults if fault.strength == Strength.FATAL]
            fatal = [fault for fault in fatal if not fault.is_among(request.accept)]
            if refused := [fault for fault in fatal if request.skipped_imports.isdisjoint(fault.packages)]:
                raise refusal_of_faults(loop.asker, answer, refused)
            dropped = [fix for fix in loop.fixes if fix not in outcome.held]
            warnings = [
                f"{fix}, which `dsenv fix` found, no longer fits your requirements, and is dropped." for fix in dropped
            ]
            warnings += [
                warning_of_fault(loop.asker, answer, fault) for fault in outcome.faults if _is_news(answer, fault)
            ]
        for warning in warnings:
            self.context.progress.warn(warning)
        faults = {fault.rule: described(answer, fault) for fault in outcome.faults}
        return Solution(answer, self._explained(outcome), tuple(sorted(faults.items())), tuple(warnings))

    def _explained(self, outcome: Settled) -> Problem:
        answer, previous = outcome.answer, self.previous
        added = added_requirements(answer, outcome.held)
        if previous:
            limited = {line.name for line in added}
            earlier = previous.limits_that_hold(
                answer.versions | {"python": answer.stack["python"].version}, answer.problem.table.packages.rules
            )
            added += [line for line in earlier if line.name not in limited]
        is_kept = any(fact.strength == Strength.KEPT_STACK for fact in outcome.held)
        return explained_problem(answer, added, is_kept=is_kept)

    def declare_metadata(self) -> None:
        """Tell uv what it could otherwise learn only from a build, or not at all."""
        declare_deepspeed(self.pypi, self.problem, self.context.progress)
        self._declare_drafts()

    def _declare_drafts(self) -> None:
        """uv would read a local folder's requirements from the disk, where an edit has not been saved yet."""
        drafts = self.context.drafts
        for wanted in self.problem.request.wanted:
            folder = local_path(wanted.url or "")
            declared = gather_package(folder, drafts) if folder and drafts else None
            if folder and declared and not drafts.keys().isdisjoint(declared.files):
                source = read_source_package(folder, drafts=drafts)
                requires = source.requires or requires_of_package(folder, drafts, wanted.extras) or ()
                metadata = KnownMetadata(wanted.name, source.version or "0", requires, source.requires_python)
                self.pypi.declare_draft(metadata)

    def _python_packages_from_conda(self, problem: Problem, answer: Combination) -> Mapping[str, str]:
        """Return the Python packages that the user's conda packages bring. PyPI's packages must agree with them."""
        if not problem.request.conda:
            return {}
        stack = describe(problem, answer)
        key = (stack.python, stack.constraints, stack.gxx)
        if key not in self._from_conda:
            without_toolkit = replace(stack, cuda_channel=None)
            found = self.conda.resolve(problem, without_toolkit, ()).python_packages
            if "pytorch" in found:
                raise NoFitError(
                    "conda-torch",
                    "One of your conda packages needs conda's pytorch, which would overwrite the stack's torch.",
                    "Take the packages that need torch from PyPI: move them under `pip:`.",
                )
            self._from_conda[key] = {name: version for name, version in found.items() if _is_pep_440(version)}
        return self._from_conda[key]


def _is_news(answer: Answer, fault: Fault) -> bool:
    """A limit on an indirect package, or one that the previous lock had passed over already, is only written down."""
    if not isinstance(fault, Limit):
        return True
    return fault.strength > Strength.NOTICE and fault.added.name in (*answer.asked, *PARTS)


def _is_pep_440(version: str) -> bool:
    try:
        Version(version)
    except InvalidVersion:
        return False
    return True
