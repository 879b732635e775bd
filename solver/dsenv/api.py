"""The Python API. The command line is a thin layer over it. Heavy modules are imported when first needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from dsenv.context import Context
from dsenv.errors import InputError
from dsenv.model.machine import Machine, Target
from dsenv.model.request import Request
from dsenv.table.load import load_table
from dsenv.util.progress import SILENT, Progress

if TYPE_CHECKING:
    from dsenv.cluster.launcher import Cluster
    from dsenv.cluster.survey import Survey
    from dsenv.cluster.verify import ClusterReport
    from dsenv.doctor.diagnosis import Diagnosis
    from dsenv.fetch.site import Site
    from dsenv.install.environment import Prefix
    from dsenv.install.package_source import Supply
    from dsenv.lock.check import LockProblem
    from dsenv.lock.model import Lock
    from dsenv.smoke.report import Report, Step
    from dsenv.stack.model import Plan

DEFAULT_LOCK = "env.lock"
DEFAULT_PREFIX = ".dsenv"
PathLike = str | Path


def detect(*, table: PathLike | None = None) -> Machine:
    """This machine. Its `gpus` are empty if it has none."""
    from dsenv.machine.detect import detect_machine

    return detect_machine(load_table(table))


def survey(cluster: Cluster, *, table: PathLike | None = None, progress: Progress = SILENT) -> Survey:
    """Detect a cluster's nodes. Pass the result's `machines` to `target`; `unreached` says who is missing and why."""
    from dsenv.cluster.survey import survey

    return survey(cluster.launcher(), cluster.timeout, load_table(table), progress)


def target(
    gpu: str | Sequence[str] = (),
    *,
    driver: str | None = None,
    glibc: str | None = None,
    platform: str | None = None,
    machines: Sequence[Machine | PathLike] = (),
    table: PathLike | None = None,
) -> Target:
    """The machines to solve for, named as on the command line. With no arguments: this machine and its GPUs."""
    from dsenv.machine.target import make_target

    return make_target(load_table(table), [gpu] if isinstance(gpu, str) else gpu, driver, glibc, platform, machines)


def plan(
    target: Target | Machine,
    request: Request | None = None,
    *,
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Plan:
    """Pick the stack. The network is used only to read the metadata of requested packages."""
    from dsenv.resolve.solve import plan_stack

    return plan_stack(Context(load_table(table), progress, site), _as_target(target), request or Request())


def solve(
    target: Target | Machine,
    request: Request | None = None,
    *,
    keep: Lock | None = None,
    upgrade: Collection[str] = (),
    base: PathLike = ".",
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Lock:
    """Pick the stack and pin every package.

    The pins of `keep` stay where they still fit, apart from the packages in `upgrade`. `base` is the folder that the
    lock will lie in: relative paths, in `request` and in the lock, start there.
    """
    from dsenv.resolve.solve import solve_lock

    context = Context(load_table(table), progress, site)
    return solve_lock(context, _as_target(target), request or Request(), Path(base).resolve(), keep, upgrade)


def solve_for_file(
    path: Path | None,
    choose_target: Callable[[Target | None], Target],
    request: Request,
    *,
    upgrade_all: bool,
    upgrade: Collection[str],
    table: PathLike | None,
    site: Site,
    progress: Progress,
) -> Lock:
    """Solve as `dsenv solve -o PATH` does, and return the lock to write there.

    A lock that is already at `path` lends its inputs and its pins, and `choose_target` is offered its target. The
    paths in `request` start in the current folder.
    """
    from dsenv.project.rebase import rebased
    from dsenv.resolve.previous_lock import read_previous_lock, with_previous_inputs

    is_ordinary_file = path and (path.is_file() or not path.exists())  # not a pipe or a device
    base = path.resolve().parent if path and is_ordinary_file else Path.cwd()
    previous = read_previous_lock(path, progress) if path else None
    request = rebased(request, Path.cwd(), base)
    if previous:
        request = with_previous_inputs(request, previous.request, progress)
    if upgrade_all or upgrade:  # the newest release may be only minutes old
        site = replace(site, refresh=True)
    return solve(
        choose_target(previous.target if previous else None),
        searching_named_indexes(request, site),
        keep=None if upgrade_all else previous,
        upgrade=upgrade,
        base=base,
        table=table,
        site=site,
        progress=progress,
    )


def searching_named_indexes(request: Request, site: Site) -> Request:
    """Return the request with each index that the command line names added to those that are searched."""
    return replace(request, indexes=tuple(dict.fromkeys((*request.indexes, *site.indexes))))


def create(
    lock: Lock | PathLike = DEFAULT_LOCK,
    prefix: PathLike = DEFAULT_PREFIX,
    *,
    bundle: PathLike | None = None,
    smoke: bool = True,
    ignore_gpu: bool = False,
    cuda_home: PathLike | None = None,
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Install the lock at `prefix` and run the smoke build. A failed smoke build is a report, not an exception.

    With `bundle`, the lock and every file come from there.
    """
    from dsenv.install.create import Creation

    with _supplied(lock, bundle, site) as (found, supply):
        return Creation(
            lock=found,
            supply=supply,
            table=load_table(table),
            progress=progress,
            cuda_home=os.path.abspath(cuda_home) if cuda_home else "",
            smoke=smoke,
            ignore_gpu=ignore_gpu,
        ).create(_prefix(prefix))


