"""The known faults of a lock: those that stand in it, and those that the table has learnt of since."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from dsenv.lock.model import Lock, locked_versions
from dsenv.lock.own_inputs import readable_configs
from dsenv.stack.model import torch_variant
from dsenv.table.conditions import TORCH_CUDA
from dsenv.table.model import Table
from dsenv.table.rows import cuda_of_variant
from dsenv.table.rules import Rule

KNOWN_FAULT = "known-fault"


@dataclass(frozen=True)
class KnownFault:
    rule: str
    message: str
    is_accepted: bool
    is_refused: bool  # `solve` would not write it


def known_faults(lock: Lock, base: Path, table: Table) -> list[KnownFault]:
    """`base` is where the lock's DeepSpeed configs are looked for."""
    accepted = lock.request.accept
    faults = {rule: KnownFault(rule, message, rule in accepted, is_refused=False) for rule, message in lock.faults}
    versions = _versions(lock)
    for rule, packages in broken_rules(lock, table.for_configs(readable_configs(lock, base)).packages.rules):
        is_let_through = rule.name in accepted or not lock.request.skipped_imports.isdisjoint(packages)
        message = f"{' and '.join(f'{name} {versions[name].public}' for name in packages)}: {rule.reason}"
        is_refused = rule.severity == "fatal" and not is_let_through
        faults[rule.name] = KnownFault(rule.name, message, rule.name in accepted, is_refused)
    return list(faults.values())


def broken_rules(lock: Lock, rules: Iterable[Rule]) -> Iterator[tuple[Rule, tuple[str, ...]]]:
    """Yield each of the rules that the lock breaks, with the packages that are at odds."""
    versions = _versions(lock)
    for rule in rules:
        if unmet := rule.unmet(versions, has_gpu=bool(lock.target.gpus)):
            yield rule, rule.packages(unmet)


def _versions(lock: Lock) -> dict[str, Version]:
    versions = {TORCH_CUDA: cuda_of_variant(torch_variant(lock.stack) or "cpu") or Version("0")}
    for name, text in locked_versions(lock).items():
        with contextlib.suppress(InvalidVersion):  # only its build will tell
            versions[name] = Version(text)
    return versions
