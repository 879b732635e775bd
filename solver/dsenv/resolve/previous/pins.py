"""Which pins of a previous lock a new solve keeps."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import Version

from dsenv.fetch.addresses import address_for_lock
from dsenv.fetch.git import GitUrl
from dsenv.lock.model import CondaFile, Lock, LockedFile, PypiFile, locked_versions
from dsenv.model.parts import Part
from dsenv.model.request import Request
from dsenv.model.requirements import parse_requirement, without_local
from dsenv.project.inputs import Inputs
from dsenv.stack.model import Added, is_row_of, part_versions
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.table.conditions import Versions
from dsenv.table.rows import Row

_BY_IMPORTANCE: tuple[Part, ...] = ("torch", "deepspeed", "python", "cuda", "gxx")


@dataclass(frozen=True)
class PreviousPins:
    """A lock whose pins are kept where they still fit, apart from those of the packages in `upgrade`."""

    lock: Lock
    upgrade: Collection[str] = ()
    shared: Mapping[str, str] = field(default_factory=dict)  # other environments' releases, which outrank the lock's
    is_own: bool = True  # without this, it is another environment's lock

    def keeps(self, name: str) -> bool:
        return canonicalize_name(name) not in map(canonicalize_name, self.upgrade)

    def unknown_upgrades(self) -> list[str]:
        """Return the names in `upgrade` that the lock does not have."""
        locked: list[LockedFile] = [*self.lock.conda, *self.lock.pypi_files, *self.lock.direct]
        known = {"cuda", *(canonicalize_name(file.name) for file in locked)}
        return [name for name in self.upgrade if canonicalize_name(name) not in known]

    def conda_files(self) -> list[CondaFile]:
        return [file for file in self.lock.conda if self.keeps(file.name)]

    def pypi_versions(self) -> dict[str, str]:
        shared = {name: version for name, version in self.shared.items() if name != "python"}
        return self._versions(self.lock.pypi) | shared

    def tool_versions(self, package: str) -> dict[str, str]:
        """Return the versions of the tools that built `package`."""
        tools = [tool for recipe in self.lock.recipes if recipe.package == package for tool in recipe.tools]
        return self._versions(tools)

    def _versions(self, files: Iterable[PypiFile]) -> dict[str, str]:
        return {
            file.name: file.release if file.is_prebuilt else file.version for file in files if self.keeps(file.name)
        }

    def steering_that_holds(self, versions: Versions) -> list[Added]:
        """Return the limits that rules added, and whose packages are as they were.

        The kept pins already obey them, so nothing else would tell why those packages are not newer.
        """
        before = {
            name: canonicalize_version(version.partition("+")[0])
            for name, version in locked_versions(self.lock).items()
        }

        def is_unchanged(name: str) -> bool:
            return name in versions and name in before and canonicalize_version(versions[name].public) == before[name]

        if not self.is_own:  # its limits may be for other machines
            return []
        limits = [added for added in self.lock.stack.added if added.by == "rule" and not added.install]
        return [
            added for added in limits if added.because_of and all(map(is_unchanged, (added.name, *added.because_of)))
        ]

    def at_locked_commits(self, inputs: Inputs) -> Request:
        """Hold each git requirement at its commit, unless it now names another branch or tag."""
        commits = {(one.name, one.git, one.ref): one.commit for one in self.lock.direct if self.keeps(one.name)}
        requirements = []
        for wanted in map(parse_requirement, inputs.request.requirements):
            if wanted.url and wanted.url.startswith("git+"):
                git = GitUrl.parse(wanted.url)
                ref = commits.get(
                    (wanted.name, address_for_lock(wanted.url, inputs.address_variables), git.ref), git.ref
                )
                wanted.url = str(replace(git, ref=ref))
            requirements.append(str(wanted))
        return replace(inputs.request, requirements=tuple(requirements))

    def stack(self, problem: Problem) -> Combination | None:
        """Return as much of the previous stack as still passes the rules. The least important parts give way first."""
        parts = [part for part in _BY_IMPORTANCE if part in problem.options]
        kept: set[Part] = set()
        release = self.lock.stack.torch.partition("+")[0]
        has_own_torch = self.is_own and self.shared.get("torch", release) == release
        for part in parts:
            # A toolkit and a compiler are kept only beside the torch that they were chosen for.
            if not self.keeps(part) or (part in ("cuda", "gxx") and not ("torch" in kept and has_own_torch)):
                continue
            same = self._same_rows(problem, part)
            if problem.among(part, same).any_answer():
                problem = problem.among(part, same)
                kept.add(part)
        if not all(map(self.keeps, parts)):  # an upgrade takes the newest, recorded or not
            return problem.any_answer()
        return problem.best_answer() if "torch" in kept else None

    def _same_rows(self, problem: Problem, part: Part) -> list[Row]:
        """Another environment lends only a release. For that, torch does not leave the index that it would be from."""
        rows = problem.options[part]
        own = part_versions(self.lock.stack)[part].partition("+")[0]
        release = self.shared.get(part, own)
        if self.is_own and release == own:
            return [row for row in rows if is_row_of(self.lock.stack, part, row)]
        same = [row for row in rows if release and without_local(row.version) == Version(release)]
        if part != "torch" or (usual := problem.best_answer()) is None:
            return same
        index = self.lock.stack.torch_index if self.is_own else usual["torch"].index
        return [row for row in problem.torches if row in same and row.index == index]
