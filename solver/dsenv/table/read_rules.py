"""Read the table's `rule`, `cap`, `defect` and `caution` sections."""

from __future__ import annotations

import string

from packaging.requirements import Requirement

from dsenv.model.parts import MACHINE_FACTS, Subject
from dsenv.table.comparisons import COMPARISONS
from dsenv.table.conditions import Condition, read_condition
from dsenv.table.reasons import blanks_for
from dsenv.table.rules import Cap, Caution, Defect, Rule
from dsenv.util.schema import Element

_COMMON_KEYS = ("code", "reason", "source", "when")


def read_rule(key: Element, row: Element) -> Rule:
    row.only(*_COMMON_KEYS, "needs", "test", "ops", "newer-gpu", "precaution", "code-for-old-gpu")
    rule = Rule(
        name=key.text(),
        code=row["code"].text(""),
        reason=row["reason"].text(),
        source=row["source"].text(),
        when=read_condition(row["when"]),
        needs=read_condition(row["needs"]),
        test=row["test"].choice(COMPARISONS) if row["test"] else "",
        ops=row["ops"].texts(),
        newer_gpu=row["newer-gpu"].flag(),
        precaution=row["precaution"].flag(),
        code_for_old_gpu=row["code-for-old-gpu"].text(""),
    )
    machine_facts = rule.subjects.intersection(MACHINE_FACTS)
    if rule.subjects == machine_facts or len(machine_facts) > 1:
        row.fail("must concern a part of the stack, and at most one of gpu, driver and glibc")
    _check_blanks(row["reason"], rule.subjects)
    return rule


def read_cap(key: Element, row: Element) -> Cap:
    row.only(*_COMMON_KEYS, "requirement", "precaution")
    return Cap(
        name=key.text(),
        code=row["code"].text(""),
        reason=row["reason"].text(),
        source=row["source"].text(),
        when=_condition_on_parts(row),
        requirement=row["requirement"].parse(Requirement),
        precaution=row["precaution"].flag(),
    )


def read_defect(key: Element, row: Element) -> Defect:
    row.only(*_COMMON_KEYS, "package")
    return Defect(
        name=key.text(),
        code=row["code"].text(""),
        reason=row["reason"].text(),
        source=row["source"].text(),
        when=_condition_on_parts(row),
        package=row["package"].text(),
    )


def read_caution(key: Element, row: Element) -> Caution:
    row.only(*_COMMON_KEYS, "models", "avoid", "cure")
    when = read_condition(row["when"])
    if when.subjects - {"gpu"} != {"torch"}:
        row["when"].fail("must name torch, and besides at most the GPU")
    _check_blanks(row["reason"], when.subjects | {"gpu"})
    return Caution(
        name=key.text(),
        code=row["code"].text(""),
        reason=row["reason"].text(),
        source=row["source"].text(),
        when=when,
        models=row["models"].texts(),
        avoid=row["avoid"].flag(),
        cure=row["cure"].maybe(Requirement),
    )


def _condition_on_parts(row: Element) -> Condition:
    when = read_condition(row["when"])
    if not when.subjects or when.subjects.intersection(MACHINE_FACTS):
        row["when"].fail("must name parts of the stack only")
    _check_blanks(row["reason"], when.subjects)
    return when


def _check_blanks(reason: Element, subjects: frozenset[Subject]) -> None:
    """Refuse a blank that could not be filled in, or that would reach into an object as {torch.__class__} does."""
    known = blanks_for(subjects)
    pieces = reason.parse(lambda text: list(string.Formatter().parse(text)))
    for _, blank, format_spec, conversion in pieces:
        if blank is not None and (blank not in known or format_spec or conversion):
            reason.fail(f"{{{blank}}} cannot be filled in here", f"Known: {', '.join(sorted(known))}.")
