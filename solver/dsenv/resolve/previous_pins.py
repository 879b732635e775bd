"""Which pins of an earlier lock a new solve holds on to."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from dsenv.fetch.git import GitUrl
from dsenv.fetch.urls import without_credentials
from dsenv.lock.model import Lock
from dsenv.model.request import Request
from dsenv.model.requirements import parse_requirement
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination


@dataclass(frozen=True)
class Earlier:
    """A lock whose pins are kept where they still fit, apart from the packages in `upgrade`."""

    lock: Lock
    upgrade: Collection[str] = ()

    def keeps(self, name: str) -> bool:
        return canonicalize_name(name) not in map(canonicalize_name, self.upgrade)

    def unknown_upgrades(self) -> list[str]:
        locked = [*(file.name for file in self.lock.conda), *(file.name for file in self.lock.pypi_files)]
        known = set(map(canonicalize_name, ["cuda", *locked, *(entry.name for entry in self.lock.direct)]))
        return [name for name in self.upgrade if canonicalize_name(name) not in known]

    def at_locked_commits(self, request: Request) -> Request:
        """Hold each git requirement at its commit, unless it now names another branch or tag."""
        locked = {
            (entry.name, entry.git, entry.ref): entry.commit for entry in self.lock.direct if self.keeps(entry.name)
        }
        requirements = []
        for wanted in map(parse_requirement, request.requirements):
            if wanted.url and wanted.url.startswith("git+"):
                git = GitUrl.parse(wanted.url)
                wanted.url = str(
                    replace(git, ref=locked.get((wanted.name, without_credentials(git.url), git.ref), git.ref))
                )
            requirements.append(str(wanted))
        return replace(request, requirements=tuple(requirements))

    def stack(self, problem: Problem) -> Combination | None:
        """As much of the earlier stack as still passes the rules; the least important parts give way first."""
        stack = self.lock.stack
        same = {
            part: [row for row in rows if str(row) == getattr(stack, part)] for part, rows in problem.options.items()
        }
        same["torch"] = [row for row in same["torch"] if row.index == stack.torch_index]
        kept_torch = False
        for part in sorted(same, key=lambda part: part not in ("torch", "deepspeed", "python")):
            # A toolkit and compiler are kept only beside the torch that they were chosen for.
            follows = part in ("cuda", "gxx") and problem.options["torch"] != same["torch"]
            if self.keeps(part) and not follows and problem.among(part, same[part]).any_answer():
                problem, kept_torch = problem.among(part, same[part]), kept_torch or part == "torch"
        if not all(map(self.keeps, same)):
            return problem.any_answer()
        return problem.best_answer() if kept_torch else None
