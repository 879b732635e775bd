"""Find the nearest requests that would work, for the hint of a refusal."""

from __future__ import annotations

from dataclasses import replace

from packaging.version import Version

from dsenv.model.machine import Driver, Target
from dsenv.model.parts import PACKAGE_PARTS, Part
from dsenv.model.request import PYPI
from dsenv.stack.check import Given
from dsenv.stack.problem import Problem
from dsenv.stack.rule_checks import rule_checks
from dsenv.table.combination import Combination
from dsenv.table.model import Table


def ways_out(problem: Problem, clashing: list[Given]) -> list[str]:
    """Return one change for each of the clashing givens that is enough on its own, or else one change of several."""
    ways = [_way_around(problem, given) for given in clashing]
    if not any(ways):
        ways = [_without_several_pins(problem)]
    return [way for way in ways if way]


def pinned_part(problem: Problem, given: Given) -> Part | None:
    """Return the part whose version `given` pins, if it is such a pin."""
    return next((part for part in problem.options if part == given.kind), None)


def _summary(answer: Combination) -> str:
    source = "" if answer["torch"].index == PYPI else " from the PyTorch index"
    return f"torch {answer['torch']}{source}, DeepSpeed {answer['deepspeed']}"


def _way_around(problem: Problem, given: Given) -> str | None:
    answer = problem.without(given).best_answer()
    if answer is None:
        return None
    if part := pinned_part(problem, given):
        return _nearest_version(problem, part, given)
    if isinstance(given.value, Driver):
        return _nearest_driver(problem, given, given.value)
    if given.kind == "glibc":
        return f"--glibc {answer['torch'].glibc}, on a newer system or in a container ({_summary(answer)})"
    if given.kind != "gpu":
        return f"without {given.label} ({_summary(answer)})"
    if len(problem.target.gpus) > 1:
        return f"a separate lock for {given.label} (the rest gets {_summary(answer)})"
    return None


def _nearest_version(problem: Problem, part: Part, pin: Given) -> str | None:
    relaxed = problem.without(pin)
    for release in _releases_by_distance(problem, part, pin):
        answer = relaxed.at_release(part, release).best_answer()
        if answer is None:
            continue
        if part == "torch" and answer["torch"].index != PYPI:
            instead = f'"torch=={answer["torch"]}"'
        elif part in PACKAGE_PARTS:
            instead = f'"{part}=={release}"'
        else:
            instead = f"--{part} {release}"
        return f"{instead} in place of {pin.label} ({_summary(answer)})"
    return None


def _releases_by_distance(problem: Problem, part: Part, pin: Given) -> list[Version]:
    """Return the part's releases, nearest to the pinned ones first.

    Of two that are equally near, the newer is first.
    """
    releases = sorted({row.release for row in problem.options[part]})
    only_the_pin = problem.with_checks(check for check in problem.checks if check.given == pin)
    pinned = [at for at, release in enumerate(releases) if only_the_pin.at_release(part, release).any_answer()]
    if not pinned:  # measure from where the named version would stand
        named = pin.value
        pinned = [sum(release < named for release in releases) if isinstance(named, Version) else len(releases)]
    distance = {release: min(abs(at - other) for other in pinned) for at, release in enumerate(releases)}
    return sorted(releases, key=lambda release: (distance[release], -releases.index(release)))


def _nearest_driver(problem: Problem, given: Given, old: Driver) -> str | None:
    """Try the oldest driver of each CUDA major version in place of `old`."""
    table = problem.table
    for major in sorted(table.floors):
        new = table.floors[major].like(old)
        target = _with_driver(problem.target, old, new)
        if not _drivers_run_gpus(table, target):
            continue
        checks = [
            check for check in rule_checks(table, target, problem.ops) if check.given and check.given.value == new
        ]
        if answer := problem.without(given).adding(*checks).best_answer():
            return f"--driver {new}, after upgrading the driver ({_summary(answer)})"
    return None


def _with_driver(target: Target, old: Driver, new: Driver) -> Target:
    machines = [replace(machine, driver=new) if machine.driver == old else machine for machine in target.machines]
    return Target(tuple(machines))


def _drivers_run_gpus(table: Table, target: Target) -> bool:
    for machine in target.machines:
        if machine.driver and not all(table.driver_runs(machine.driver, gpu) for gpu in machine.gpus):
            return False
    return True


def _without_several_pins(problem: Problem) -> str | None:
    """Name the fewest pins to drop together, for when several clashes overlap and no single change is enough."""
    asked = [given for given in problem.givens if not given.is_of_machine]
    dropped = list(asked)
    for given in asked:
        fewer = [other for other in dropped if other != given]
        if problem.without(*fewer).best_answer():
            dropped = fewer
    answer = problem.without(*dropped).best_answer()
    if not dropped or answer is None:
        return None
    return f"without {' and '.join(given.label for given in dropped)} ({_summary(answer)})"
