"""Rules between any Python packages. Unlike the stack's own rules, they steer and warn, and never refuse."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.util.schema import Element

TORCH_CUDA = "torch.cuda"  # a rule can ask about it, but no requirement changes it
Versions = Mapping[str, Version]  # by package, and TORCH_CUDA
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
    row.only("when", "needs", "reason", "source", "without-gpu", "precaution", "only-for")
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
    )


def _ranges(element: Element) -> dict[str, SpecifierSet]:
    ranges = {}
    for key, value in element.items():
        name = TORCH_CUDA if key.text() == TORCH_CUDA else canonicalize_name(key.parse(Requirement).name)
        ranges[name] = value.parse(SpecifierSet)
        if any(clause.operator not in _OPPOSITE for clause in ranges[name]):
            value.fail(f"may compare only with {', '.join(_OPPOSITE)}")
    return ranges
