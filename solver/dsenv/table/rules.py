"""The kinds of rule in the table: `rule`, `cap`, `defect` and `caution`."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from packaging.requirements import Requirement

from dsenv.model.parts import Subject
from dsenv.table.combination import Combination
from dsenv.table.comparisons import COMPARISONS
from dsenv.table.conditions import Condition
from dsenv.table.reasons import fill_reason


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseRule:
    """What all kinds have."""

    name: str
    code: str  # the doctor's code for breaking it
    reason: str
    source: str
    when: Condition = field(default_factory=Condition)
    precaution: bool = False  # the solver keeps it, but breaking it does not always fail

    def explain(self, combination: Combination) -> str:
        return fill_reason(self.reason, combination)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule(BaseRule):
    """Where `when` matches, `test` and `needs` must hold. With neither, whatever matches is forbidden."""

    needs: Condition = field(default_factory=Condition)
    test: str = ""  # a name in COMPARISONS
    ops: tuple[str, ...] = ()  # it applies only if one of these ops is asked for
    newer_gpu: bool = False  # it applies only to a GPU that no nvcc in the table knows
    code_for_old_gpu: str = ""  # replaces `code` where the GPU is too old for the build, and not too new

    @cached_property
    def subjects(self) -> frozenset[Subject]:
        compared = COMPARISONS[self.test].subjects if self.test else ()
        return frozenset((*self.when.subjects, *self.needs.subjects, *compared))

    def holds(self, combination: Combination) -> bool:
        if not self.when.matches(combination):
            return True
        if self.test:
            return COMPARISONS[self.test].holds(combination) and self.needs.matches(combination)
        return bool(self.needs.ranges) and self.needs.matches(combination)


@dataclass(frozen=True, eq=False, kw_only=True)
class Cap(BaseRule):
    """A requirement that the releases in `when` have but do not declare."""

    requirement: Requirement


@dataclass(frozen=True, eq=False, kw_only=True)
class Defect(BaseRule):
    """The releases in `when` break if `package` is installed beside them."""

    package: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Caution(BaseRule):
    """The builds of torch in `when` fail on some GPUs for some work. dsenv warns of that, and does not refuse."""

    models: tuple[str, ...]  # the GPUs' names in the table. Without any, `when` alone decides.
    avoid: bool  # another build of the same release is preferred
    cure: Requirement | None  # an override that mends it
