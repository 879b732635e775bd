"""The Python API. The command line is a thin layer over it. Heavy modules are imported when first needed."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from dsenv.machine.profile import Machine, Target
from dsenv.progress import SILENT, Progress
from dsenv.stack.request import Request
from dsenv.table.load import load_table

if TYPE_CHECKING:
    from collections.abc import Callable

    from dsenv.inputs.expand import Inputs
    from dsenv.lock.model import Lock
    from dsenv.smoke.report import Report
    from dsenv.sources.site import Site
    from dsenv.stack.model import Plan
    from dsenv.stack.problem import Problem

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
    from dsenv.stack.choose import choose, make_plan

    settings = _settings(site)
    problem, _, warnings = _problem(target, request, Path.cwd(), table, settings)
    answer = choose(problem)
    if problem.request.conda or any(wanted.name not in ("torch", "deepspeed") for wanted in problem.request.wanted):
        from dsenv.pins.locking import Locker

        fit = Locker(problem, settings(), progress).fit()
        problem, answer = fit.problem, fit.answer
    return make_plan(problem, answer, warnings)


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
    from dsenv.lock.read import parse_lock
    from dsenv.lock.write import dump_lock
    from dsenv.pins.locking import Earlier, Locker
    from dsenv.stack.choose import choose, stack_warnings

    settings = _settings(site)
    earlier = Earlier(keep, upgrade) if keep else None
    hold = earlier.at_locked_commits if earlier else lambda request: request
    problem, inputs, warnings = _problem(target, request, Path(base).resolve(), table, settings, hold)
    choose(problem)  # a refusal comes before any download
    for warning in warnings:
        progress.warn(warning)
    locker = Locker(problem, settings(), progress, earlier)
    fit = locker.fit()
    for warning in stack_warnings(fit.problem, fit.answer):
        progress.warn(warning)
    # Through its own text, so that no lock is handed out that could not be read again.
    return parse_lock(dump_lock(locker.lock(fit, inputs)), "the new lock")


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
    from dsenv.lock.read import read_lock
    from dsenv.prefix.create import Creation
    from dsenv.prefix.layout import Prefix
    from dsenv.sources.http import Http
    from dsenv.sources.store import Store

    from_file = isinstance(lock, str | Path)
    return Creation(
        lock=read_lock(lock) if isinstance(lock, str | Path) else lock,
        base=Path(str(lock)).resolve().parent if from_file else Path.cwd(),
        store=Store(Http(_settings(site)())),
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
    report = smoke_build(place, lock, progress, fresh=True, use_gpu=not ignore_gpu, gpus=gpus)
    packages = Step("packages", FAILED if drift.changed else PASSED, "; ".join(drift.changed) or "as locked")
    return replace(report, steps=(packages, *report.steps), added=drift.added)


def _settings(flags: Site | None) -> Callable[[], Site]:
    """The site's settings with `flags` on top, read only if they turn out to be needed."""

    @cache
    def load() -> Site:
        from dsenv.sources.settings import load_site

        return load_site(flags)

    return load


def _problem(
    machines: Target | Machine,
    request: Request | None,
    base: Path,
    table: PathLike | None,
    settings: Callable[[], Site],
    adjust: Callable[[Request], Request] = lambda request: request,
) -> tuple[Problem, Inputs, tuple[str, ...]]:
    from dsenv.artifacts.derive import Deriver
    from dsenv.inputs.expand import expand
    from dsenv.stack.problem import Problem

    where = machines if isinstance(machines, Target) else Target((machines,))
    inputs = expand(request or Request(), base)
    wanted = adjust(inputs.request)
    deriver = Deriver(load_table(table), settings)
    problem = Problem.of(deriver.extend(where, wanted), where, wanted)
    return problem, inputs, (*inputs.warnings, *deriver.warnings)
