"""From what the user gave to a plan or a lock. Settings and the network are touched only when they are needed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from dsenv.errors import InputError
from dsenv.fetch.site import Site
from dsenv.lock.model import Lock
from dsenv.metadata.new_rows import Deriver
from dsenv.model.machine import Machine, Target
from dsenv.model.request import Request
from dsenv.project.inputs import Inputs, read_inputs
from dsenv.stack.choose import choose
from dsenv.stack.describe import make_plan
from dsenv.stack.model import Plan
from dsenv.stack.problem import Problem
from dsenv.table.model import Table
from dsenv.util.progress import Progress


@dataclass
class Question:
    machines: Target | Machine
    given: Request
    base: Path
    table: Table
    flags: Site | None
    progress: Progress
    warnings: list[str] = field(default_factory=list)

    def plan(self) -> Plan:
        problem = self._problem(self.inputs.request)
        answer = choose(problem)
        if problem.request.conda or any(wanted.name not in ("torch", "deepspeed") for wanted in problem.request.wanted):
            from dsenv.resolve.locking import Locker

            fit = Locker(problem, self.site, self.progress).fit(torch_from_index=False)
            problem, answer = fit.problem, fit.answer
        return make_plan(problem, answer, tuple(self.warnings))

    def solve(self, keep: Lock | None, upgrade: Collection[str]) -> Lock:
        from dsenv.lock.read import parse_lock
        from dsenv.lock.write import dump_lock
        from dsenv.resolve.locking import Locker
        from dsenv.resolve.previous_pins import Earlier

        earlier = Earlier(keep, upgrade) if keep else None
        for name in earlier.unknown_upgrades() if earlier else ():
            self.progress.warn(f"{name} is not in the lock, so there is nothing of that name to upgrade.")
        problem = self._problem(earlier.at_locked_commits(self.inputs.request) if earlier else self.inputs.request)
        choose(problem)  # a refusal comes before any download
        lock = Locker(problem, self.site, self.progress, earlier).solve(self.inputs)
        # Through its own text, so that no lock is handed out that could not be read again.
        return parse_lock(dump_lock(lock), "the new lock")

    @cached_property
    def target(self) -> Target:
        return self.machines if isinstance(self.machines, Target) else Target((self.machines,))

    @cached_property
    def inputs(self) -> Inputs:
        return read_inputs(self.given, self.base, self.target.platform, self._name_of)

    @cached_property
    def site(self) -> Site:
        from dsenv.fetch.settings import load_site

        return load_site(self.flags, self.inputs.site)

    def _name_of(self, address: str) -> str:
        from dsenv.fetch.direct import fetch_source
        from dsenv.fetch.downloads import DownloadCache
        from dsenv.fetch.settings import load_site
        from dsenv.metadata.source_package import read_project

        name = read_project(*fetch_source(DownloadCache(load_site(self.flags)), address)).name
        if not name:
            raise InputError(
                "bad-requirement", f"The package at {address} does not state its name.", f'Write "NAME @ {address}".'
            )
        return name

    def _warn(self, warnings: Collection[str]) -> None:
        """At once, as a refusal may follow that they explain."""
        self.warnings += warnings
        for warning in warnings:
            self.progress.warn(warning)

    def _problem(self, request: Request) -> Problem:
        self._warn(self.inputs.warnings)
        if request.conda:
            from dsenv.resolve.torch_dependents import move_to_pypi

            request, moved = move_to_pypi(request, self.site, self.target.platform)
            self._warn(moved)
        if request.indexes:  # files often list PyPI itself as an extra index
            from dsenv.fetch.uv import default_index_url

            usual = {url.rstrip("/") for url in (default_index_url(), self.site.index("pypi"))}
            request = replace(
                request,
                indexes=tuple(name for name in request.indexes if self.site.index(name).rstrip("/") not in usual),
            )
        deriver = Deriver(self.table, lambda: self.site)
        table = deriver.extend(self.target, request)
        self._warn(deriver.warnings)
        return Problem.of(table, self.target, request)
