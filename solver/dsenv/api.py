"""The Python API, and the order of the stages. The command line is a thin layer over it.

Only the names in `dsenv.__all__` are public. Each function imports its stage when it is called, to start quickly.
"""

from __future__ import annotations

import io
import os
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from dsenv.context import Context
from dsenv.errors import InputError
from dsenv.fetch.site import Site
from dsenv.model.arguments import as_number, as_path, as_text, as_texts, of_type, one_or_many, refuse
from dsenv.model.machine import Machine, Target
from dsenv.model.request import Request
from dsenv.table.load import load_table
from dsenv.util.progress import SILENT, Progress

if TYPE_CHECKING:
    from dsenv.cluster.launcher import Launcher
    from dsenv.cluster.model import Cluster
    from dsenv.cluster.survey import Survey
    from dsenv.cluster.verify import ClusterReport
    from dsenv.diagnose.diagnosis import Diagnosis
    from dsenv.install.generations.folder import Generations
    from dsenv.install.package_source import PackageSource
    from dsenv.lock.check.whole import LockProblem
    from dsenv.lock.model import Lock, Locks
    from dsenv.proof.report import Report
    from dsenv.repair.fix import Repair
    from dsenv.stack.model import Plan

DEFAULT_LOCK = "env.lock"
DEFAULT_PREFIX = ".dsenv"
PathLike = str | Path


def detect(*, table: PathLike | None = None) -> Machine:
    """Return this machine. Its `gpus` are empty if it has none."""
    from dsenv.machine.detect import detect_machine

    return detect_machine(load_table(table))


def survey(cluster: Cluster, *, table: PathLike | None = None, progress: Progress = SILENT) -> Survey:
    """Detect a cluster's nodes.

    Pass the result's `machines` to `target`. Its `unreached` says who is missing and why.
    """
    from dsenv.cluster.survey import survey_nodes

    return survey_nodes(_context(table, progress), _launcher(cluster))


def target(
    gpu: str | Sequence[str] = (),
    *,
    driver: str | None = None,
    glibc: str | None = None,
    platform: str | None = None,
    machines: Sequence[Machine | PathLike] = (),
    table: PathLike | None = None,
) -> Target:
    """Return the machines to solve for, named as on the command line. With no arguments, that is this machine."""
    from dsenv.machine.target import make_target

    given = machines.machines if isinstance(machines, Target) else one_or_many("machines", machines)
    known = [entry if isinstance(entry, Machine) else as_path("machines", entry) for entry in given]
    facts = {"driver": driver, "glibc": glibc, "platform": platform}
    stated = [None if value is None else as_text(name, value) for name, value in facts.items()]
    return make_target(load_table(table), as_texts("gpu", gpu), stated[0], stated[1], stated[2], known)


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

    return plan_stack(_context(table, progress, site), _as_target(target), _as_request(request))


