"""Choose among the wheels under --find-links, which often hold one release in a build for each torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from dsenv.model.binary import needs_in_name
from dsenv.model.request import FIND_LINKS
from dsenv.model.wheel_tags import best_wheel
from dsenv.resolve.uv.indexes import Indexes
from dsenv.stack.binaries import misfit
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination

Wheels = Mapping[Version, list[str]]  # file names by version, with its local part


def linked_wheels(indexes: Indexes, name: str) -> Wheels:
    """Return the package's wheels whose version has a local part, such as +cu12torch2.8."""
    wheels = defaultdict(list)
    for file in indexes.files(FIND_LINKS, name):
        try:
            version = parse_wheel_filename(file.name)[1]
        except InvalidWheelFilename:
            continue
        if version.local:
            wheels[version].append(file.name)
    return wheels


def fitting_wheels(problem: Problem, wheels: Wheels, stack: Combination) -> list[Version]:
    """Return the versions that have a file for the stack's torch and Python, going by their names."""
    target, torch = problem.target, stack["torch"]
    fitting = []
    for version, files in wheels.items():
        file = best_wheel(files, target.platform, target.glibc, stack["python"].version)
        if file is None or (target.gpus and (version.local or "").endswith("cpu")):
            continue
        if not misfit(problem.table, needs_in_name(file), torch):
            fitting.append(version)
    return fitting


def linked_constraints(indexes: Indexes, problem: Problem, stack: Combination) -> Iterator[str]:
    """Yield constraints that keep uv from the wheels for other stacks. It would take the highest local version."""
    for name in indexes.linked_names():
        wheels = linked_wheels(indexes, name)
        if name in problem.table.torch_family:
            fitting = [version for version in wheels if version.local == stack["torch"].variant]
        else:
            fitting = fitting_wheels(problem, wheels, stack)
        if others := sorted(wheels.keys() - set(fitting)):
            yield name + ",".join(f"!={version}" for version in others)
