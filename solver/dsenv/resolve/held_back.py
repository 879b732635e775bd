"""Say where the target's glibc or driver keeps a package old, or forces a build. It solves again without that limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from packaging.version import Version

from dsenv.errors import DsenvError
from dsenv.model.machine import Driver, Target
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.resolve.builds import Builds
from dsenv.resolve.locking import Locker
from dsenv.resolve.mismatches import versions_of
from dsenv.resolve.resolution import Resolution
from dsenv.resolve.stack_fit import Fit
from dsenv.resolve.stack_packages import asks_only_for_stack
from dsenv.resolve.wheel_tags import GLIBCS, best_wheel
from dsenv.util.log import log
from dsenv.util.text import short_list


def held_back(locker: Locker, fit: Fit, *, by_known_glibc: bool) -> Iterator[tuple[str, bool]]:
    """Yield each sentence, with whether the fact was only assumed. A known driver is left to the stack's reasons."""
    target = fit.problem.target
    if asks_only_for_stack(fit.problem.request):
        return
    searches: dict[str, Callable[[Locker, Fit], str]] = {}
    if by_known_glibc or "glibc" in target.assumed:
        searches["glibc"] = _by_glibc
    if "driver" in target.assumed and target.gpus:
        searches["driver"] = _by_driver
    for fact, search in searches.items():
        log.debug("decided: see whether the %s holds a package back", fact)
        try:
            if sentence := search(locker, fit):
                yield sentence, fact in target.assumed
        except DsenvError as error:  # the solve itself has succeeded
            log.debug("decided: nothing is known of that (%s)", error.code)


def _by_glibc(locker: Locker, fit: Fit) -> str:
    target = fit.problem.target
    if target.glibc >= GLIBCS[-1]:
        return ""
    freely = locker.for_target(_with_glibc(target, GLIBCS[-1])).resolve_freely(fit)
    needs = dict(_wheels_beyond(target, freely, fit.answer["python"].version))
    for name, wanted in fit.problem.extensions.items():
        newest = [row.glibc for row in wanted.extension.prebuilt if wanted.sdists[0].version in row.releases]
        if wanted.may_be_prebuilt and newest and newest[0] > target.glibc:
            needs[f"the prebuilt {name} {wanted.sdists[0].version}"] = newest[0]
    if not needs:
        return ""
    glibc = max(needs.values())
    effect = _effect(locker, fit, locker.for_target(_with_glibc(target, glibc)))
    if not effect:
        return ""
    asked = {wanted.name for wanted in fit.problem.request.wanted}
    neediest = max(needs, key=lambda what: (needs[what], not asked.isdisjoint(what.split())))
    cause = f"{neediest} needs glibc {glibc}"
    if "glibc" in target.assumed:
        return f"The assumed glibc {target.glibc} {effect}: {cause}. If your machines have that, pass --glibc {glibc}."
    return f"glibc {target.glibc} {effect}: {cause}. On a newer system or in a container, pass --glibc {glibc}."


def _wheels_beyond(target: Target, resolution: Resolution, python: Version) -> Iterator[tuple[str, Version]]:
    """Yield each package whose wheels are all too new for the target, with the oldest glibc that has one."""
    for package in resolution.values():
        names = [wheel.filename for wheel in package.entry.wheels or ()]
        if names and not best_wheel(names, target.platform, target.glibc, python):
            usable = [glibc for glibc in GLIBCS if best_wheel(names, target.platform, glibc, python)]
            if usable:
                yield f"the wheel of {package.name} {package.version}", usable[0]


def _by_driver(locker: Locker, fit: Fit) -> str:
    table, target = fit.problem.table, fit.problem.target
    newest = table.floors[max(table.floors)].linux
    lifted = locker.for_target(_with_driver(target, newest))
    if lifted.problem.target == target or not _newer_packages(fit, _versions(lifted.resolve_freely(fit))):
        return ""
    effect = _effect(locker, fit, lifted)
    oldest = min((machine.driver for machine in target.machines if machine.driver), key=lambda driver: driver.version)
    return (
        effect
        and f"The assumed driver {oldest} {effect}. If your machines have {newest} or newer, pass it as --driver."
    )


def _effect(locker: Locker, fit: Fit, lifted: Locker) -> str:
    """Return what is worse in `fit` than for the lifted target, as the middle of a sentence."""
    better = lifted.fit(for_plan=True)
    ours, theirs = versions_of(fit), versions_of(better)
    effects = []
    if newer := _newer_packages(fit, theirs):
        effects.append("holds " + short_list([f"{name} at {ours[name]} in place of {theirs[name]}" for name in newer]))
    if forced := sorted(_compiled(locker.builds(fit)) - _compiled(lifted.builds(better))):
        effects.append(f"forces a build of {short_list(forced)}")
    return ", and ".join(effects)


def _compiled(builds: Builds) -> set[str]:
    return {build.package for build in builds.planned() if not build.prebuilt}


def _versions(resolution: Resolution) -> dict[str, Version]:
    return {name: Version(package.version) for name, package in resolution.items() if package.file}


def _newer_packages(fit: Fit, versions: dict[str, Version]) -> list[str]:
    """Return the user's packages that are newer in `versions`. The stack's own reasons speak of torch's family."""
    ours = versions_of(fit)
    asked = {wanted.name for wanted in fit.problem.request.wanted} - {*PACKAGE_PARTS, *fit.problem.table.torch_family}
    return sorted(name for name in asked & ours.keys() & versions.keys() if versions[name] > ours[name])


def _with_glibc(target: Target, glibc: Version) -> Target:
    return Target(tuple(replace(machine, glibc=max(machine.glibc, glibc)) for machine in target.machines))


def _with_driver(target: Target, driver: Driver) -> Target:
    machines = []
    for machine in target.machines:
        is_older = machine.driver is not None and machine.driver.version < Version(driver.text)
        machines.append(replace(machine, driver=driver) if is_older else machine)
    return Target(tuple(machines))
