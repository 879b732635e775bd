"""Say why there is no lock, in the user's terms: which of their lines clash, and the nearest that works."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.lock.faults import KNOWN_FAULT
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.requirements import parse_requirement, without_local
from dsenv.resolve.answer import Answer
from dsenv.resolve.ask import Asker, with_facts
from dsenv.resolve.explain import demand, described
from dsenv.resolve.facts import Fact, Fault, Limit, Strength
from dsenv.resolve.nearest import pin_without_conflict, pins_without_fault
from dsenv.resolve.uv.output import CONFLICT_HEADLINE, PYPI_CONFLICT
from dsenv.resolve.uv.query import Query
from dsenv.resolve.uv.resolution import Resolution
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.binaries import NO_BINARY
from dsenv.stack.check import StackCheck
from dsenv.stack.choose import choose
from dsenv.stack.refusal import refusal
from dsenv.table.combination import Combination
from dsenv.util.text import bullet_list

_MOST_CONFLICTS = 5
_BLAMES_PYTHON = re.compile(r"Python (ABI|implementation|version)|requires Python|depends on Python")


def why_nothing_fits(asker: Asker) -> NoFitError:
    """If the packages fit each other, say which torch they need and why that cannot be had. Else name the lines."""
    problem = asker.problem
    best = choose(problem)
    if asker.is_quick:
        return asker.failures[0].error
    conflicts: list[tuple[Query, NoFitError]] = []
    notes = problem.project.noted
    noted = [
        row for row in problem.pythons for note in notes if note.name == "python" and row.version in note.specifier
    ]
    for python in dict.fromkeys((*noted, best["python"], *problem.pythons)):
        if not problem.among("python", [python]).any_answer():
            continue
        try:
            query = asker.queries.of_users_lines(problem, best | {"python": python})
            resolution = asker.resolver.resolve(query)
        except NoFitError as error:
            if error.code == PYPI_CONFLICT:
                conflicts.append((query, error))
            continue
        demanding = problem.adding(*_demands(asker.resolver, resolution, best, query.python))
        return asker.failures[0].error if demanding.any_answer() else refusal(demanding)
    # Another Python often lacks a wheel. The conflict that remains on one that has them all is the cause.
    conflicts.sort(key=lambda conflict: bool(_BLAMES_PYTHON.search(conflict[1].message)))
    return _of_lines(asker, *conflicts[0]) if conflicts else asker.failures[0].error


def _demands(resolver: PypiResolver, resolution: Resolution, best: Combination, python: Version) -> list[StackCheck]:
    """Return a pin for torch and for DeepSpeed, where the packages need another release than the best stack's."""
    demands = []
    for part in PACKAGE_PARTS:
        version = resolution[part].entry.version if part in resolution else None
        if version is None or without_local(version) == best[part].release:
            continue
        objectors = [
            package for package in resolution.values() if resolver.rules_out(package, part, best[part].release, python)
        ]
        if objectors or part == "torch":  # else the cause lies deeper, such as in a pinned triton
            names = [f"{package.name}=={package.version}" for package in objectors]
            demands.append(demand(part, without_local(version), names))
    return demands


def _of_lines(asker: Asker, query: Query, first: NoFitError) -> NoFitError:
    """Name each smallest set of the user's lines that cannot be met together."""
    messages: list[str] = []
    hints, ways = [], []
    for lines, error in islice(_clashing_lines(asker.resolver, query, first), _MOST_CONFLICTS):
        if len(lines) == 1:
            headline = f"Your requirement {lines[0]} cannot be met:"
        else:
            headline = f"Your requirements {' and '.join(lines)} cannot be met together:"
        messages.append(error.message.replace(CONFLICT_HEADLINE, headline))
        hints.append(error.hint)
        for line in lines:
            if parse_requirement(line).specifier and (nearest := pin_without_conflict(asker, lines, line)):
                ways.append(f'"{nearest}" in place of {line}')
    hint = " ".join(dict.fromkeys(filter(None, hints)))
    if ways:
        for_each = " for each" if len(messages) > 1 else ""
        hint = f"The nearest that works{for_each}:{bullet_list(ways)}\n{hint}".strip()
    return NoFitError(first.code, "\n".join(messages), hint)


