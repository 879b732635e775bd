"""One question for the search, and the preferences that pick among its answers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dsenv.model.machine import Target
from dsenv.model.request import PYPI, Request
from dsenv.stack.checks import request_checks, rule_checks, wanted_ops
from dsenv.stack.search import Check, Pools, search
from dsenv.table.model import Build, Table
from dsenv.table.rows import Op, Toolkit, Torch
from dsenv.table.rules import Binding


@dataclass(frozen=True)
class Problem:
    table: Table
    target: Target
    request: Request
    ops: list[Op]
    pools: Pools
    checks: tuple[Check, ...]

    @classmethod
    def of(cls, table: Table, target: Target, request: Request) -> Problem:
        ops = wanted_ops(table, target, request)
        torches = [torch for torch in table.torches if torch.platform == target.platform]
        pools: dict[str, Sequence[Any]] = {
            "torch": sorted(torches, key=lambda torch: _torch_rank(table, target, torch), reverse=True),
            "deepspeed": sorted(table.deepspeeds, key=lambda row: row.version, reverse=True),
            "cuda": table.toolkits,
            "gxx": table.gxxs,
            "python": table.pythons,
        }
        if not target.gpus:
            del pools["cuda"]
        checks = (*request_checks(table, target, request, ops), *rule_checks(table, target, ops))
        return cls(table, target, request, ops, pools, tuple(check for check in checks if check.parts <= pools.keys()))

    def adding(self, *checks: Check) -> Problem:
        return replace(self, checks=(*checks, *self.checks))

    def keeping(self, checks: Iterable[Check]) -> Problem:
        return replace(self, checks=tuple(checks))

    def among(self, **pools: Sequence[Any]) -> Problem:
        return replace(self, pools={**self.pools, **pools})

    def any_answer(self) -> Binding | None:
        """The newest stack that fits, whether or not it was ever built."""
        return search(self.pools, self.checks, _rank)

    def best_answer(self) -> Binding | None:
        """A stack with a recorded build if one fits, else the newest.

        Python is left open here, or asking for another Python would pull in whatever old torch was built with it.
        """
        by_name = {part: {str(row): row for row in rows if _on_record(row)} for part, rows in self.pools.items()}
        recorded = []
        for build in self.table.builds:
            rows = {part: by_name[part].get(getattr(build, part)) for part in self.pools if part != "python"}
            if build.platform == self.target.platform and all(rows.values()) and bool(build.cuda) == ("cuda" in rows):
                recorded.append((rows, build))
        recorded.sort(key=lambda entry: self._position(entry[0]))
        for rows, build in recorded:
            pythons = sorted(self.pools["python"], key=lambda python: str(python) != build.python)
            if answer := self.among(**{part: [row] for part, row in rows.items()}, python=pythons).any_answer():
                return answer
        return self.any_answer()

    def _position(self, rows: Binding) -> list[int]:
        return [_rank(part, self.pools[part], rows).index(row) for part, row in rows.items()]

    def was_built(self, answer: Binding) -> bool:
        names = {"cuda": "", **{part: str(row) for part, row in answer.items()}}
        same_sources = all(map(_on_record, answer.values())) and self.request.cuda_channel != "nvidia"
        forked = any(wanted.url and wanted.name in self.pools for wanted in self.request.wanted)
        return same_sources and not forked and Build(self.target.platform, **names) in self.table.builds


def _on_record(row: object) -> bool:
    """Builds are recorded with PyPI's torch and conda-forge's toolkit."""
    if isinstance(row, Torch):
        return row.index == PYPI
    return row.conda_forge if isinstance(row, Toolkit) else True


def _torch_rank(table: Table, target: Target, torch: Torch) -> tuple[Any, ...]:
    has_twin = any(toolkit.version == torch.cuda for toolkit in table.toolkits)
    suits = has_twin if target.gpus else torch.cuda is None
    return torch.index == PYPI, torch.release, suits, torch.cuda.release if torch.cuda else ()


def _rank(part: str, rows: Sequence[Any], chosen: Binding) -> Sequence[Any]:
    """Toolkits: torch's own CUDA version, then conda-forge's, then the nearest newer, then the nearest older."""
    if part != "cuda" or not (own := chosen["torch"].cuda):
        return rows
    return sorted(
        rows,
        key=lambda row: (
            row.version != own,
            row.version.major != own.major,
            not row.conda_forge,
            row.version < own,
            abs(row.version.minor - own.minor),
        ),
    )
