"""Find the names and arguments that an answer's release of a package lacks, and the releases that have them."""

from __future__ import annotations

from collections.abc import Collection

from packaging.specifiers import SpecifierSet

from dsenv.model.project import Use
from dsenv.resolve.answer import Answer
from dsenv.resolve.uv.names import ranges_with
from dsenv.table.conditions import is_within


def lacking_names(answer: Answer, package: str, uses: Collection[Use]) -> dict[Use, SpecifierSet]:
    """The table is asked first. It knows of torch, whose wheels are too large, and of what reading cannot tell."""
    table, version = answer.problem.table, answer.versions[package]
    known = {use: need.specifier for use in uses if (need := table.packages.need_of(use)) and need.name == package}
    lacking = {use: wanted for use, wanted in known.items() if not is_within(version, wanted)}
    if package not in answer.wheels or package in table.torch_family:
        return lacking
    indexes = answer.resolver.indexes
    verdicts = indexes.has_names(answer.wheels[package], [use for use in uses if use not in known])
    if absent := [use for use, verdict in verdicts.items() if verdict is False]:
        lacking |= ranges_with(indexes, answer.releases(package), version, absent, answer.problem.request.as_of)
    return lacking
