"""The Python API. The command line is a thin layer over it. Heavy modules are imported when first needed."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from dsenv.errors import InputError
from dsenv.machine.profile import Machine, Target
from dsenv.progress import SILENT, Progress
from dsenv.stack.request import Request
from dsenv.table.load import load_table

if TYPE_CHECKING:
    from dsenv.clinic.diagnosis import Diagnosis
    from dsenv.lock.check import Objection
    from dsenv.lock.model import Lock
    from dsenv.smoke.report import Report
    from dsenv.sources.site import Site
    from dsenv.sources.store import Store
    from dsenv.stack.model import Plan

DEFAULT_LOCK = "env.lock"
DEFAULT_PREFIX = ".dsenv"
PathLike = str | Path


def detect(*, table: PathLike | None = None) -> Machine:
    """This machine. Its `gpus` are empty if it has none."""
    from dsenv.machine.detect import detect_machine

    return detect_machine(load_table(table))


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
    from dsenv.pins.question import Question

    return Question(target, request or Request(), Path.cwd(), load_table(table), site, progress).plan()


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
    from dsenv.pins.question import Question

    return Question(target, request or Request(), Path(base).resolve(), load_table(table), site, progress).solve(
        keep, upgrade
    )


def create(
    lock: Lock | PathLike = DEFAULT_LOCK,
    prefix: PathLike = DEFAULT_PREFIX,
    *,
    smoke: bool = True,
    ignore_gpu: bool = False,
    cuda_home: PathLike | None = None,
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Install the lock at `prefix` and run the smoke build. A failed smoke build is a report, not an exception."""
    from dsenv.prefix.create import Creation
    from dsenv.prefix.layout import Prefix

    found, base = _opened(lock)
    return Creation(
        lock=found,
        base=base,
        store=_store_for(found, base, site),
        table=load_table(table),
        progress=progress,
        cuda_home=os.path.abspath(cuda_home) if cuda_home else "",
        smoke=smoke,
        ignore_gpu=ignore_gpu,
    ).create(Prefix(Path(prefix).expanduser().resolve()))


def verify(
    prefix: PathLike = DEFAULT_PREFIX,
    *,
    gpu: str | Sequence[str] = (),
    ignore_gpu: bool = False,
    table: PathLike | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Run the smoke build from an empty cache, and compare the packages with the lock. `gpu` replaces its targets."""
    from dsenv.lock.read import read_lock
    from dsenv.machine.target import parse_gpu
    from dsenv.prefix.drift import find_drift
    from dsenv.prefix.layout import Prefix
    from dsenv.smoke.report import FAILED, PASSED, Step
    from dsenv.smoke.run import smoke_build

    place = Prefix(Path(prefix).expanduser().resolve())
    place.require_installed()
    lock = read_lock(place.lock)
    gpus = [parse_gpu(load_table(table), name).capability for name in ([gpu] if isinstance(gpu, str) else gpu)]
    with progress.step("Comparing the packages with the lock"):
        drift = find_drift(place, lock)
    report = smoke_build(place, lock, load_table(table), progress, fresh=True, use_gpu=not ignore_gpu, gpus=gpus)
    packages = Step("packages", FAILED if drift.changed else PASSED, "; ".join(drift.changed) or "as locked")
    return replace(report, steps=(packages, *report.steps), added=drift.added)


def check(
    lock: PathLike = DEFAULT_LOCK, target: Target | None = None, *, table: PathLike | None = None
) -> list[Objection]:
    """What is wrong with the lock, if anything: against its inputs, the table, and its own and `target`'s machines."""
    from dsenv.lock.check import check_lock

    return check_lock(*_opened(lock), load_table(table), target)


def export(lock: Lock | PathLike, format: str, *, site: Site | None = None, progress: Progress = SILENT) -> str:
    """The lock in another tool's format."""
    from dsenv.formats.job import Job

    found, base = _opened(lock)
    name = Path(lock).name if isinstance(lock, str | Path) else DEFAULT_LOCK
    return Job(found, name, _store_for(found, base, site), progress).run(format)


def doctor(
    log: BinaryIO | PathLike | None = None,
    *,
    python: PathLike | None = None,
    target: Target | None = None,
    build: bool = False,
    table: PathLike | None = None,
    progress: Progress = SILENT,
) -> Diagnosis:
    """Name the root cause in a log, in the environment of `python`, or in both. With neither: the `python` on PATH."""
    from dsenv.clinic.diagnosis import diagnose

    return diagnose(log, str(python) if python else None, target, build, load_table(table), progress)


def twin(
    diagnosis: Diagnosis,
    *,
    base: PathLike = ".",
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Lock:
    """A lock for the nearest stack that works, with the packages of the examined environment if there was one."""
    from dsenv.clinic.twin import twin_lock

    remedy = diagnosis.remedy
    if not remedy:
        raise InputError(
            "no-twin", "Too little is known to write a lock.", "Examine the environment itself, with --python."
        )
    machines = remedy.target or target(table=table)

    def lock_for(request: Request) -> Lock:
        return solve(machines, request, base=base, table=table, site=site, progress=progress)

    return (
        twin_lock(diagnosis.environment, remedy, lock_for, progress)
        if diagnosis.environment
        else lock_for(remedy.request)
    )


def _opened(lock: Lock | PathLike) -> tuple[Lock, Path]:
    """The lock, and the folder where its relative paths start."""
    from dsenv.lock.read import read_lock

    return (read_lock(lock), Path(lock).resolve().parent) if isinstance(lock, str | Path) else (lock, Path.cwd())


def _store_for(lock: Lock, base: Path, flags: Site | None) -> Store:
    """The lock's input files may give the address of a private index that the site's settings do not."""
    from dsenv.inputs.expand import expand
    from dsenv.sources.http import Http
    from dsenv.sources.settings import load_site
    from dsenv.sources.store import Store

    try:
        project = expand(lock.request, base, lock.target.platform).site
    except InputError:
        project = None  # a lock installs without its inputs
    return Store(Http(load_site(flags, project)))
