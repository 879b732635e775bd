"""Solve several environments, on the same versions wherever that can be.

Each one starts from the versions of those before it. Where they still differ, the others try to follow.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.context import Context
from dsenv.errors import DsenvError, NoFitError
from dsenv.lock.model import Lock, Locks
from dsenv.model.machine import Target
from dsenv.model.request import Request
from dsenv.resolve.fixes import solve_again
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.resolve.previous.sources import KeptSources
from dsenv.resolve.solve import solve_lock
from dsenv.stack.model import NO_FIXES
from dsenv.util.log import log
from dsenv.util.progress import SILENT, Advance, Progress


@dataclass(frozen=True)
class EnvironmentRequest:
    """What one environment is solved for."""

    target: Target
    request: Request
    previous: Lock | None = None
    beside: tuple[Lock, ...] = ()  # all environments of the previous file


@dataclass(frozen=True)
class Upgrade:
    everything: bool = False
    packages: Collection[str] = ()
    change_source: Collection[str] = ()  # the packages, indexes and channels whose pins may come from elsewhere


def solve_environments(
    context: Context, env_requests: Mapping[str, EnvironmentRequest], kept: Locks, base: Path, upgrade: Upgrade
) -> Locks:
    """Return a lock for each request. `kept` has the file's other environments, which stay as they are."""
    locks: Locks = {}
    # Those with pins to keep come first, and one without a GPU last, as it can follow any other.
    for name in sorted(
        env_requests, key=lambda name: (not env_requests[name].previous, not env_requests[name].target.gpus)
    ):
        own = replace(context, progress=_Labelled(context.progress, name)) if len(env_requests) > 1 else context
        others = [*locks.values(), *([] if upgrade.everything else kept.values())]
        try:
            locks[name] = _solve_one(own, env_requests[name], others, base, _for_one(upgrade, name, env_requests))
        except DsenvError as error:
            if len(env_requests) == 1:
                raise
            raise type(error)(error.code, f"In the environment {name}: {error.message}", error.hint) from error
    if len(env_requests) > 1:
        locks = _Agreement(replace(context, progress=SILENT), env_requests, base, upgrade).reach(locks)
    return {name: replace(locks[name], name=name) for name in env_requests}


def _for_one(upgrade: Upgrade, name: str, env_requests: Mapping[str, EnvironmentRequest]) -> Upgrade:
    """Leave out the packages that only other environments have, which would get a warning."""
    locks = {other: env_request.previous for other, env_request in env_requests.items() if env_request.previous}
    lacking = {other: PreviousPins(lock, upgrade.packages).unknown_upgrades() for other, lock in locks.items()}
    elsewhere = [
        package for package in lacking.get(name, ()) if not all(package in names for names in lacking.values())
    ]
    return replace(upgrade, packages=[package for package in upgrade.packages if package not in elsewhere])


def _solve_one(
    context: Context, env_request: EnvironmentRequest, others: list[Lock], base: Path, upgrade: Upgrade
) -> Lock:
    shared = {name: str(version) for lock in reversed(others) for name, version in releases(lock).items()}
    pins = None
    if env_request.previous and not upgrade.everything:
        own = {*releases(env_request.previous), *map(canonicalize_name, upgrade.packages)}
        pins = PreviousPins(env_request.previous, upgrade.packages, {key: shared[key] for key in shared.keys() - own})
    elif others:
        pins = PreviousPins(others[0], (), shared, is_own=False)
    sources = KeptSources.of(env_request.previous, upgrade.change_source, env_request.beside)
    if with_fixes := env_request.previous or next(iter(others), None):
        return solve_again(
            context, env_request.target, env_request.request, base, with_fixes, pins, upgrade.packages, sources
        )
    return solve_lock(context, env_request.target, env_request.request, base, pins, NO_FIXES, sources)


def releases(lock: Lock) -> dict[str, Version]:
    """Return the release of Python, and of each package from an index."""
    return {file.name: Version(file.release) for file in lock.pypi} | {"python": Version(lock.stack.python)}


def differing(locks: Collection[Lock]) -> dict[str, set[Version]]:
    """Return each package that the locks have in more than one release."""
    found: dict[str, set[Version]] = {}
    for lock in locks:
        for name, version in releases(lock).items():
            found.setdefault(name, set()).add(version)
    return {name: versions for name, versions in found.items() if len(versions) > 1}


@dataclass(frozen=True)
class _Agreement:
    context: Context
    env_requests: Mapping[str, EnvironmentRequest]
    base: Path
    upgrade: Upgrade

    def reach(self, locks: Locks) -> Locks:
        """Try the oldest of each package's releases on all, and then the newest. Keep what lessens the differences."""
        for pick in (min, max):
            goals = {name: pick(versions) for name, versions in differing(locks.values()).items()}
            goals = {name: version for name, version in goals.items() if self._has_moved(name, locks)}
            trial = self._all_following(locks, goals)
            before, after = differing(locks.values()), differing(trial.values())
            reached = {name: goal for name, goal in goals.items() if len(after.get(name, ())) < len(before[name])}
            if reached and reached != goals:  # nothing is to move for a goal that was missed
                trial = self._all_following(locks, reached)
            if _spread(trial) < _spread(locks):
                locks = trial
        return locks

    def _all_following(self, locks: Locks, goals: dict[str, Version]) -> Locks:
        return {name: self._following(name, lock, goals) for name, lock in locks.items()}

    def _has_moved(self, package: str, locks: Locks) -> bool:
        """A difference that the previous lock had already was tried when that was solved."""
        return any(releases(lock).get(package) != self._kept(name).get(package) for name, lock in locks.items())

    def _kept(self, name: str) -> dict[str, Version]:
        previous = self.env_requests[name].previous
        return releases(previous) if previous and not self.upgrade.everything else {}

    def _following(self, name: str, lock: Lock, goals: dict[str, Version]) -> Lock:
        """Return the lock with as many of the `goals` as it can have. No reviewed pin goes back for another's sake."""
        now, kept = releases(lock), self._kept(name)
        wanted = {
            key: goal for key, goal in goals.items() if now.get(key, goal) != goal and goal >= kept.get(key, goal)
        }
        if not wanted:
            return lock
        log.debug("decided: see whether %s can follow the others in %s", name, ", ".join(wanted))
        pins = PreviousPins(lock, (), {key: str(goal) for key, goal in wanted.items()})
        try:
            sources = KeptSources.of(lock, lock.released)
            trial = solve_again(
                self.context, lock.target, self.env_requests[name].request, self.base, lock, pins, (), sources
            )
        except NoFitError:
            return lock
        floors = now | {key: min(goal, now[key]) for key, goal in wanted.items()}
        asked = {file.name for file in lock.pypi if file.links.asked}
        has_sunk = any(version < floors[key] for key, version in releases(trial).items() if key in asked)
        return lock if has_sunk else trial


def _spread(locks: Locks) -> int:
    return sum(len(versions) - 1 for versions in differing(locks.values()).values())


class _Labelled(Progress):
    """Names the environment in each step."""

    def __init__(self, progress: Progress, name: str) -> None:
        self.progress = progress
        self.name = name

    def warn(self, message: str) -> None:
        self.progress.warn(message)

    @contextmanager
    def step(self, title: str, total: int | None = None, unit: str = "") -> Iterator[Advance]:
        with self.progress.step(f"{self.name}: {title}", total, unit) as advance:
            yield advance