def solve(
    target: Target | Machine,
    request: Request | None = None,
    *,
    keep: Lock | PathLike | None = None,
    upgrade: Collection[str] = (),
    change_source: Collection[str] = (),
    base: PathLike = ".",
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Lock:
    """Pick the stack and pin every package.

    The pins of `keep` stay where they still fit, apart from the packages in `upgrade`. A package stays with its
    source unless that or the package is in `change_source`. `base` is the folder that the lock will lie in: relative
    paths, in `request` and in the lock, start there.
    """
    from dsenv.resolve.environments import EnvironmentRequest, Upgrade, solve_environments

    context = _context(table, progress, site)
    env_request = EnvironmentRequest(
        _as_target(target), _as_request(request), None if keep is None else _opened(keep, None)[0]
    )
    released = Upgrade(False, as_texts("upgrade", upgrade), as_texts("change_source", change_source))
    return solve_environments(context, {"": env_request}, {}, Path(as_path("base", base)).resolve(), released)[""]


def create(
    lock: Lock | PathLike = DEFAULT_LOCK,
    prefix: PathLike = DEFAULT_PREFIX,
    *,
    env: str | None = None,
    bundle: PathLike | None = None,
    smoke: bool = True,
    ignore_gpu: bool = False,
    cuda_home: PathLike | None = None,
    layer: str | None = None,
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Install the lock at `prefix` and prove it. A failed proof is a report, not an exception.

    Of several environments, that is `env`, or the one that is at `prefix`, or the one that fits this machine. With
    `bundle`, the lock and every file come from there. `layer` is for the recipes of container images.
    """
    from dsenv.install.create import Creator
    from dsenv.install.place import generations_to_change

    context, lock = _context(table, progress, site), _lock_or_path(lock)
    generations = generations_to_change(prefix, context.progress)
    if bundle and env:
        raise InputError("bad-request", "A bundle holds one environment, so --env belongs to `dsenv pack`.")
    pick = _picker(context, lock, env, generations, ignore_gpu)
    with _lock_and_source(context, lock, pick, bundle) as (opened, source):
        lock_file = "" if bundle else _lock_file(lock)
        creator = Creator(context, opened, source, _absolute(cuda_home), smoke, ignore_gpu, lock_file)
        if layer:
            from dsenv.install.layers import create_layer

            return diagnosed(context, create_layer(creator, generations, layer))
        return diagnosed(context, creator.create(generations))


def fix(
    lock: PathLike = DEFAULT_LOCK,
    prefix: PathLike = DEFAULT_PREFIX,
    *,
    env: str | None = None,
    command: Sequence[str] = (),
    dry_run: bool = False,
    minutes: float = 20,
    ignore_gpu: bool = False,
    cuda_home: PathLike | None = None,
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Repair:
    """Search for the smallest change with which the lock's proof passes. No trial starts after `minutes`.

    With a `command`, that must pass too. If one is found, the file `lock` and the environment at `prefix` get it,
    unless this is a `dry_run`.
    """
    from dsenv.install.create import Creator
    from dsenv.install.place import generations_to_change
    from dsenv.proof.project import Command
    from dsenv.repair.fix import Fixer

    lock, minutes = as_path("lock", lock), as_number("minutes", minutes)  # it rewrites the lock's file
    context = _context(table, progress, site)
    generations = generations_to_change(prefix, context.progress)
    with _lock_and_source(context, lock, _picker(context, lock, env, generations, ignore_gpu)) as (opened, source):
        creator = Creator(context, opened, source, _absolute(cuda_home), True, ignore_gpu, _lock_file(lock))
        if words := as_texts("command", command):
            creator = replace(creator, judge=Command(words[0] if len(words) == 1 else shlex.join(words), Path.cwd()))
        repair = Fixer(creator, Path(lock), minutes).fix(generations, dry_run=dry_run)
    return replace(repair, report=diagnosed(context, repair.report)) if repair.report else repair


def pack(
    lock: Lock | PathLike,
    bundle: PathLike,
    *,
    env: str | None = None,
    with_dsenv: bool = True,
    built: bool = False,
    allow_paths: Sequence[PathLike] = (),
    site: Site | None = None,
    progress: Progress = SILENT,
) -> str:
    """Write the lock and all its files into `bundle`, and return that file's sha256.

    With `built`, what `create` has compiled for the lock goes in too. A folder outside the project is packed only if
    it lies under one of `allow_paths`.
    """
    from dsenv.bundle.pack import pack_bundle

    context, lock, output = _context(None, progress, site), _lock_or_path(lock), Path(as_path("bundle", bundle))
    allowed = list(map(Path, as_texts("allow_paths", allow_paths)))
    with _lock_and_source(context, lock, _by_name(lock, env)) as (opened, source):
        return pack_bundle(
            opened, source, output, context.progress, with_dsenv=with_dsenv, built=built, allow_paths=allowed
        )


def verify(
    prefix: PathLike = DEFAULT_PREFIX,
    *,
    gpu: str | Sequence[str] = (),
    ignore_gpu: bool = False,
    table: PathLike | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Run the proof from an empty cache, and compare the packages with the lock. `gpu` replaces its targets."""
    from dsenv.install.generations.folder import Generations
    from dsenv.install.verify import verify_environment
    from dsenv.machine.target import parse_gpu

    context = _context(table, progress)
    gpus = [parse_gpu(context.table, name).capability for name in as_texts("gpu", gpu)]
    environment = Generations.at(prefix).require_current()
    report = verify_environment(context, environment, other_gpus=gpus, use_gpu=not ignore_gpu)
    return diagnosed(context, report)


def verify_cluster(
    cluster: Cluster,
    prefix: PathLike = DEFAULT_PREFIX,
    *,
    only_job: bool = False,
    table: PathLike | None = None,
    progress: Progress = SILENT,
) -> ClusterReport:
    """Do as `verify` does on one node of each kind, and run a job across them. All need the same paths."""
    from dsenv.cluster.verify import verify_on_nodes
    from dsenv.install.generations.folder import Generations

    context = _context(table, progress)
    result = verify_on_nodes(context, Generations.at(prefix).require_current(), _launcher(cluster), only_job=only_job)
    kinds = [replace(kind, report=diagnosed(context, kind.report)) if kind.report else kind for kind in result.kinds]
    return replace(result, kinds=tuple(kinds))


def check(
    lock: Lock | PathLike = DEFAULT_LOCK,
    target: Target | Machine | None = None,
    *,
    env: str | None = None,
    online: bool = False,
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> list[LockProblem]:
    """Return what is wrong with the lock: against its inputs, the table, and its own and `target`'s machines.

    With `online`, the registries must also confirm each hash and dependency list.
    """
    from dsenv.lock.check.whole import Checker, check_file, check_lock

    context, lock = _context(table, progress, site), _lock_or_path(lock)
    machines = None if target is None else _as_target(target)
    checker: Checker = check_lock
    if online:
        from dsenv.resolve.check_online import check_online

        checker = partial(check_online, context.site_flags, context.progress)
    if isinstance(lock, str):
        return check_file(Path(lock), as_text("env", env), context.table, machines, checker)
    return checker(lock, Path.cwd(), context.table, machines)


def export(
    lock: Lock | PathLike,
    format: str,
    *,
    env: str | None = None,
    output: PathLike | None = None,
    base_image: str = "",
    include: Sequence[PathLike] = (),
    site: Site | None = None,
    progress: Progress = SILENT,
) -> str:
    """Return the lock in another tool's format. With `output`, also write it there, with all that a recipe needs.

    An image gets the files of local packages that git tracks, and those in `include`.
    """
    from dsenv.exporters.exporter import Exporter
    from dsenv.util.files import write_atomically

    lock = _lock_or_path(lock)
    opened, base = _opened(lock, env)
    context = with_addresses_of(opened, base, _context(None, progress, site))
    file = Path(lock) if isinstance(lock, str | Path) else None
    path = Path(as_path("output", output)) if output else None
    if path and file and path.resolve() == file.resolve():
        raise InputError("bad-request", f"Writing to {path} would overwrite the lock itself.")
    is_file = file is not None and (base / file.name).is_file()
    name = file.name if file else DEFAULT_LOCK
    # Nothing can lie beside a stream.
    is_stream = path is not None and (path.parent in (Path("/dev"), Path("/dev/fd")) or path.is_fifo())
    recipe = None if is_stream else path
    included = tuple(Path(os.path.abspath(name)) for name in as_texts("include", include))
    exporter = Exporter(context, opened, name, base, is_file, recipe, as_text("base_image", base_image), included)
    text = exporter.export(as_text("format", format))
    if path:
        write_atomically(path, text)
    return text


def doctor(
    log: BinaryIO | PathLike | None = None,
    *,
    python: PathLike | None = None,
    target: Target | None = None,
    build: bool = False,
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Diagnosis:
    """Name the root cause in a log, in the environment of `python`, or in both. With neither, use `python` on PATH."""
    from dsenv.diagnose.diagnosis import diagnose

    if isinstance(log, io.TextIOBase):
        log = io.BytesIO(log.read().encode(errors="replace"))
    elif log is not None and not hasattr(log, "read"):
        log = as_path("log", log)
    program = as_path("python", python) if python else None
    return diagnose(_context(table, progress, site), log, program, _as_target(target) if target else None, build=build)


def attach(
    python: PathLike,
    target: Target | None = None,
    *,
    prefix: PathLike | None = None,
    smoke: bool = True,
    table: PathLike | None = None,
    site: Site | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Give the environment of `python` a toolchain that fits its torch and DeepSpeed, and run the proof.

    The toolchain goes to `prefix`, or into a folder of the environment. Without a `target`, it is for this machine.
    """
    from dsenv.attachment.attach import attach
    from dsenv.machine.target import make_target
    from dsenv.util.files import expand_home

    context = _context(table, progress, site)
    machines = _as_target(target) if target else make_target(context.table)
    folder = Path(expand_home(as_path("prefix", prefix))) if prefix else None
    return attach(context, as_path("python", python), machines, folder, smoke=smoke)


def detach(python: PathLike) -> Path | None:
    """Take away what `attach` added. Return the toolchain's folder, or None if there was none."""
    from dsenv.attachment.attach import detach

    return detach(as_path("python", python))


def solve_remedy(
    diagnosis: Diagnosis, *, base: PathLike, table: PathLike | None, site: Site, progress: Progress
) -> Lock:
    """Return a lock for the nearest stack that works, with the examined environment's packages, if any."""
    from dsenv.diagnose.cure.replacement import lock_replacement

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


def _context(table: PathLike | None, progress: Progress | None, site: Site | None = None) -> Context:
    if not hasattr(progress or SILENT, "step") or isinstance(progress, type):
        refuse("progress", "an instance of Progress", progress)
    return Context(load_table(table), progress or SILENT, None if site is None else of_type("site", site, Site))


def _as_target(machines: object) -> Target:
    if isinstance(machines, Target):
        return machines
    listed = one_or_many("target", machines)
    if not listed or not all(isinstance(machine, Machine) for machine in listed):
        refuse("target", "what dsenv.target() or dsenv.detect() returns", machines)
    return Target(tuple(machine for machine in listed if isinstance(machine, Machine)))


def _as_request(request: object) -> Request:
    """Requirements alone will do."""
    return request if isinstance(request, Request) else Request(requirements=as_texts("request", request))


def _launcher(cluster: object) -> Launcher:
    from dsenv.cluster.model import Cluster

    return of_type("cluster", cluster, Cluster).launcher()


def _lock_or_path(lock: object) -> Lock | str:
    from dsenv.lock.model import Lock

    return lock if isinstance(lock, Lock) else as_path("lock", lock)


def _opened(lock: object, env: str | None) -> tuple[Lock, Path]:
    lock = _lock_or_path(lock)
    return _open_lock(lock, _by_name(lock, env))


def diagnosed(context: Context, report: Report) -> Report:
    """Add the doctor's findings to the report of a proof that failed."""
    if not report.failed_output:
        return report
    from dsenv.diagnose.diagnosis import diagnose_output

    return replace(report, findings=diagnose_output(context.table, report.failed_output))


def _absolute(path: PathLike | None) -> str:
    return os.path.abspath(as_path("cuda_home", path)) if path else ""


def _lock_file(lock: Lock | PathLike) -> str:
    """Return the lock's absolute path, or "" if it is no file that can be read again."""
    is_file = isinstance(lock, str | Path) and Path(lock).is_file() and not str(lock).startswith(("/dev/", "/proc/"))
    return os.path.abspath(str(lock)) if is_file else ""


def _by_name(lock: Lock | PathLike, env: str | None) -> Callable[[Locks], Lock]:
    from dsenv.lock.format.read import named_lock

    return lambda locks: named_lock(locks, as_text("env", env), str(lock))


def _picker(
    context: Context, lock: Lock | PathLike, env: str | None, generations: Generations, ignore_gpu: bool
) -> Callable[[Locks], Lock]:
    from dsenv.install.pick import pick_environment

    name = as_text("env", env)
    return lambda locks: pick_environment(context, locks, str(lock), name, generations, ignore_gpu=ignore_gpu)


def _open_lock(lock: Lock | PathLike, pick: Callable[[Locks], Lock]) -> tuple[Lock, Path]:
    """Return the lock of one environment, and the folder where its relative paths start."""
    from dsenv.lock.format.read import read_locks

    if isinstance(lock, str | Path):
        return pick(read_locks(lock)), Path(lock).resolve().parent
    return lock, Path.cwd()


def with_addresses_of(lock: Lock, base: Path, context: Context) -> Context:
    """The lock's input files may give the address of a private index that the site's settings do not."""
    from dsenv.lock.own_inputs import read_own_inputs

    try:
        return context.with_project_site(read_own_inputs(lock, base, context.drafts).inputs.site)
    except InputError:  # a lock installs without its inputs
        return context


@contextmanager
def _lock_and_source(
    context: Context, lock: Lock | PathLike, pick: Callable[[Locks], Lock], bundle: PathLike | None = None
) -> Iterator[tuple[Lock, PackageSource]]:
    """Yield the lock, and where its files come from."""
    from dsenv.install.package_source import PackageSource

    if not bundle:
        opened, base = _open_lock(lock, pick)
        yield opened, PackageSource(with_addresses_of(opened, base, context).downloads, base)
        return
    from dsenv.bundle.source import open_bundle

    if lock != DEFAULT_LOCK:
        raise InputError("bad-request", "A bundle holds its own lock, so name only one of the two.")
    with open_bundle(Path(as_path("bundle", bundle))) as lock_and_source:
        yield lock_and_source
