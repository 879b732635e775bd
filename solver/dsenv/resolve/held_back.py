"""Say where the target's glibc or driver keeps a package old, or forces a build. It solves again without that limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from dsenv.errors import DsenvError
from dsenv.model.machine import Driver, Target
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.wheel_tags import GLIBCS, best_wheel
from dsenv.resolve.builds.plan import Builds
from dsenv.resolve.locking import Locker
from dsenv.resolve.mismatches import versions_of
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.stack_fit import Fit
from dsenv.resolve.stack_packages import asks_only_for_stack
from dsenv.resolve.uv.resolution import Resolution
from dsenv.util.log import log
from dsenv.util.text import short_list


@dataclass(frozen=True)
class Limit:
    sentence: str  # what it costs the user's own packages. It is "" if it holds back only others.
    is_assumed: bool  # the fact behind it
    packages: dict[str, str]  # each package that it keeps old, with the reason


def held_back(locker: Locker, fit: Fit) -> Iterator[Limit]:
    """Yield what glibc and an assumed driver do. A known driver is left to the stack's reasons."""
    target = fit.problem.target
    if asks_only_for_stack(fit.problem.request):
        return
    searches: dict[str, Callable[[Locker, Fit], Limit | None]] = {"glibc": _by_glibc}
    if "driver" in target.assumed and target.gpus:
        searches["driver"] = _by_driver
    for fact, search in searches.items():
        log.debug("decided: see whether the %s holds a package back", fact)
        try:
            if limit := search(locker, fit):
                yield limit
        except DsenvError as error:  # the solve itself has succeeded
            log.debug("decided: nothing is known of that (%s)", error.code)


def still_held(previous: PreviousPins, fit: Fit) -> dict[str, str]:
    """Return what the previous lock says of the packages that it still holds. With them kept, no search shows that."""
    if previous.lock.target.machines != fit.problem.target.machines:
        return {}
    before, now = previous.pypi_versions(), _versions(fit.resolution)
    kept = [name for name in before.keys() & now.keys() if Version(before[name]) == now[name]]
    return {name: why for name, why in previous.lock.held_back if name in kept}


def _by_glibc(locker: Locker, fit: Fit) -> Limit | None:
    target = fit.problem.target
    if target.glibc >= GLIBCS[-1]:
        return None
    freely = locker.for_target(_with_glibc(target, GLIBCS[-1])).resolve_freely(fit)
    beyond = dict(_wheels_beyond(target, freely, fit.answer["python"].version))
    needs = {f"the wheel of {name} {freely[name].version}": glibc for name, glibc in beyond.items()}
    for name, wanted in fit.problem.extensions.items():
        newest = [row.glibc for row in wanted.extension.prebuilt if wanted.sdists[0].version in row.releases]
        if wanted.may_be_prebuilt and newest and newest[0] > target.glibc:
            needs[f"the prebuilt {name} {wanted.sdists[0].version}"] = newest[0]
    if not needs:
        return None
    glibc = max(needs.values())
    effect, newer = _effect(locker, fit, locker.for_target(_with_glibc(target, glibc)))
    asked = {wanted.name for wanted in fit.problem.request.wanted}
    neediest = max(needs, key=lambda what: (needs[what], not asked.isdisjoint(what.split())))
    cause = f"{neediest} needs glibc {glibc}"
    packages = {name: f"{version} needs glibc {beyond.get(name, glibc)}" for name, version in newer.items()}
    packages = {name: why for name, why in packages.items() if name in beyond or name in asked}
    if "glibc" in target.assumed:
        sentence = f"The assumed glibc {target.glibc} {effect}: {cause}. If your machines have that,"
    else:
        sentence = f"glibc {target.glibc} {effect}: {cause}. On a newer system or in a container,"
    return Limit(effect and f"{sentence} pass --glibc {glibc}.", "glibc" in target.assumed, packages)


def _wheels_beyond(target: Target, resolution: Resolution, python: Version) -> Iterator[tuple[str, Version]]:
    """Yield each package whose wheels are all too new for the target, with the oldest glibc that has one."""
    for package in resolution.values():
        names = [wheel.filename for wheel in package.entry.wheels or ()]
        if names and not best_wheel(names, target.platform, target.glibc, python):
            usable = [glibc for glibc in GLIBCS if best_wheel(names, target.platform, glibc, python)]
            if usable:
                yield package.name, usable[0]


def _by_driver(locker: Locker, fit: Fit) -> Limit | None:
    table, target = fit.problem.table, fit.problem.target
    newest = table.floors[max(table.floors)].linux
    lifted = locker.for_target(_with_driver(target, newest))
    if lifted.problem.target == target or not _newer_packages(fit, _versions(lifted.resolve_freely(fit))):
        return None
    effect, newer = _effect(locker, fit, lifted)
    oldest = min((machine.driver for machine in target.machines if machine.driver), key=lambda driver: driver.version)
    sentence = f"The assumed driver {oldest} {effect}. If your machines have {newest} or newer, pass it as --driver."
    packages = {name: f"{newer[name]} needs a newer driver than {oldest}" for name in _newer_packages(fit, newer)}
    return Limit(effect and sentence, True, packages)


def _effect(locker: Locker, fit: Fit, lifted: Locker) -> tuple[str, dict[str, Version]]:
    """Return what is worse in `fit` than for the lifted target, as part of a sentence, and what is newer there."""
    better = lifted.fit(for_plan=True)
    ours, theirs = versions_of(fit), versions_of(better)
    effects = []
    if newer := _newer_packages(fit, theirs):
        effects.append("holds " + short_list([f"{name} at {ours[name]} in place of {theirs[name]}" for name in newer]))
    if forced := sorted(_compiled(locker.builds(fit)) - _compiled(lifted.builds(better))):
        effects.append(f"forces a build of {short_list(forced)}")
    moved = {name: version for name, version in theirs.items() if version > ours.get(name, version)}
    return ", and ".join(effects), moved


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
