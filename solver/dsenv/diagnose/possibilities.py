"""Work out which of the table's rows the environment may have, from facts that are often incomplete."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from packaging.version import Version

from dsenv.diagnose.facts import Facts
from dsenv.diagnose.logs.listings import RUNTIME_FACT
from dsenv.model.machine import Driver
from dsenv.model.parts import Subject
from dsenv.model.request import PYPI
from dsenv.table.combination import Value
from dsenv.table.rows import DeepSpeed, Series, Toolkit, Torch


def possibilities(facts: Facts) -> dict[Subject, Sequence[Value]]:
    """Return everything that each subject may be. The list is empty where nothing is known."""
    torches = possible_torches(facts)
    driver = relevant_driver(facts)
    glibc = facts.version("glibc")
    return {
        "torch": torches,
        "deepspeed": _possible_deepspeeds(facts, torch_is_known=bool(torches)),
        "cuda": possible_toolkits(facts),
        "gxx": possible_series(facts, "gxx"),
        "python": possible_series(facts, "python"),
        "driver": [driver] if driver else [],
        "glibc": [glibc] if glibc else [],
    }


def possible_torches(facts: Facts) -> list[Torch]:
    """Return the builds that agree with what is known.

    A release that the table lacks is taken to be like its nearest.
    """
    release = facts.version("torch")
    builds = [row for row in facts.table.torches if row.platform == facts.linux_platform]
    is_stated = "torch_cuda" in facts.known  # as a version, or as "none"
    cuda = facts.version("torch_cuda") if is_stated else _cuda_of_runtime_wheels(facts, builds)
    if not is_stated and not cuda:
        # Without a word on its CUDA, pip's torch is PyPI's build, and conda's may be any.
        may_be_any = "torch_from_conda" in facts.known or facts.platform != "linux-64"
        return [row for row in builds if row.release == release and (may_be_any or row.index == PYPI)]

    builds = [row for row in builds if row.cuda == cuda]
    if not release:
        return builds
    if same_release := [row for row in builds if row.release == release]:
        return same_release
    if builds:
        older = [row for row in builds if row.release < release]
        nearest = max(older, key=lambda row: row.release, default=builds[0])
        return [replace(nearest, release=release)]
    if cuda:  # no listed build has this CUDA, so nothing is known of its machine code
        return [replace(facts.table.torches[0], release=release, cuda=cuda, archs=(), floor=facts.table.floor(cuda))]
    return []


def _cuda_of_runtime_wheels(facts: Facts, builds: list[Torch]) -> Version | None:
    """Runtime wheels are often left over from another torch, so one tells only if it alone fits this release."""
    listed = {facts.version(name) for name in facts.known if name.startswith(RUNTIME_FACT)}
    fitting = listed & {row.cuda for row in builds if row.release == facts.version("torch")}
    return fitting.pop() if len(fitting) == 1 else None


def torch_cuda(facts: Facts) -> Version | None:
    """Return the CUDA version of torch, if every possible build has the same."""
    versions = {row.cuda for row in possible_torches(facts)}
    return versions.pop() if len(versions) == 1 else None


def _possible_deepspeeds(facts: Facts, *, torch_is_known: bool) -> Sequence[DeepSpeed]:
    rows = facts.table.deepspeeds
    if version := facts.version("deepspeed"):
        nearest = max((row for row in rows if row.version <= version), key=lambda row: row.version, default=rows[0])
        return [replace(nearest, version=version)]
    # A clash of torch and nvcc may hold for every DeepSpeed.
    return rows if torch_is_known or "nvcc" in facts.known else []


def possible_toolkits(facts: Facts) -> list[Toolkit]:
    table = facts.table
    return [row for row in (*table.toolkits, *table.retired_toolkits) if row.version == facts.version("nvcc")]


def possible_series(facts: Facts, name: str) -> list[Series]:
    version = facts.version(name)
    return [Series(version)] if version else []


def relevant_driver(facts: Facts) -> Driver | None:
    """Return the driver, unless nvidia-smi shows that forward compatibility libraries let it run torch's CUDA."""
    if not facts.version("driver"):
        return None
    newest_it_runs, cuda = facts.version("banner"), torch_cuda(facts)
    if newest_it_runs and cuda and newest_it_runs.major >= cuda.major:
        return None
    try:
        return Driver(facts.known["driver"].value)
    except ValueError:
        return None
