"""Say why no stack fits."""

from __future__ import annotations

from dataclasses import replace

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.model.machine import Gpu, Machine, Target
from dsenv.model.parts import PART_TITLES, Part
from dsenv.stack.check import Given
from dsenv.stack.clash import broken_rule_sentences, smallest_clash
from dsenv.stack.problem import Problem
from dsenv.stack.rule_checks import driver_kind, rule_checks
from dsenv.stack.ways_out import pinned_part, ways_out
from dsenv.table.model import Table
from dsenv.util.text import bullet_list

_TABLE_HINT = "If it is newer than this dsenv, upgrade dsenv or add its row with --table FILE."


def check_machines(table: Table, target: Target) -> None:
    """Refuse a GPU and a driver that cannot be in one machine."""
    for machine in target.machines:
        for gpu in machine.gpus:
            generation = table.generation(gpu.capability)
            if not generation or not machine.driver or generation.runs_on(machine.driver):
                continue
            if machine.driver.branch < generation.first_driver:
                limit, branch = "need at least", generation.first_driver
            else:
                limit, branch = "are supported up to", generation.last_driver or 0
            where = f" on {machine.nodes[0]}" if machine.nodes else ""
            raise NoFitError(
                "no-stack",
                f"Driver {machine.driver} does not run {gpu}{where}: {generation.name} GPUs {limit} branch {branch}.",
                f"--driver {branch} is the nearest that runs it.",
            )


def refusal(problem: Problem) -> NoFitError:
    """Return the error for a problem that has no answer. For a cluster, it names the fewest nodes that are at odds."""
    is_cluster = any(machine.nodes for machine in problem.target.machines)
    of_machines = [given for given in problem.givens if given.is_of_machine]
    if not is_cluster or not problem.without(*of_machines).any_answer():
        return _refusal(problem)
    machines = _fewest_machines(problem)
    error = _refusal(_for_machines(problem, machines))
    names = " and ".join(machine.label for machine in machines)
    if len(machines) == 1:
        return NoFitError(error.code, f"Nothing fits {names}. {error.message}", error.hint)
    hint = f"{error.hint}\nOr solve once for each kind of node, with --nodelist."
    return NoFitError(error.code, f"{names} cannot share a stack. {error.message}", hint)


def _fewest_machines(problem: Problem) -> list[Machine]:
    kinds: dict[object, Machine] = {}
    for machine in problem.target.machines:
        driver = machine.driver and driver_kind(problem.table, machine.driver)
        kinds.setdefault((machine.glibc, driver, frozenset(gpu.capability for gpu in machine.gpus)), machine)
    machines = list(kinds.values())
    for dropped in reversed(kinds.values()):
        fewer = [machine for machine in machines if machine is not dropped]
        if fewer and not _for_machines(problem, fewer).any_answer():
            machines = fewer
    return machines


def _for_machines(problem: Problem, machines: list[Machine]) -> Problem:
    """Return the same problem for only these machines."""
    target = Target(tuple(machines))
    rule_names = {rule.name for rule in problem.table.rules}
    for_any_machine = [check for check in problem.checks if not (check.given and check.name in rule_names)]
    for_these = [check for check in rule_checks(problem.table, target, problem.ops) if check.given]
    return replace(problem, target=target).with_checks((*for_any_machine, *for_these))


def _refusal(problem: Problem) -> NoFitError:
    clash = smallest_clash(problem)
    givens = clash.givens
    if [given.kind for given in givens] == ["driver"]:  # too old for everything: the oldest toolkit shows by how much
        clash = clash.among("cuda", [min(clash.options["cuda"], key=lambda toolkit: toolkit.version)])
    sentences = broken_rule_sentences(clash)
    ways = ways_out(problem, givens)
    hints = [f"The nearest that works:{bullet_list(ways)}"] if ways else []
    if len(givens) == 1 and not (ways and sentences) and _may_be_newer_than_table(problem, givens[0]):
        hints.append(_TABLE_HINT)
    if any(isinstance(given.value, Gpu) and given.value.capability.is_embedded for given in givens):
        hints = ["That is a Jetson. It needs NVIDIA's own build of torch, which dsenv does not install."]
    hint = "\n".join(hints) or "No release in the table supports it."
    return NoFitError("no-stack", _message(problem, givens, sentences), hint)


def _message(problem: Problem, givens: list[Given], sentences: list[str]) -> str:
    names = " and ".join(given.label for given in givens) or "this platform"
    if len(givens) == 1 and not sentences:
        message = f"The table has nothing that matches {names} on {problem.target.platform}."
        part = pinned_part(problem, givens[0])
        if part and (releases := _releases(problem, part)):
            message += f" It covers {PART_TITLES[part]} {releases[0]} to {releases[-1]}."
        return message
    headline = f"No stack fits {names} together" if len(givens) > 1 else f"No stack fits {names}"
    return f"{headline}:{bullet_list(sentences)}" if sentences else f"{headline}."


def _releases(problem: Problem, part: Part) -> list[Version]:
    return sorted(row.release for row in problem.options[part])


def _may_be_newer_than_table(problem: Problem, given: Given) -> bool:
    if isinstance(given.value, Gpu):
        return problem.table.generation(given.value.capability) is None
    part = pinned_part(problem, given)
    if part is None:
        return False
    named = given.value
    return not isinstance(named, Version) or any(release < named for release in _releases(problem, part))
