"""Rules between any Python packages. Unlike the stack's own rules, they steer, and `--accept` gets past one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.table.settings import DsConfig, has_settings, value_at
from dsenv.util.schema import Element

TORCH_CUDA = "torch.cuda"  # a rule can ask about it, but no requirement changes it
Versions = Mapping[str, Version]  # by package, and TORCH_CUDA
# What a project that names no DeepSpeed config is taken to train with, and what it may train with.
_USUAL: list[DsConfig] = [{"zero_optimization": {"stage": stage}} for stage in (1, 2, 3)]
_OFFLOADED: list[DsConfig] = [
    {"zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu"}}} for stage in (1, 2, 3)
]
_OPPOSITE = {">=": "<", "<": ">=", "<=": ">", ">": "<=", "==": "!=", "!=": "=="}


@dataclass(frozen=True, eq=False, kw_only=True)
class PackageRule:
    """Where every package of `when` is there in its range, each one of `needs` that is there must be in its own."""

    name: str
    when: Mapping[str, SpecifierSet]
    needs: Mapping[str, SpecifierSet]
    reason: str
    source: str
    without_gpu: bool = False  # it applies only to a target that has no GPU
    precaution: bool = False  # breaking it fails only for some uses
    only_for: str = ""  # the work that fails, where that is not every import or training run
    wrong_results: bool = False  # breaking it raises no error, and training computes something else
    settings: Mapping[str, re.Pattern[str]] = field(default_factory=dict)  # it concerns only configs that have these
    is_doubtful: bool = False  # it is not known whether the project trains with those settings

    @property
    def is_grave(self) -> bool:
        """Whether a lock that breaks it is known not to work."""
        return not (self.precaution or self.only_for or self.is_doubtful)

    def concerns(self, config: DsConfig) -> bool:
        return has_settings(config, self.settings)

    def concerns_stage(self, zero_stage: str) -> bool:
        pattern = self.settings.get("zero_optimization.stage")
        return not pattern or bool(pattern.fullmatch(zero_stage))

    def for_configs(self, configs: Sequence[DsConfig]) -> PackageRule | None:
        """Return the rule as it holds for a project with these DeepSpeed configs, or None if it does not."""
        if any(map(self.concerns, configs or _USUAL)):
            return self
        if not configs and self.is_grave and any(map(self.concerns, _OFFLOADED)):
            return replace(self, is_doubtful=True, reason=f"{self.reason}; no --ds-config rules that out")
        for config in configs:
            decided = {path: pattern for path, pattern in self.settings.items() if value_at(config, path) != "auto"}
            if self.is_grave and has_settings(config, decided):
                return replace(self, is_doubtful=True, reason=f'{self.reason}; your config leaves that to "auto"')
        return None

    def packages(self, unmet: list[str]) -> tuple[str, ...]:
        """Return the packages that are at odds."""
        return tuple(dict.fromkeys("torch" if name == TORCH_CUDA else name for name in (*self.when, *unmet)))

    def unmet(self, versions: Versions, *, has_gpu: bool) -> list[str]:
        """Return the names in `needs` that break the rule."""
        if self.without_gpu and has_gpu:
            return []
        if not all(name in versions and is_within(versions[name], wanted) for name, wanted in self.when.items()):
            return []
        return [
            name for name, wanted in self.needs.items() if name in versions and not is_within(versions[name], wanted)
        ]

    def ways_out(self, unmet: list[str]) -> list[str]:
        """Return each requirement that would mend the rule, or a part of it: first those that meet `needs`."""
        requirements = [f"{name}{self.needs[name]}" for name in unmet if name != TORCH_CUDA]
        for name, wanted in self.when.items():
            # Where a later release has mended the fault, one from before the fault began is no way out: it is ancient.
            caps = [clause for clause in wanted if clause.operator in ("<", "<=")]
            if name != TORCH_CUDA:
                clauses = sorted(caps or wanted, key=str)
                requirements += [f"{name}{_OPPOSITE[clause.operator]}{clause.version}" for clause in clauses]
        return requirements


def is_within(version: Version, wanted: SpecifierSet) -> bool:
    return wanted.contains(version, prereleases=True)


def read_package_rule(key: Element, row: Element) -> PackageRule:
    row.only("when", "needs", "reason", "source", "without-gpu", "precaution", "only-for", "wrong-results", "settings")
    if not row["when"].items() or not row["needs"].items():
        row.fail("must have both `when` and `needs`")
    return PackageRule(
        name=key.text(),
        when=_ranges(row["when"]),
        needs=_ranges(row["needs"]),
        reason=row["reason"].text(),
        source=row["source"].text(),
        without_gpu=row["without-gpu"].flag(),
        precaution=row["precaution"].flag(),
        only_for=row["only-for"].text(""),
        wrong_results=row["wrong-results"].flag(),
        settings={path.text(): pattern.pattern() for path, pattern in row["settings"].items()},
    )


def _ranges(element: Element) -> dict[str, SpecifierSet]:
    ranges = {}
    for key, value in element.items():
        name = TORCH_CUDA if key.text() == TORCH_CUDA else canonicalize_name(key.parse(Requirement).name)
        ranges[name] = value.parse(SpecifierSet)
        if any(clause.operator not in _OPPOSITE for clause in ranges[name]):
            value.fail(f"may compare only with {', '.join(_OPPOSITE)}")
    return ranges
