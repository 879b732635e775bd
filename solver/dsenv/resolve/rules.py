"""Turn the table's rules that an answer breaks into facts."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.version import Version

from dsenv.model.parts import PACKAGE_PARTS, Part
from dsenv.model.request import PYPI
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Case, Clash, Party, Strength
from dsenv.table.combination import combine
from dsenv.table.conditions import TORCH_CUDA, is_within
from dsenv.table.rows import cuda_of_variant
from dsenv.table.rules import Rule


def broken_rules(answer: Answer) -> Iterator[Clash]:
    for rule in answer.problem.table.packages.rules:
        if rule.only_pypi and answer.stack["torch"].index != PYPI:
            continue
        if unmet := rule.unmet(answer.versions, has_gpu=bool(answer.problem.target.gpus)):
            yield Clash(
                strength=Strength[rule.severity.upper()],
                rule=rule.name,
                packages=rule.packages(unmet),
                reason=rule.reason,
                wrong_results=rule.wrong_results,
                cases=tuple(_case(answer, rule, name) for name in unmet),
            )


def _case(answer: Answer, rule: Rule, unmet: str) -> Case:
    """Return the releases that match the rule's `when`, and do not meet its need of `unmet`."""
    inescapable = {key: rule.inescapable(key) for key in rule.when}

    def party(name: str) -> Party:
        def offends(version: Version) -> bool:
            values = _values(name, version)
            if unmet in values and is_within(values[unmet], rule.needs[unmet]):
                return False
            return all(is_within(values[key], inescapable[key]) for key in values.keys() & inescapable.keys())

        return answer.party(name, offends)

    names = dict.fromkeys("torch" if key == TORCH_CUDA else key for key in (unmet, *rule.when))
    return Case(tuple(map(party, names)), rule.reason)


def _values(name: str, version: Version) -> dict[str, Version]:
    """Return what a rule can ask about one version of a package."""
    if name != "torch":
        return {name: version}
    return {name: version, TORCH_CUDA: cuda_of_variant(version.local or "cpu") or Version("0")}


def broken_caps(answer: Answer) -> Iterator[Clash]:
    for cap in answer.problem.table.caps:
        if not cap.when.applies(answer.stack):
            continue
        for need in cap.requirements:
            if need.name in answer.versions and not is_within(answer.versions[need.name], need.specifier):
                yield _of_cap(answer, cap, need.name)


def _of_cap(answer: Answer, cap: Rule, name: str) -> Clash:
    def party(part: Part) -> Party:
        rows = answer.problem.options[part]
        capped = {row.version for row in rows if cap.when.matches(answer.stack | combine([(part, row)]))}
        return answer.party(part, capped.__contains__)

    parts = [part for part in PACKAGE_PARTS if part in cap.when.subjects]
    beyond = answer.party(name, lambda version: not is_within(version, cap.needs[name]))
    case = Case((beyond, *map(party, parts)), cap.explain(answer.stack))
    return Clash(strength=Strength.NEEDED, rule=cap.name, packages=(*parts, name), reason=case.reason, cases=(case,))
