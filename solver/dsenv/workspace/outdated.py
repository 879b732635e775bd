"""`dsenv outdated`: the newer releases, how far an upgrade would get, and what holds each package back from there."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from dsenv.api import with_addresses_of
from dsenv.context import Context
from dsenv.fetch.index import IndexFile
from dsenv.lock.graph import Key, asked_for
from dsenv.lock.model import Locks, PypiFile
from dsenv.lock.own_inputs import check_may_solve_from
from dsenv.lock.why import Explainer
from dsenv.model.hold import Hold
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.request import PYPI
from dsenv.model.requirements import parse_requirement
from dsenv.model.wheel_tags import GLIBCS, best_wheel
from dsenv.resolve.environments import EnvironmentRequest, Upgrade, solve_environments
from dsenv.resolve.uv.indexes import Indexes
from dsenv.resolve.uv.releases import files_by_version
from dsenv.util.progress import Progress
from dsenv.util.threads import in_parallel


@dataclass(frozen=True)
class Outdated:
    name: str
    kind: str
    version: str
    allowed: str  # what `dsenv solve -U` would take. It is "" if that would drop the package.
    newest: str
    asked: bool
    held_by: tuple[Hold, ...]  # what keeps it from `newest` even then


class _OnlySteps(Progress):
    def __init__(self, progress: Progress) -> None:
        self.step = progress.step  # type: ignore[method-assign]


def find_outdated(context: Context, locks: Locks, name: str, base: Path) -> list[Outdated]:
    """Return the outdated packages of the environment `name`, those that were asked for first."""
    lock = locks[name]
    for environment in locks.values():
        check_may_solve_from(environment, base, context.drafts)
    env_requests = {other: EnvironmentRequest(lock.target, lock.request, lock) for other, lock in locks.items()}
    quiet = replace(context, progress=_OnlySteps(context.progress))
    upgraded = solve_environments(quiet, env_requests, {}, base, Upgrade(everything=True))
    others = tuple(lock for other, lock in upgraded.items() if other != name)
    explainer = Explainer(upgraded[name], base, context.table, others)
    asked = asked_for(lock)
    indexes = Indexes(with_addresses_of(lock, base, context).downloads, lock.request, ())

    def row(file: PypiFile) -> Outdated | None:
        is_of_project = file.is_prebuilt or file.name in context.table.torch_family or file.index.startswith("links/")
        releases = files_by_version(indexes.files(PYPI if is_of_project else file.index, file.name))
        newest = max((Version(version.public) for version in releases), default=None)
        if newest is None or newest <= Version(file.release):
            return None
        key: Key = ("pypi", file.name)
        after = explainer.packages.get(key)
        allowed = after.version.partition("+")[0] if after else ""
        holds = (
            _holds(explainer, key, newest, releases.get(newest, [])) if allowed and Version(allowed) < newest else []
        )
        is_asked = key in asked or file.name in PACKAGE_PARTS
        return Outdated(file.name, "pypi", file.release, allowed, str(newest), is_asked, tuple(holds))

    with context.progress.step("Asking for the newest releases"):
        rows = [found for found in in_parallel(row, lock.pypi) if found]
    for package in lock.conda:
        if not package.links.asked:
            continue
        after = explainer.packages.get(("conda", package.name))
        newest = _newest_on_channel(indexes, lock.target.platform, package.channel, package.name)
        if after and newest != package.version:
            holds = explainer.holds(("conda", package.name)) if after.version != newest else []
            rows.append(Outdated(package.name, "conda", package.version, after.version, newest, True, tuple(holds)))
    return sorted(rows, key=lambda found: (not found.asked, found.name))


def _holds(explainer: Explainer, key: Key, newest: Version, files: list[IndexFile]) -> list[Hold]:
    """Return what rules out the newest release. Where no range does, its own files may tell."""
    holds = explainer.holds(key)
    holds = [
        hold for hold in holds if not hold.requirement or newest not in parse_requirement(hold.requirement).specifier
    ]
    if holds:
        return holds
    target, python = explainer.lock.target, Version(explainer.lock.stack.python)
    wheels = [file.name for file in files if file.name.endswith(".whl")]
    if wheels and not best_wheel(wheels, target.platform, target.glibc, python):
        if glibc := next((needed for needed in GLIBCS if best_wheel(wheels, target.platform, needed, python)), None):
            return [Hold("glibc", f"{newest} needs glibc {glibc}, and the target has {target.glibc}")]
        return [Hold("rule", f"{newest} has no wheel for Python {python} on {target.platform}")]
    if key[1] in PACKAGE_PARTS:
        return [Hold("rule", f"the table has no recorded build with {newest}, or your other packages rule it out")]
    command = f"dsenv add --dry-run {key[1]}=={newest}"
    return [Hold("package", f"{newest} needs another Python or other packages; `{command}` tells which")]


def _newest_on_channel(indexes: Indexes, platform: str, channel: str, name: str) -> str:
    from dsenv.fetch.conda.channels import Channels

    records = Channels(indexes.site, platform).records(channel, [name])
    return str(max(record.version for record in records)) if records else ""
