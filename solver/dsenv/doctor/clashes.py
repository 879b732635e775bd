"""Put the facts to the solver's own rules, to find a clash that no line states."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from dsenv.doctor.facts import Facts
from dsenv.model.machine import Driver
from dsenv.model.request import PYPI
from dsenv.table.reasons import fill_reason
from dsenv.table.rows import Series, Torch
from dsenv.table.rules import Cap, Defect, Rule

_FACTS_OF = {
    "torch": ("torch", "torch_cuda"),
    "deepspeed": ("deepspeed",),
    "cuda": ("nvcc",),
    "gxx": ("gxx",),
    "python": ("python",),
    "driver": ("driver",),
    "glibc": ("glibc",),
}


@dataclass(frozen=True)
class Clash:
    code: str
    sentence: str
    evidence: tuple[str, ...]
    certain: bool


def possible_torches(facts: Facts) -> list[Torch]:
    """The table's builds that agree with what is known. A release that it lacks is taken to be like its nearest."""
    release, stated = facts.version("torch"), facts.known.get("torch_cuda")
    rows = [row for row in facts.table.torches if row.platform == "linux-64"]
    # Runtime wheels are often left over from another torch. One tells only if it alone fits this release.
    runtimes = {facts.version(name) for name in facts.known if name.startswith("runtime_cuda")}
    runtimes &= {row.cuda for row in rows if row.release == release}
    cuda = facts.version("torch_cuda") if stated else runtimes.pop() if len(runtimes) == 1 else None
    if stated or cuda:
        rows = [row for row in rows if row.cuda == cuda]
    elif not release:
        return []
    elif "torch_from_conda" not in facts.known:
        rows = [row for row in rows if row.index == PYPI and row.release == release]
    if not release or any(row.release == release for row in rows):
        return [row for row in rows if not release or row.release == release]
    if stated and not rows and cuda:  # a CUDA that no listed build has: only that much is known
        like = facts.table.torches[0]
        return [replace(like, release=release, cuda=cuda, archs=(), floor=facts.table.floor(cuda))]
    nearest = max(
        (row for row in rows if row.release < release), key=lambda row: row.release, default=next(iter(rows), None)
    )
    return [replace(nearest, release=release)] if nearest and (stated or cuda) else []


def candidates(facts: Facts) -> dict[str, list[Any]]:
    """For each party of which something is known, everything that it may be."""
    table = facts.table
    found: dict[str, list[Any]] = {"torch": possible_torches(facts)}
    if version := facts.version("deepspeed"):
        older = [row for row in table.deepspeeds if row.version <= version] or table.deepspeeds[:1]
        found["deepspeed"] = [replace(max(older, key=lambda row: row.version), version=version)]
    elif found["torch"] or "nvcc" in facts.known:
        found["deepspeed"] = list(table.deepspeeds)
    found["cuda"] = [row for row in (*table.toolkits, *table.retired_toolkits) if row.version == facts.version("nvcc")]
    for part in ("gxx", "python"):
        found[part] = [Series(version)] if (version := facts.version(part)) else []
    found["driver"] = [Driver(facts.known["driver"].value)] if facts.version("driver") and _is_driver(facts) else []
    banner, cuda = facts.version("banner"), torch_cuda(facts)
    if banner and cuda and banner.major >= cuda.major:  # forward compatibility libraries let an old driver run it
        found["driver"] = []
    found["glibc"] = [version] if (version := facts.version("glibc")) else []
    return {party: rows for party, rows in found.items() if rows}


def _is_driver(facts: Facts) -> bool:
    try:
        return bool(Driver(facts.known["driver"].value))
    except ValueError:
        return False


def find_clashes(facts: Facts) -> Iterator[Clash]:
    """A rule counts as broken only if every possibility breaks it."""
    known = candidates(facts)

    def bindings(parties: frozenset[str], **more: list[Any]) -> list[dict[str, Any]]:
        pools = {party: {**known, **more}.get(party, []) for party in parties}
        return [dict(zip(pools, rows, strict=True)) for rows in itertools.product(*pools.values())]

    def clash(row: Rule | Cap | Defect, binding: dict[str, Any], *more: str, certain: bool = True) -> Clash:
        sentence = fill_reason(row.reason, binding)
        if "torch" in binding and "torch" not in facts.known:  # only its CUDA is known, so name no release
            sentence = sentence.replace(f"torch {binding['torch']}", "this torch")
        lines = [
            facts.known[name].evidence for party in binding for name in _FACTS_OF.get(party, ()) if name in facts.known
        ]
        return Clash(_code(row, binding), sentence, tuple(dict.fromkeys((*sorted(lines), *more))), certain)

    for rule in facts.table.rules:
        if not rule.code or rule.ops or rule.newer_gpu:
            continue
        for gpu, line in facts.gpus.values() if "gpu" in rule.subjects else [(None, "")]:
            cases = bindings(rule.subjects, gpu=[gpu])
            unknowable = rule.test == "torch-has-code" and any(not case["torch"].archs for case in cases)
            if cases and not unknowable and not any(map(rule.holds, cases)):
                yield clash(rule, cases[-1], *filter(None, [line]), certain=not rule.precaution)
    for cap in facts.table.caps:
        cases, name = bindings(cap.when.subjects), cap.requirement.name
        version = facts.version(name)
        if version and version not in cap.requirement.specifier and cases and all(map(cap.when.matches, cases)):
            yield clash(cap, cases[-1], facts.known[name].evidence, certain=not cap.precaution)
    for defect in facts.table.defects:
        cases = bindings(defect.when.subjects)
        if defect.package in facts.known and cases and all(map(defect.when.matches, cases)):
            yield clash(defect, cases[-1], facts.known[defect.package].evidence)


def _code(row: Rule | Cap | Defect, binding: dict[str, Any]) -> str:
    """One rule covers both directions: a GPU can be too new for a build, or too old."""
    test = row.test if isinstance(row, Rule) else ""
    covered = ()
    if test == "torch-has-code":
        covered = binding["torch"].archs
    elif test == "nvcc-targets-gpu":
        covered = binding["cuda"].targets
    return row.code.replace("too-old", "too-new") if covered and binding["gpu"].capability < min(covered) else row.code


def torch_cuda(facts: Facts) -> Version | None:
    versions = {row.cuda for row in possible_torches(facts)}
    return versions.pop() if len(versions) == 1 else None