def pack(
    lock: Lock | PathLike,
    bundle: PathLike,
    *,
    with_dsenv: bool = True,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> str:
    """Write the lock and all its files into `bundle`, and return that file's sha256."""
    from dsenv.bundle.pack import pack

    with _supplied(lock, None, site) as (found, supply):
        return pack(found, supply, Path(bundle), progress, with_dsenv=with_dsenv)


def verify(
    prefix: PathLike = DEFAULT_PREFIX,
    *,
    gpu: str | Sequence[str] = (),
    ignore_gpu: bool = False,
    table: PathLike | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Run the smoke build from an empty cache, and compare the packages with the lock. `gpu` replaces its targets."""
    from dsenv.machine.target import parse_gpu
    from dsenv.smoke.report import PASSED
    from dsenv.smoke.run import smoke_build

    place, rules = _prefix(prefix), load_table(table)
    gpus = [parse_gpu(rules, name).capability for name in ([gpu] if isinstance(gpu, str) else gpu)]
    lock, packages, added = _compared(place, progress)
    intact = packages.status == PASSED
    report = smoke_build(place.root, lock, rules, progress, fresh=True, keep=intact, use_gpu=not ignore_gpu, gpus=gpus)
    if report.failed or not intact:
        place.forget_proof()
    return replace(report, steps=(packages, *report.steps), added=added)


def verify_cluster(
    cluster: Cluster, prefix: PathLike = DEFAULT_PREFIX, *, table: PathLike | None = None, progress: Progress = SILENT
) -> ClusterReport:
    """As `verify`, on one node of each kind. The nodes must see the environment at the same path."""
    from dsenv.cluster.verify import ClusterCheck

    place = _prefix(prefix)
    lock, packages, _ = _compared(place, progress)
    return ClusterCheck(place, lock, cluster.launcher(), cluster.timeout, load_table(table), progress).run(packages)


def check(
    lock: PathLike = DEFAULT_LOCK, target: Target | None = None, *, table: PathLike | None = None
) -> list[LockProblem]:
    """What is wrong with the lock, if anything: against its inputs, the table, and its own and `target`'s machines."""
    from dsenv.lock.check import check_lock

    return check_lock(*_opened(lock), load_table(table), target)


def export(lock: Lock | PathLike, format: str, *, site: Site | None = None, progress: Progress = SILENT) -> str:
    """The lock in another tool's format."""
    from dsenv.export.exporter import Job

    name = Path(lock).name if isinstance(lock, str | Path) else DEFAULT_LOCK
    with _supplied(lock, None, site) as (found, supply):
        return Job(found, name, supply, progress).run(format)


def doctor(
    log: BinaryIO | PathLike | None = None,
    *,
    python: PathLike | None = None,
    target: Target | None = None,
    build: bool = False,
    table: PathLike | None = None,
    progress: Progress = SILENT,
) -> Diagnosis:
    """Name the root cause in a log, in the environment of `python`, or in both. With neither, use `python` on PATH."""
    from dsenv.doctor.diagnosis import diagnose

    return diagnose(Context(load_table(table), progress), log, str(python) if python else None, target, build=build)


def solve_remedy(
    diagnosis: Diagnosis, *, base: PathLike, table: PathLike | None, site: Site, progress: Progress
) -> Lock:
    """Return a lock for the nearest stack that works, with the packages of the examined environment if there was one."""
    from dsenv.doctor.live.replacement import lock_replacement

    remedy = diagnosis.remedy
    if remedy is None:
        hint = "Examine the environment itself, with --python."
        raise InputError("no-twin", "Too little is known to write a lock.", hint)
    machines = remedy.target or target(table=table)

    def solve_request(request: Request) -> Lock:
        return solve(machines, request, base=base, table=table, site=site, progress=progress)

    if diagnosis.environment:
        return lock_replacement(diagnosis.environment, remedy, solve_request, progress)
    return solve_request(remedy.request)


def _opened(lock: Lock | PathLike) -> tuple[Lock, Path]:
    """The lock, and the folder where its relative paths start."""
    from dsenv.lock.read import read_lock

    return (read_lock(lock), Path(lock).resolve().parent) if isinstance(lock, str | Path) else (lock, Path.cwd())


def _prefix(path: PathLike) -> Prefix:
    from dsenv.install.environment import Prefix

    return Prefix.at(path)


def _compared(prefix: Prefix, progress: Progress) -> tuple[Lock, Step, tuple[str, ...]]:
    """An environment's lock, whether the packages still match it, and those that were added."""
    from dsenv.install.drift import find_drift
    from dsenv.lock.read import read_lock
    from dsenv.smoke.report import FAILED, PASSED, Step

    prefix.require_installed()
    lock = read_lock(prefix.lock)
    with progress.step("Comparing the packages with the lock"):
        drift = find_drift(prefix, lock)
    step = Step("packages", FAILED if drift.changed else PASSED, "; ".join(drift.changed) or "as locked")
    return lock, step, drift.added


@contextmanager
def _supplied(lock: Lock | PathLike, bundle: PathLike | None, flags: Site | None) -> Iterator[tuple[Lock, Supply]]:
    """The lock, and where its files come from."""
    from dsenv.fetch.downloads import DownloadCache
    from dsenv.fetch.settings import load_site
    from dsenv.install.package_source import Supply
    from dsenv.project.inputs import read_inputs

    if bundle:
        from dsenv.bundle.supply import opened

        if lock != DEFAULT_LOCK:
            raise InputError("bad-request", "A bundle holds its own lock, so name only one of the two.")
        with opened(Path(bundle)) as both:
            yield both
        return
    found, base = _opened(lock)
    try:  # its input files may give the address of a private index that the site's settings do not
        project = read_inputs(found.request, base, found.target.platform).site
    except InputError:
        project = None  # a lock installs without its inputs
    yield found, Supply(DownloadCache(load_site(flags, project)), base)


def _as_target(machines: Target | Machine) -> Target:
    return machines if isinstance(machines, Target) else Target((machines,))
