"""Really create each stack of `matrix.toml`, run its proof, and record the result in `builds.toml`."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from dsenv.context import Context
from dsenv.errors import NoFitError
from dsenv.inputs.read import Inputs
from dsenv.install.create import Creator
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.lock.model import Lock
from dsenv.machine.target import make_target
from dsenv.model.parts import PARTS
from dsenv.model.request import PYPI, Request
from dsenv.proof.runner import LocalRunner, scratch_folder
from dsenv.resolve.locking import Locker
from dsenv.resolve.packages import Packages
from dsenv.resolve.previous.sources import KeptSources
from dsenv.resolve.solve import solve_lock
from dsenv.stack.choose import choose
from dsenv.stack.model import NO_FIXES, part_versions
from dsenv.stack.problem import Problem
from dsenv.table.load import FORMAT, read_data
from dsenv.table.model import Table
from dsenv.util.files import cache_part, write_atomically
from dsenv.util.progress import Progress
from dsenv.util.schema import Element
from tools import cuda11
from tools.upkeep.boundaries import BoundaryFinder, read_boundaries

KINDS = ("stack", "forbidden")
_KEYS = (
    "gpu", "driver", "glibc", "requirements", "cuda", "gxx", "python", "ops", "site-toolkit", "project", "leads-to",
    "without", "fails",
)  # fmt: skip
_HEADER = "# Written by `make matrix` from real builds. Do not edit.\n"


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    problem: Problem
    fails: str  # for a forbidden stack: a pattern that its log must hold
    project: tuple[str, ...]  # packages with which the whole proof is run, and not the ops alone

    def facts(self) -> dict[str, str]:
        """What a record must say for the entry to count as done."""
        parts = {part: str(row) for part, row in choose(self.problem).items()}
        target = self.problem.target
        gpus = " ".join(str(gpu.capability) for gpu in target.gpus)
        ops = " ".join(op.name for op in self.problem.ops)
        facts = {"platform": target.platform, "cuda": "", **parts, "gpu": gpus, "glibc": str(target.glibc), "ops": ops}
        if self.problem.request.cuda_home:
            facts["site-toolkit"] = cuda11.ORIGIN
        if self.project:
            facts["project"] = " ".join(self.project)
        return facts

    def agrees(self, record: dict[str, Any]) -> bool:
        expected = record.get("failed-as-expected") if self.fails else record.get("passed")
        return bool(expected) and self.facts().items() <= record.items()


def read_entries(path: Path, table: Table, cuda_11: str = "/opt/cuda-11.8") -> Iterator[Entry]:
    """`cuda_11` is where the entries that ask for a site's toolkit will find it."""
    root = Element(read_data(path), str(path), "bad-table").only("format", "boundary", *KINDS)
    names = [rule.name for rule in table.rules] + [cap.name for cap in table.caps]
    of_site = tuple(replace(row, home=cuda_11) for row in table.toolkits if str(row) == cuda11.VERSION)
    for kind in KINDS:
        for key, row in root[kind].items():
            row.only(*_KEYS)
            without = {name.choice(names) for name in row["without"]}
            project, has_site_toolkit = row["project"].texts(), row["site-toolkit"].flag()
            own = replace(
                table,
                packages=table.packages if project else replace(table.packages, rules=()),
                torches=tuple(torch for torch in table.torches if torch.index == PYPI),
                builds=(),  # earlier results must not steer what is built next
                rules=tuple(rule for rule in table.rules if rule.name not in without),
                caps=tuple(cap for cap in table.caps if cap.name not in without),
                toolkits=of_site if has_site_toolkit else table.toolkits,
            )
            target = make_target(
                own, [row["gpu"].text()], row["driver"].maybe(str), row["glibc"].text("2.28"), "linux-64"
            )
            request = Request(
                requirements=(*row["requirements"].texts(), *project),
                constraints=row["leads-to"].texts(),
                ops=row["ops"].texts(),
                cuda=row["cuda"].text(""),
                gxx=row["gxx"].text(""),
                python=row["python"].text(""),
                cuda_home=cuda_11 if has_site_toolkit else "",
            )
            fails = row["fails"].text() if without else ""
            yield Entry(kind, key.text(), Problem.of(own, target, request), fails, project)


def run_matrix(
    data: Path, table: Table, work: Path, patterns: Sequence[str], progress: Progress, since: str = ""
) -> list[str]:
    """Build what has no matching record from the day `since` on. Return the names that disagree with the table."""
    entries = list(read_entries(data / "matrix.toml", table, str(work / cuda11.FOLDER)))
    os.environ.setdefault("DSENV_CACHE_DIR", str(work / "cache"))
    disagreeing, last_cuda = [], None
    for entry in entries:
        if entry.agrees(_recorded(data, entry.kind, entry.name, since)) or not _is_asked_for(entry.name, patterns):
            continue
        cuda = entry.facts()["torch"].partition("+")[2]
        if last_cuda not in (None, cuda):
            _clean(work)
        last_cuda = cuda
        with progress.step(f"==== {entry.kind} {entry.name}"):
            if entry.problem.request.cuda_home:
                cuda11.toolkit(work)
            record = entry.facts() | _build(entry, Environment(work / "env"), progress)
        _save(data, entry.kind, entry.name, record)
        if not entry.agrees(record):
            progress.warn(f"{entry.name} disagrees with the table: {record.get('error') or 'it was built'}")
            disagreeing.append(entry.name)
    disagreeing += _run_boundaries(data, table, work, patterns, progress, since)
    _clean(work)
    return disagreeing


