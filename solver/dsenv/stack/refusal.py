"""Say why no stack fits, and what nearest request would."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.model.machine import Driver, Machine, Target
from dsenv.model.request import PYPI
from dsenv.stack.checks import NAMES, rule_checks
from dsenv.stack.problem import Problem
from dsenv.stack.search import Check, Fact
from dsenv.table.model import Table
from dsenv.table.rows import Torch
from dsenv.table.rules import FACTS, PARTS, Binding

TABLE_HINT = "If it is newer than this dsenv, upgrade dsenv or add its row with --table FILE."


def check_machines(table: Table, target: Target) -> None:
    """Refuse a GPU and a driver that cannot be in one machine."""
    for machine in target.machines:
        for gpu in machine.gpus:
            generation = table.generation(gpu.capability)
            if generation and machine.driver and not generation.runs_on(machine.driver):
                too_old = machine.driver.branch < generation.first_driver
                branch = generation.first_driver if too_old else generation.last_driver
                raise NoFitError(
                    "no-stack",
                    f"Driver {machine.driver} does not run {gpu}{f' on {machine.nodes[0]}' if machine.nodes else ''}: "
                    f"{generation.name} GPUs "
                    f"{'need at least' if too_old else 'are supported up to'} branch {branch}.",
                    f"--driver {branch} is the nearest that runs it.",
                )


def smallest_clash(problem: Problem) -> Problem:
    """The same dead end with only the checks that it takes. Whole facts go first, then single rules."""
    # CPU builds would add a sentence to every refusal. They matter only if nothing else was asked for.
    with_cuda = problem.among(torch=[torch for torch in problem.pools["torch"] if torch.cuda])
    if problem.target.gpus and with_cuda.keeping(check for check in problem.checks if not check.explain).any_answer():
        problem = with_cuda
    for fact in reversed(_facts(problem)):
        without = problem.keeping(check for check in problem.checks if check.fact != fact)
        problem = problem if without.any_answer() else without
    for dropped in reversed(problem.checks):
        without = problem.keeping(check for check in problem.checks if check is not dropped)
        problem = problem if without.any_answer() else without
    return problem


def reasons(clash: Problem) -> list[str]:
    """One sentence for each rule of a smallest clash, about the best stack that only this rule forbids."""
    sentences = []
    for rule in clash.checks:
        example = clash.keeping(check for check in clash.checks if check is not rule).any_answer()
        if rule.explain and example:
            sentences.append(rule.explain(example))
    return list(dict.fromkeys(sentences))


def _facts(problem: Problem) -> list[Fact]:
    return list(dict.fromkeys(check.fact for check in problem.checks if check.fact))


def _for_machines(problem: Problem, machines: list[Machine]) -> Problem:
    target, rules = Target(tuple(machines)), {rule.name for rule in problem.table.rules}
    others = (check for check in problem.checks if not (check.fact and check.name in rules))
    own = (check for check in rule_checks(problem.table, target, problem.ops) if check.fact)
    checks = tuple(check for check in (*others, *own) if check.parts <= problem.pools.keys())
    return replace(problem, target=target, checks=checks)


def refuse(problem: Problem) -> NoFitError:
    """In a cluster, it names the fewest nodes that cannot share a stack."""
    machines = list(problem.target.machines)
    anywhere = problem.keeping(check for check in problem.checks if not (check.fact and check.fact.kind in FACTS))
    if not any(machine.nodes for machine in machines) or not anywhere.any_answer():
        return _refuse(problem)
    for dropped in reversed(problem.target.machines):
        fewer = [machine for machine in machines if machine is not dropped]
        machines = fewer if fewer and not _for_machines(problem, fewer).any_answer() else machines
    who, error = " and ".join(machine.label for machine in machines), _refuse(_for_machines(problem, machines))
    if len(machines) == 1:
        return NoFitError(error.code, f"Nothing fits {who}. {error.message}", error.hint)
    hint = f"{error.hint}\nOr solve once for each kind of node, with --nodelist."
    return NoFitError(error.code, f"{who} cannot share a stack. {error.message}", hint)


def _refuse(problem: Problem) -> NoFitError:
    clash = smallest_clash(problem)
    facts = _facts(clash)
    if [fact.kind for fact in facts] == ["driver"]:  # too old for everything: the oldest toolkit shows by how much
        clash = clash.among(cuda=[min(clash.pools["cuda"], key=_release)])
    sentences = reasons(clash)
    names = " and ".join(fact.label for fact in facts) or "this platform"
    if len(facts) == 1 and not sentences:
        message = f"The table has nothing that matches {names} on {problem.target.platform}."
        if known := sorted(map(_release, problem.pools.get(facts[0].kind, ()))):
            message += f" It covers {NAMES[facts[0].kind]} {known[0]} to {known[-1]}."
    else:
        headline = f"No stack fits {names}{' together' if len(facts) > 1 else ''}"
        message = headline + (":" + "".join(f"\n  - {sentence}" for sentence in sentences) if sentences else ".")
    ways = [way for fact in facts for way in _ways_out(problem, fact)] or list(_without_pins(problem))
    hint = "The nearest that works:" + "".join(f"\n  - {way}" for way in ways) if ways else ""
    if len(facts) == 1 and (not ways or not sentences) and _may_be_newer(problem, facts[0]):
        hint = f"{hint}\n{TABLE_HINT}".strip()
    return NoFitError("no-stack", message, hint or "No release in the table supports it.")


def _may_be_newer(problem: Problem, fact: Fact) -> bool:
    unknown = [str(gpu) for gpu in problem.target.gpus if not problem.table.generation(gpu.capability)]
    if fact.kind not in PARTS:
        return fact.label in unknown
    return _place(sorted(map(_release, problem.pools.get(fact.kind, ()))), fact.label) > 0


def _summary(answer: Binding) -> str:
    index = "" if answer["torch"].index == PYPI else " from the PyTorch index"
    return f"torch {answer['torch']}{index}, DeepSpeed {answer['deepspeed']}"


def _ways_out(problem: Problem, fact: Fact) -> Iterator[str]:
    relaxed = problem.keeping(check for check in problem.checks if check.fact != fact)
    if not (answer := relaxed.best_answer()):
        return
    if fact.kind in PARTS:
        yield _nearest_version(relaxed, fact, [check for check in problem.checks if check.fact == fact])
    elif fact.kind == "driver":
        yield from _nearest_driver(problem, fact)
    elif fact.kind == "glibc":
        yield f"--glibc {answer['torch'].glibc}, on a newer system or in a container ({_summary(answer)})"
    elif fact.kind != "gpu":
        yield f"without {fact.label} ({_summary(answer)})"
    elif len(problem.target.gpus) > 1:
        yield f"a separate lock for {fact.label} (the rest gets {_summary(answer)})"


def _release(row: object) -> Version:
    version: Version = row.release if isinstance(row, Torch) else row.version  # type: ignore[attr-defined]
    return version


def _nearest_version(relaxed: Problem, fact: Fact, pins: list[Check]) -> str:
    part, rows = fact.kind, relaxed.pools[fact.kind]
    versions = sorted({_release(row) for row in rows})
    pinned = [row for row in rows if relaxed.among(**{part: [row]}).keeping(pins).any_answer()]
    # Where the pin matches no row, the number in its label says where it would stand.
    places = [versions.index(_release(row)) for row in pinned] or [_place(versions, fact.label)]
    distance = {version: min(abs(position - at) for at in places) for position, version in enumerate(versions)}
    for version in sorted(versions, key=lambda version: (-distance[version], version), reverse=True):
        if answer := relaxed.among(**{part: [row for row in rows if _release(row) == version]}).best_answer():
            break
    assert answer  # `relaxed` has an answer, and it has one of these versions
    if part in ("torch", "deepspeed"):
        exact = answer[part] if part == "torch" and answer[part].index != PYPI else version
        return f'"{part}=={exact}" in place of {fact.label} ({_summary(answer)})'
    return f"--{part} {version} in place of {fact.label} ({_summary(answer)})"


def _place(versions: list[Version], label: str) -> int:
    number = re.search(r"\d+(\.\d+)*", label)
    return sum(version < Version(number[0]) for version in versions) if number else len(versions)


def _nearest_driver(problem: Problem, fact: Fact) -> Iterator[str]:
    def upgraded(machine: Machine, driver: Driver) -> Machine:
        return replace(machine, driver=driver) if f"driver {machine.driver}" == fact.label else machine

    old = next(machine.driver for machine in problem.target.machines if f"driver {machine.driver}" == fact.label)
    assert old
    others = [check for check in problem.checks if check.fact != fact]
    for floor in (problem.table.floors[major].on(old) for major in sorted(problem.table.floors)):
        target = Target(tuple(upgraded(machine, floor) for machine in problem.target.machines))
        try:
            check_machines(problem.table, target)
        except NoFitError:
            continue
        new = Fact("driver", f"driver {floor}")
        checks = [check for check in rule_checks(problem.table, target, problem.ops) if check.fact == new]
        if answer := problem.keeping([*others, *checks]).best_answer():
            yield f"--driver {floor}, after upgrading the driver ({_summary(answer)})"
            return


def _without_pins(problem: Problem) -> Iterator[str]:
    """For when several clashes overlap, so that no single change is enough."""
    asked = [fact for fact in _facts(problem) if fact.kind not in FACTS]
    dropped = list(asked)

    def without(facts: list[Fact]) -> Binding | None:
        return problem.keeping(check for check in problem.checks if check.fact not in facts).best_answer()

    for fact in asked:
        fewer = [other for other in dropped if other != fact]
        dropped = fewer if without(fewer) else dropped
    if dropped and (answer := without(dropped)):
        yield f"without {' and '.join(fact.label for fact in dropped)} ({_summary(answer)})"
