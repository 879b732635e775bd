"""Put the facts to the solver's own rules, to find a clash that no line states.

A rule counts as broken only if every combination that the facts allow breaks it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dsenv.diagnose.facts import Facts
from dsenv.diagnose.possibilities import possibilities
from dsenv.model.parts import Subject
from dsenv.table.combination import Combination, Value, combine
from dsenv.table.comparisons import NVCC_TARGETS_GPU, TORCH_HAS_CODE
from dsenv.table.reasons import fill_reason
from dsenv.table.rules import NO_RELEASE, Rule

_Possible = Mapping[Subject, Sequence[Value]]
# The facts that say what each subject is.
_FACTS_OF = {
    "torch": ("torch", "torch_cuda"),
    "deepspeed": ("deepspeed",),
    "cuda": ("nvcc",),
    "gxx": ("gxx",),
    "python": ("python",),
    "driver": ("driver",),
    "glibc": ("glibc",),
}


@dataclass(frozen=True)
class BrokenRule:
    code: str
    sentence: str
    evidence: tuple[str, ...]
    is_certain: bool  # false for a rule that is only a precaution


def find_clashes(facts: Facts) -> Iterator[BrokenRule]:
    possible = possibilities(facts)
    yield from _broken_rules(facts, possible)
    yield from _broken_caps(facts, possible)


def _combinations(possible: _Possible, subjects: Collection[Subject]) -> list[Combination]:
    """Return every way in which `subjects` may be. There is none if nothing is known of one of them."""
    choices = [[(subject, value) for value in possible[subject]] for subject in subjects]
    return [combine(pairs) for pairs in itertools.product(*choices)]


def _broken_rules(facts: Facts, possible: _Possible) -> Iterator[BrokenRule]:
    for rule in facts.table.rules:
        if not rule.code or rule.ops or rule.newer_gpu:
            continue
        if "gpu" not in rule.subjects:
            if example := _breach(rule, possible):
                yield _clash(facts, rule, rule.code, example)
            continue
        for seen in facts.gpus.values():
            if example := _breach(rule, {**possible, "gpu": [seen.gpu]}):
                yield _clash(facts, rule, _code_for_gpu(rule, example), example, seen.evidence)


def _breach(rule: Rule, possible: _Possible) -> Combination | None:
    """Return one combination that breaks the rule, if they all do."""
    combinations = _combinations(possible, rule.subjects)
    if not combinations or any(map(rule.holds, combinations)):
        return None
    if rule.test == TORCH_HAS_CODE and not all(stack["torch"].archs for stack in combinations):
        return None  # the machine code of this torch is not known
    return combinations[-1]


def _code_for_gpu(rule: Rule, example: Combination) -> str:
    """One rule covers both directions: a GPU can be too new for a build, or too old."""
    if rule.test == TORCH_HAS_CODE:
        supported = example["torch"].archs
    elif rule.test == NVCC_TARGETS_GPU:
        supported = example["cuda"].targets
    else:
        return rule.code
    is_too_old = all(example["gpu"].capability < capability for capability in supported)
    return rule.code_for_old_gpu if is_too_old and rule.code_for_old_gpu else rule.code


def _broken_caps(facts: Facts, possible: _Possible) -> Iterator[BrokenRule]:
    for cap in facts.table.caps:
        for need in cap.requirements:
            version = facts.version(need.name)
            is_broken = version not in need.specifier if version else cap.needs[need.name] == NO_RELEASE
            if need.name in facts.known and is_broken and (example := _surely_applying(cap, possible)):
                yield _clash(facts, cap, cap.code, example, facts.known[need.name].evidence)


def _surely_applying(rule: Rule, possible: _Possible) -> Combination | None:
    """Return one combination that matches the rule's `when`, if they all do."""
    combinations = _combinations(possible, rule.when.subjects)
    if combinations and all(map(rule.when.matches, combinations)):
        return combinations[-1]
    return None


def _clash(facts: Facts, rule: Rule, code: str, example: Combination, *more_evidence: str) -> BrokenRule:
    reason = rule.reason
    if "torch" not in facts.known:  # only its CUDA is known, so the example's release must not be named
        reason = reason.replace("torch {torch}", "this torch")
    names = [name for subject in example for name in _FACTS_OF.get(subject, ())]
    lines = sorted(facts.known[name].evidence for name in names if name in facts.known)
    evidence = tuple(dict.fromkeys((*lines, *more_evidence)))
    return BrokenRule(code, fill_reason(reason, example), evidence, is_certain=rule.severity == "fatal")