def _recorded(data: Path, kind: str, name: str, since: str) -> dict[str, Any]:
    record: dict[str, Any] = read_data(data / "builds.toml").get(kind, {}).get(name, {})
    return record if record.get("date", "") >= since else {}


def _run_boundaries(
    data: Path, table: Table, work: Path, patterns: Sequence[str], progress: Progress, since: str
) -> list[str]:
    finder = BoundaryFinder(Context(table, progress), work)
    disagreeing = []
    with contextlib.closing(finder):
        for boundary in read_boundaries(data / "matrix.toml", table):
            recorded = _recorded(data, "boundary", boundary.name, since)
            if boundary.agrees(recorded) or not _is_asked_for(boundary.name, patterns):
                continue
            try:
                with progress.step(f"==== boundary {boundary.name}"):
                    record = finder.find(boundary)
            except NoFitError as error:
                progress.warn(error.message)
                disagreeing.append(boundary.name)
                continue
            _save(data, "boundary", boundary.name, record)
            if not boundary.agrees(record):
                progress.warn(
                    f"{boundary.name} disagrees with the table: {record['works']} works, and {record['fails']} fails"
                )
                disagreeing.append(boundary.name)
    return disagreeing


def _is_asked_for(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])


def _clean(work: Path) -> None:
    for heavy in ("files", "ops", cache_part("uv").name, cache_part("conda").name):  # logs stay
        shutil.rmtree(work / "cache" / heavy, ignore_errors=True)


def _build(entry: Entry, environment: Environment, progress: Progress) -> dict[str, Any]:
    start = time.monotonic()
    try:
        context = Context(entry.problem.table, progress)
        lock = _lock(context, entry, environment.prefix.parent)
        environment.remove()
        os.environ["DSENV_REUSE_OPS"] = "0"  # a record stands for a real compile, by DeepSpeed's own recipe
        creator = Creator(context, lock, PackageSource(context.downloads, Path()), ignore_gpu=True)
        creator.install(environment)
        with scratch_folder() as scratch:
            proof, build = creator.build_ops(environment, LocalRunner(scratch))
            report = proof.run(build) if entry.project else proof.report(build)
        log = report.log.read_text(encoding="utf-8") if report.log else ""
        record: dict[str, Any] = {"passed": report.passed, "level": report.level}
        if entry.project:
            record["checks"] = [s.name for s in report.steps if s.status == "passed" and s.name not in build.steps]
        error = report.error or next((step.detail for step in report.steps if step.status == "failed"), "")
    except NoFitError as refusal:
        log, record, error = "", {"passed": False, "level": "none"}, refusal.message
    finally:
        environment.remove()
    record |= {"date": time.strftime("%Y-%m-%d"), "seconds": round(time.monotonic() - start)}
    if not record["passed"]:
        record["error"] = re.sub(r"(?<![\w.:/])/(?:[^\s/'\"]+/)+", "", error)  # no path of this machine
    if entry.fails:
        record["failed-as-expected"] = not record["passed"] and bool(re.search(entry.fails, error or log))
    return record


def _lock(context: Context, entry: Entry, base: Path) -> Lock:
    request = entry.problem.request
    if not entry.project:
        return Locker(Packages(context, entry.problem)).lock(
            Inputs(request, request, base), lambda answer: None, lambda lock: None
        )
    unsteered = replace(request, constraints=())
    lock = solve_lock(context, entry.problem.target, unsteered, base, None, NO_FIXES, KeptSources())
    if not part_versions(lock.stack).items() <= entry.facts().items():
        raise NoFitError("other-stack", f"Its packages lead to another stack: {part_versions(lock.stack)}.")
    return lock


def _save(data: Path, kind: str, name: str, record: dict[str, Any]) -> None:
    """Add a record. All are written in the order of `matrix.toml`, and without those whose entry is gone."""
    entries, before = read_data(data / "matrix.toml"), read_data(data / "builds.toml")
    replaced = before.setdefault(kind, {}).get(name, {})
    before[kind][name] = record
    after: dict[str, Any] = {"format": FORMAT}
    if earlier := _earlier(before.get("earlier", []), replaced if kind == "stack" else {}, record):
        after["earlier"] = earlier
    for section in (*KINDS, "boundary"):
        if records := {key: before[section][key] for key in entries.get(section, ()) if key in before.get(section, ())}:
            after[section] = records
    write_atomically(data / "builds.toml", _HEADER + tomli_w.dumps(after))


def _earlier(stacks: list[dict[str, str]], replaced: dict[str, Any], record: dict[str, Any]) -> list[dict[str, str]]:
    """Remember a stack whose entry has moved on to newer releases. Locks that call it `built` are still right."""
    if not replaced.get("passed") or "site-toolkit" in replaced:
        return stacks
    old, new = ({key: one[key] for key in ("platform", *PARTS)} for one in (replaced, record))
    return stacks if old == new or old in stacks else [*stacks, old]
