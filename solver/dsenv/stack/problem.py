"""One problem for the search, and the preferences that pick among its answers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

from packaging.version import Version

from dsenv.model.machine import Target
from dsenv.model.parts import Part
from dsenv.model.project import ProjectFacts
from dsenv.model.request import PYPI, Request
from dsenv.model.requirements import newest_allowed, parse_requirement
from dsenv.stack.cautions import Cautions
from dsenv.stack.check import Given, StackCheck
from dsenv.stack.extensions import WantedExtension
from dsenv.stack.model import Added
from dsenv.stack.request_checks import request_checks, requirement_checks, series_pin, wanted_ops
from dsenv.stack.rule_checks import rule_checks
from dsenv.stack.search import Options, search
from dsenv.table.combination import Combination, combine, rows_of
from dsenv.table.model import RecordedBuild, Table
from dsenv.table.rows import DeepSpeed, Op, Row, Series, Toolkit, Torch


@dataclass(frozen=True)
class Problem:
    """The rows to choose among and the checks that they must pass. Each method that narrows it returns a new one."""

    table: Table
    target: Target
    request: Request
    ops: list[Op]
    options: Options
    checks: tuple[StackCheck, ...]
    cautions: Cautions
    avoided: frozenset[Torch]  # each is picked only if no other build of its release fits
    added: tuple[Added, ...] = ()  # `request` and `checks` include them
    extensions: Mapping[str, WantedExtension] = field(default_factory=dict)  # by name. `checks` include theirs.
    prefers_recorded: bool = True  # an upgrade takes the newest, recorded or not
    project: ProjectFacts = field(default_factory=ProjectFacts)

    @classmethod
    def of(cls, table: Table, target: Target, request: Request) -> Problem:
        ops = wanted_ops(table, target, request)
        torches = [torch for torch in table.torches if torch.platform == target.platform]
        cautions = Cautions.of(table, target.machines, request.overrides)
        avoided = frozenset(torch for torch in torches if cautions.why_avoid(torch))
        checks = (*request_checks(table, target, request, ops), *rule_checks(table, target, ops))
        pins = [check for check in checks if check.is_pin and check.parts == {"torch"}]
        replaced = _replaced_releases(row for row in avoided if all(pin.holds({"torch": row}) for pin in pins))
        options: dict[Part, Sequence[Row]] = {
            "torch": _by_preference(table, target, torches, avoided, replaced),
            "deepspeed": sorted(table.deepspeeds, key=lambda row: row.version, reverse=True),
            "cuda": table.toolkits,
            "gxx": table.gxxs,
            "python": table.pythons,
        }
        if not target.gpus:
            del options["cuda"]
        return cls(table, target, request, ops, options, (), cautions, avoided).with_checks(checks)

    def anew(self, *, target: Target | None = None, request: Request | None = None) -> Problem:
        """Return the same project's problem for other machines, or with another request."""
        return replace(Problem.of(self.table, target or self.target, request or self.request), project=self.project)

    @property
    def torches(self) -> Sequence[Torch]:
        return cast(Sequence[Torch], self.options["torch"])

    @property
    def usual_torches(self) -> list[Torch]:
        """PyPI's wheels, and the builds that take the place of those to avoid. All, if the best is none of those."""
        replaced = _replaced_releases(self.avoided)
        usual = [torch for torch in self.torches if torch.index == PYPI or torch.release in replaced]
        best = self.best_answer()
        return usual if best and best["torch"] in usual else list(self.torches)

    @property
    def deepspeeds(self) -> Sequence[DeepSpeed]:
        return cast(Sequence[DeepSpeed], self.options["deepspeed"])

    @property
    def pythons(self) -> Sequence[Series]:
        return cast(Sequence[Series], self.options["python"])

    @property
    def givens(self) -> list[Given]:
        return list(dict.fromkeys(check.given for check in self.checks if check.given))

    def python_in(self, answer: Combination) -> Version:
        """Return the Python that markers are judged for. It has a patch release if the request limits that."""
        return newest_allowed(answer["python"].version, self.request.python)

    def pins_on(self, part: Part) -> list[str]:
        """Return the labels of the user's pins on `part`."""
        labels = [check.given.label for check in self.checks if check.given and check.is_pin and part in check.parts]
        return list(dict.fromkeys(labels))

    def with_checks(self, checks: Iterable[StackCheck]) -> Problem:
        """Replace the checks. One about a part that this stack does not have is left out."""
        return replace(self, checks=tuple(check for check in checks if check.parts <= self.options.keys()))

    def adding(self, *checks: StackCheck) -> Problem:
        return self.with_checks((*checks, *self.checks))

    def with_added(self, more: Iterable[Added]) -> Problem:
        """Add requirements that the user did not write."""
        problem = self
        for added in more:
            request = problem.request
            if added.install:
                request = replace(request, requirements=(*request.requirements, added.requirement))
            elif added.limits_a_package:
                request = replace(request, constraints=(*request.constraints, added.requirement))
            checks = self.checks_of(added)
            problem = replace(problem.adding(*checks), request=request, added=(*problem.added, added))
        return problem

    def checks_of(self, added: Added) -> list[StackCheck]:
        """Return what a requirement means for the stack."""
        requirement = parse_requirement(added.requirement)
        if added.name == "python":
            return [series_pin("python", str(requirement.specifier))]
        return list(requirement_checks(self.table, requirement))

    def with_extension(self, wanted: WantedExtension) -> Problem:
        return replace(self.adding(*wanted.checks()), extensions={**self.extensions, wanted.name: wanted})

    def without(self, *givens: Given) -> Problem:
        """Drop every check that comes from one of `givens`."""
        return self.with_checks(check for check in self.checks if check.given not in givens)

    def without_check(self, dropped: StackCheck) -> Problem:
        return self.with_checks(check for check in self.checks if check is not dropped)

    def among(self, part: Part, rows: Sequence[Row]) -> Problem:
        """Let `part` be only one of `rows`, with the first most preferred."""
        return replace(self, options={**self.options, part: rows})

    def at_release(self, part: Part, release: Version) -> Problem:
        """Let `part` be only a build of this release."""
        return self.among(part, [row for row in self.options[part] if row.release == release])

    def fitting_rows(self, part: Part) -> dict[Version, list[Row]]:
        """Return the rows of `part` that some stack has, by release."""
        fitting: dict[Version, list[Row]] = {}
        own_checks = [check for check in self.checks if part in check.parts]
        answer = self.best_answer()
        if answer is None:
            return {}
        for row in self.options[part]:
            # The last answer mostly works with the next row too, and trying that is far quicker than a search.
            nearby = answer | combine([(part, row)])
            broken = next((check for check in own_checks if not check.holds(nearby)), None)
            if broken:
                is_hopeless = all(len(self.options[other]) == 1 for other in broken.parts - {part})
                found = None if is_hopeless else self.among(part, [row]).any_answer()
                if found is None:
                    continue
                answer = found
            fitting.setdefault(row.release, []).append(row)
        return fitting

    def any_answer(self) -> Combination | None:
        """Return the newest stack that fits, whether or not it was ever built."""
        return search(self.options, self.checks, _ranking)

    def best_answer(self) -> Combination | None:
        """Return a stack with a recorded build if one fits, and else the newest that fits.

        Python is left open here. Otherwise, asking for another Python would pull in an old torch built with it. Beside
        that torch, DeepSpeed is the newest that fits: a build says nothing against a later release.
        """
        return self._best_answer

    @cached_property
    def _best_answer(self) -> Combination | None:
        if not self.prefers_recorded:
            return self.any_answer()
        for rows, build in self._recorded_stacks():
            pythons = sorted(self.pythons, key=lambda python: python.version != build.versions["python"])
            narrowed = self.among("python", pythons)
            for part, row in rows.items():
                narrowed = narrowed.among(part, [row])
            if narrowed.any_answer():
                return narrowed.among("deepspeed", self.deepspeeds).any_answer()
        return self.any_answer()

    def _recorded_stacks(self) -> list[tuple[dict[Part, Row], RecordedBuild]]:
        """Return each recorded build whose rows, Python's aside, are among the options. The most preferred is first."""
        by_version: dict[Part, dict[Version, Row]] = {
            part: {row.version: row for row in rows if _is_from_recorded_source(row) and row not in self.avoided}
            for part, rows in self.options.items()
            if part != "python"
        }
        recorded = []
        for build in self.table.builds:
            if build.platform != self.target.platform or build.versions.keys() != self.options.keys():
                continue
            if all(build.versions[part] in rows for part, rows in by_version.items()):
                recorded.append(({part: rows[build.versions[part]] for part, rows in by_version.items()}, build))
        return sorted(recorded, key=lambda entry: self._places(entry[0]))

    def _places(self, rows: dict[Part, Row]) -> list[int]:
        """Return where each of `rows` stands in its part's order of preference."""
        combination = combine(rows.items())
        return [_ranking(part, self.options[part], combination).index(row) for part, row in rows.items()]

    def was_built(self, answer: Combination) -> bool:
        """Return whether exactly this stack, from the same sources, has a recorded build."""
        rows = rows_of(answer)
        if self.request.cuda_channel == "nvidia" or not all(map(_is_from_recorded_source, rows.values())):
            return False
        if any(wanted.url and wanted.name in self.options for wanted in self.request.wanted):  # a fork
            return False
        versions = {part: row.version for part, row in rows.items()}
        return RecordedBuild(self.target.platform, versions) in self.table.builds