def _clashing_lines(resolver: PypiResolver, query: Query, first: NoFitError) -> Iterator[tuple[list[str], NoFitError]]:
    """Yield each smallest set of lines that clash. Any other set lacks one line of each that was found."""
    lines, error = _fewest_lines(resolver, query, first)
    yield lines, error
    found = [lines]
    left_out = [{line} for line in lines]
    for without in left_out:  # it grows
        rest = replace(query, requirements=[line for line in query.requirements if line not in without])
        lines = next((known for known in found if without.isdisjoint(known)), [])
        if not lines and rest.requirements and (other := _conflict(resolver, rest)):
            lines, error = _fewest_lines(resolver, rest, other)
            found.append(lines)
            yield lines, error
        left_out += [without | {line} for line in lines if without | {line} not in left_out]


def _fewest_lines(resolver: PypiResolver, query: Query, error: NoFitError) -> tuple[list[str], NoFitError]:
    """Drop every requirement that plays no part in the conflict, and return the rest with their error."""
    kept = list(query.requirements)
    size = len(kept) // 2
    while size:
        start = 0
        while start < len(kept):
            fewer = kept[:start] + kept[start + size :]
            if fewer and (smaller := _conflict(resolver, replace(query, requirements=fewer))):
                kept, error = fewer, smaller
            else:
                start += size
        size //= 2
    return kept, error


def _conflict(resolver: PypiResolver, query: Query) -> NoFitError | None:
    try:
        resolver.resolve(query)
    except NoFitError as error:
        return error if error.code == PYPI_CONFLICT else None
    return None


def why_need_fails(asker: Asker, need: Fact, held: Sequence[Fact], answer: Answer) -> NoFitError:
    """Return the error for a fact that may not yield, and cannot hold."""
    if isinstance(need, Fault):
        hint = _nearest(asker, answer, [need])
        return NoFitError(PYPI_CONFLICT, f"Your requirements cannot be met: {described(answer, need)}.", hint)
    problem = with_facts(asker.problem, [*(fact for fact in held if fact.strength == Strength.NEEDED), need])
    return why_nothing_fits(replace(asker, problem=problem, failures=asker.failures[-1:]))


def refusal_of_faults(asker: Asker, answer: Answer, fatal: list[Fault]) -> NoFitError:
    """Return the error for an answer that is known not to work."""
    message = "Your requirements allow only what is known not to work:"
    message += bullet_list(described(answer, fault) for fault in fatal)
    nearest = _nearest(asker, answer, fatal)
    hints = [nearest] if nearest else []
    is_of_binaries = all(fault.rule.startswith(("binary-", "overlap-")) for fault in fatal)
    if is_of_binaries:
        names = list(dict.fromkeys(fault.packages[0] for fault in fatal))
        asked = [name for name in names if name in answer.asked]
        hints.append(f"{'Or do' if nearest else 'Do'} without {' and '.join(asked or names)}.")
    if any(fault.wrong_results for fault in fatal) and not answer.problem.request.ds_configs:
        hints.append("If you train with other settings, name your config with --ds-config.")
    hints.append(f"To lock it all the same, pass {' '.join(f'--accept {fault.rule}' for fault in fatal)}.")
    return NoFitError(NO_BINARY if is_of_binaries else KNOWN_FAULT, message, " ".join(hints))


def warning_of_fault(asker: Asker, answer: Answer, fault: Fault) -> str:
    text = f"{described(answer, fault)}."
    if fault.is_among(answer.problem.request.accept):
        return f"{text} You accept that."
    if isinstance(fault, Limit):
        return f"{text} That gives way to the machines, the rules, your pins or the code."
    if fault.is_told_bare:
        return text
    if nearest := _nearest(asker, answer, [fault]):
        return f"{text} Your pins keep them so. {nearest}"
    return f"{text} No change that your requirements allow mends that without another fault."


def _nearest(asker: Asker, answer: Answer, faults: list[Fault]) -> str:
    if asker.is_quick:
        return ""
    pins = dict.fromkeys(pin for fault in faults for pin in pins_without_fault(asker, answer, fault))
    return f"The nearest that works is {' or '.join(pins)}." if pins else ""
