"""Find where the target's glibc or driver keeps a package old, or forces a build, by solving without that limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from dsenv.errors import DsenvError
from dsenv.model.hold import HeldBack
from dsenv.model.machine import Driver, Target
from dsenv.model.wheel_tags import GLIBCS, best_wheel
from dsenv.resolve.answer import Answer
from dsenv.resolve.builds.plan import Builds
from dsenv.resolve.packages import Packages
from dsenv.resolve.preferences import older_packages
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.util.log import log
from dsenv.util.text import short_list


@dataclass(frozen=True)
class MachineCost:
    """What the target's glibc, or its driver, costs."""

    sentence: str  # about the user's own packages. It is "" if it holds back only others.
    is_assumed: bool
    packages: list[HeldBack]


def machine_costs(packages: Packages, answer: Answer) -> Iterator[MachineCost]:
    """Yield what glibc and an assumed driver cost. A known driver is left to the stack's reasons."""
    target = answer.problem.target
    if answer.problem.request.is_only_stack:
        return
    searches: dict[str, Callable[[Packages, Answer], MachineCost | None]] = {"glibc": _of_glibc}
    if "driver" in target.assumed and target.gpus:
        searches["driver"] = _of_driver
    for fact, search in searches.items():
        log.debug("decided: see whether the %s holds a package back", fact)
        try:
            if cost := search(packages, answer):
                yield cost
        except DsenvError as error:  # the solve itself has succeeded
            log.debug("decided: nothing is known of that (%s)", error.code)


def still_held(previous: PreviousPins, answer: Answer) -> list[HeldBack]:
    """Return what the previous lock says is held back, if all that may cause it stays. No search would show it."""
    if previous.lock.target.machines != answer.problem.target.machines:
        return []
    before, now = previous.pypi_versions(), answer.versions
    kept = {name for name in before.keys() & now.keys() if Version(before[name]).public == now[name].public}
    concerned = {held.package for held in previous.lock.held_back}
    concerned |= {file.name for file in previous.lock.pypi if file.links.asked}
    return list(previous.lock.held_back) if concerned <= kept else []


def _of_glibc(packages: Packages, answer: Answer) -> MachineCost | None:
    target = answer.problem.target
    if target.glibc >= GLIBCS[-1]:
        return None
    machines = tuple(replace(machine, glibc=max(machine.glibc, GLIBCS[-1])) for machine in target.machines)
    loop = packages.for_target(Target(machines)).loop(for_plan=True)
    first, _ = loop.first_answer()
    if not any(_wheels_beyond(target, first)) and not answer.problem.extensions:
        return None
    better = loop.run().answer
    needs = {name: (glibc, what) for name, glibc, what in _wheels_beyond(target, better)}
    if not needs:
        return None
    affected = (older_packages(better, answer) & answer.own_packages) | (_compiled(answer) - _compiled(better))
    culprits = affected if affected and affected <= needs.keys() else needs.keys()
    glibc, what = needs[max(sorted(culprits), key=lambda name: (needs[name][0], name in answer.asked))]
    effect, cause = _effect(answer, better), f"{what} needs glibc {glibc}"
    if "glibc" in target.assumed:
        sentence = f"The assumed glibc {target.glibc} {effect}: {cause}. If your machines have that,"
    else:
        sentence = f"glibc {target.glibc} {effect}: {cause}. On a newer system or in a container,"
    names = sorted(older_packages(better, answer) & {*needs, *answer.own_packages})
    for_all = max(needed for needed, _ in needs.values())
    held = [HeldBack(name, better.versions[name].public, "glibc", str(for_all)) for name in names]
    return MachineCost(effect and f"{sentence} pass --glibc {glibc}.", "glibc" in target.assumed, held)


def _wheels_beyond(target: Target, answer: Answer) -> Iterator[tuple[str, Version, str]]:
    """Yield each package whose wheels are too new for the target, the oldest glibc that has one, and what it is."""
    python = answer.stack["python"].version
    for package in answer.packages:
        names = [wheel.filename for wheel in package.entry.wheels or ()]
        if names and not best_wheel(names, target.platform, target.glibc, python):
            usable = [glibc for glibc in GLIBCS if best_wheel(names, target.platform, glibc, python)]
            if usable:
                yield package.name, usable[0], f"the wheel of {package.name} {package.version}"
    for name, wheel in Builds(answer).prebuilt.items():
        if wheel.glibc > target.glibc:
            yield name, wheel.glibc, f"the prebuilt {name} {answer.versions[name]}"


def _of_driver(packages: Packages, answer: Answer) -> MachineCost | None:
    table, target = answer.problem.table, answer.problem.target
    newest = table.floors[max(table.floors)].linux
    lifted = _with_driver(target, newest)
    if lifted.machines == target.machines:
        return None
    loop = packages.for_target(lifted).loop(for_plan=True)
    if not older_packages(loop.first_answer()[0], answer) & answer.own_packages:
        return None
    better = loop.run().answer
    effect = _effect(answer, better)
    oldest = min((machine.driver for machine in target.machines if machine.driver), key=lambda driver: driver.version)
    sentence = f"The assumed driver {oldest} {effect}. If your machines have {newest} or newer, pass it as --driver."
    names = sorted(older_packages(better, answer) & answer.own_packages)
    held = [HeldBack(name, better.versions[name].public, "driver", str(newest)) for name in names]
    return MachineCost(effect and sentence, True, held)


def _effect(ours: Answer, better: Answer) -> str:
    """Return what is worse in our answer, as part of a sentence."""
    effects = []
    if older := sorted(older_packages(better, ours) & ours.own_packages):
        changes = [f"{name} at {ours.versions[name]} in place of {better.versions[name]}" for name in older]
        effects.append(f"holds {short_list(changes)}")
    if forced := sorted(_compiled(ours) - _compiled(better)):
        effects.append(f"forces a build of {short_list(forced)}")
    return ", and ".join(effects)


def _compiled(answer: Answer) -> set[str]:
    return {build.package for build in Builds(answer).planned() if not build.prebuilt}


def _with_driver(target: Target, driver: Driver) -> Target:
    machines = []
    for machine in target.machines:
        is_older = machine.driver is not None and machine.driver.version < Version(driver.text)
        machines.append(replace(machine, driver=driver) if is_older else machine)
    return Target(tuple(machines))
