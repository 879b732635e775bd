"""Which pins of a previous lock a new solve keeps."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import Version

from dsenv.fetch.addresses import address_for_lock
from dsenv.fetch.git import GitUrl
from dsenv.inputs.read import Inputs
from dsenv.lock.model import CondaFile, Lock, LockedFile, PypiFile, versions_with_python
from dsenv.model.parts import Part
from dsenv.model.request import Request
from dsenv.model.requirements import parse_requirement, without_local
from dsenv.resolve.facts import OfStack, Strength
from dsenv.stack.check import StackCheck
from dsenv.stack.model import Added, is_row_of, part_versions
from dsenv.stack.problem import Problem
from dsenv.table.conditions import Versions, is_within
from dsenv.table.rows import Row
from dsenv.table.rules import Rule

_BY_IMPORTANCE: tuple[Part, ...] = ("python", "torch", "deepspeed", "cuda", "gxx")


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

    def settled(self) -> dict[str, str]:
        """Return the versions that the lock has chosen, with Python's and with those that are to be upgraded."""
        return {name: version.partition("+")[0] for name, version in versions_with_python(self.lock).items()}

    def tool_versions(self, package: str) -> dict[str, str]:
        """Return the versions of the tools that built `package`."""
        tools = [tool for recipe in self.lock.recipes if recipe.package == package for tool in recipe.tools]
        return self._versions(tools)

    def _versions(self, files: Iterable[PypiFile]) -> dict[str, str]:
        return {
            file.name: file.release if file.is_prebuilt else file.version for file in files if self.keeps(file.name)
        }

    def limits_that_hold(self, versions: Versions, rules: Iterable[Rule]) -> list[Added]:
        """Return the limits that solves added, and whose packages are as they were.

        The kept pins already obey them, so nothing else would tell why those packages are not newer.
        """
        if not self.is_own:  # its limits may be for other machines
            return []
        before = self.settled()
        both = before.keys() & versions.keys()
        unchanged = {
            name for name in both if canonicalize_version(versions[name].public) == canonicalize_version(before[name])
        }
        by_reason = {rule.reason: rule for rule in rules}
        limits = []
        for added in self.lock.stack.added:
            is_of_stack = added.by == "rule" and not (added.because_of or added.rule)
            if added.by == "fix" or added.install or is_of_stack:
                continue
            when = by_reason[added.reason].when if added.reason in by_reason else {}
            applies = all(is_within(versions[name], when[name]) for name in unchanged & when.keys() - {added.name})
            if applies and unchanged.issuperset((added.name, *added.because_of)):
                limits.append(added)
        return limits

    def at_locked_commits(self, inputs: Inputs) -> Request:
        """Hold each git requirement at its commit, unless it now names another branch or tag."""
        commits = {
            (package.name, package.git, package.ref): package.commit
            for package in self.lock.direct
            if self.keeps(package.name)
        }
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

    def facts(self, problem: Problem) -> list[OfStack]:
        """Return a fact for each part of the previous stack that is kept. The least important part yields first."""
        facts = []
        for rank, part in enumerate(_BY_IMPORTANCE):
            if part in problem.options and self.keeps(part) and (check := self._check(problem, part)):
                strength = Strength.KEPT_PYTHON if part == "python" else Strength.KEPT_STACK
                facts.append(OfStack(strength=strength, rank=rank, name=check.name, check=check))
        return facts

    def _check(self, problem: Problem, part: Part) -> StackCheck | None:
        name, same = f"the previous lock's {part}", self._same_rows(problem, part)
        if part not in ("cuda", "gxx"):
            return StackCheck(name, frozenset({part}), lambda stack: stack[part] in same)
        # A toolkit and a compiler are kept only beside the torch that they were chosen for.
        release = self.lock.stack.torch.partition("+")[0]
        if not (self.keeps("torch") and self.is_own and self.shared.get("torch", release) == release):
            return None
        torches = self._same_rows(problem, "torch")
        return StackCheck(
            name, frozenset({"torch", part}), lambda stack: stack[part] in same or stack["torch"] not in torches
        )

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
