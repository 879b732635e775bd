"""Tell uv which releases of the extensions a stack can have, and what they require there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from packaging.version import Version

from dsenv.model.requirements import range_of
from dsenv.resolve.uv.indexes import Indexes
from dsenv.resolve.uv.linked_wheels import fitting_wheels, linked_wheels
from dsenv.resolve.uv.query import KnownMetadata
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.table.extensions import CUDA_MAJOR, Sdist

_USUAL_CUDA = 12  # beside a torch that has none


def extension_constraints(
    indexes: Indexes, problem: Problem, stack: Combination, kept: Mapping[str, str]
) -> Iterator[str]:
    """A release that would be compiled gives way to one that is prebuilt, unless a previous lock has `kept` it."""
    for name, wanted in problem.extensions.items():
        if wanted.is_direct or fitting_wheels(problem, linked_wheels(indexes, name), stack):
            continue
        usable = wanted.usable(stack)
        prebuilt = wanted.with_wheels(stack)
        versions = [
            sdist.version
            for sdist in usable
            if not prebuilt or sdist in prebuilt or str(sdist.version) == kept.get(name)
        ]
        if versions:
            yield name + range_of(versions, [sdist.version for sdist in wanted.extension.sdists])


def extension_metadata(problem: Problem, stack: Combination) -> Iterator[KnownMetadata]:
    """Yield the table's requirements for each release of the extensions in play. Some follow torch's CUDA."""
    asked = {wanted.name for wanted in problem.request.wanted if not wanted.url}
    for name, extension in problem.table.extensions.items():
        if wanted := problem.extensions.get(name):
            sdists = () if wanted.is_direct else wanted.sdists
        else:
            sdists = extension.sdists if name in asked else ()
        for sdist in sdists:
            if requires := requirements_in_table(sdist, stack["torch"].cuda):
                yield KnownMetadata(name, str(sdist.version), requires, sdist.requires_python)


def requirements_in_table(sdist: Sdist, cuda: Version | None) -> list[str]:
    """`cuda` is torch's."""
    return [need.replace(CUDA_MAJOR, str(cuda.major if cuda else _USUAL_CUDA)) for need in sdist.requires]