def _is_from_recorded_source(row: Row) -> bool:
    """Builds are recorded with PyPI's torch and conda-forge's toolkit."""
    if isinstance(row, Torch):
        return row.index == PYPI
    if isinstance(row, Toolkit):
        return row.conda_forge
    return True


def _replaced_releases(avoided: Iterable[Torch]) -> set[Version]:
    return {torch.release for torch in avoided if torch.index == PYPI}


def _by_preference(
    table: Table, target: Target, torches: list[Torch], avoided: frozenset[Torch], replaced: set[Version]
) -> list[Torch]:
    """Put PyPI's wheels first, then the newest release, then the build that suits best.

    The builds of a `replaced` release stand where PyPI's would.
    """

    def preference(torch: Torch) -> tuple[bool, Version, bool, bool, bool, tuple[int, ...]]:
        if target.gpus:
            suits = any(toolkit.version == torch.cuda for toolkit in table.toolkits)
        else:
            suits = torch.cuda is None
        cuda = torch.cuda.release if torch.cuda else ()
        on_pypi = torch.index == PYPI
        return on_pypi or torch.release in replaced, torch.release, torch not in avoided, on_pypi, suits, cuda

    return sorted(torches, key=preference, reverse=True)


def _ranking(part: Part, rows: Sequence[Row], picked: Combination) -> Sequence[Row]:
    """Order the toolkits by their nearness to torch's CUDA.

    The other parts' order does not depend on what was picked.
    """
    torch_cuda = picked["torch"].cuda if part == "cuda" else None
    if torch_cuda is None:
        return rows

    def distance(toolkit: Toolkit) -> tuple[bool, bool, bool, bool, int]:
        """torch's own version comes first, then conda-forge's, then the nearest newer, then the nearest older."""
        return (
            toolkit.version != torch_cuda,
            toolkit.version.major != torch_cuda.major,
            not toolkit.conda_forge,
            toolkit.version < torch_cuda,
            abs(toolkit.version.minor - torch_cuda.minor),
        )

    return sorted(cast(Sequence[Toolkit], rows), key=distance)
