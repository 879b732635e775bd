"""Lock a replacement for a live environment: the same packages, on the nearest stack that works."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import Distribution
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from dsenv.diagnose.cure.remedy import Remedy
from dsenv.diagnose.live.environment import LiveEnvironment
from dsenv.errors import NoFitError
from dsenv.lock.model import Lock
from dsenv.model.request import Request
from dsenv.util.progress import Progress

# The stack decides these, or they are the old environment's own tools.
_NOT_COPIED = re.compile(
    r"torch|deepspeed|(pytorch-)?triton|nvidia-.*|cuda-.*|pip|wheel|setuptools|dsenv|conda.*|libmambapy|mkl.*"
)


def lock_replacement(
    environment: LiveEnvironment, remedy: Remedy, solve: Callable[[Request], Lock], progress: Progress
) -> Lock:
    """Keep every version if they all fit. Else keep those of the top-level packages, and else only their names."""

    def solve_with(requirements: list[str]) -> Lock:
        return solve(replace(remedy.request, requirements=(*remedy.request.requirements, *requirements)))

    pins = {name: _pin(name, package, remedy) for name, package in _packages_to_copy(environment, progress)}
    required = {name for package in environment.packages.values() for name in _dependencies(package)}
    top_level = [name for name in pins if name not in required]
    try:
        return solve_with(list(pins.values()))
    except NoFitError:
        progress.warn(
            "The installed versions do not all fit together, so only those of the top-level packages are kept."
        )
    try:
        return solve_with([pins[name] for name in top_level])
    except NoFitError:
        progress.warn(
            "The installed versions do not fit the stack, so only the names of the top-level packages are kept."
        )
    return solve_with(top_level)


def _packages_to_copy(environment: LiveEnvironment, progress: Progress) -> Iterator[tuple[str, Distribution]]:
    for name, package in sorted(environment.packages.items()):
        origin = _origin(package)
        # A conda package names the folder that it was built in.
        if "dir_info" in origin and "conda" not in (package.read_text("INSTALLER") or ""):
            progress.warn(f"{name} was installed from the folder {origin['url']}, and is left out. Add it with -e.")
        elif not _NOT_COPIED.fullmatch(name):
            yield name, package


def _origin(package: Distribution) -> dict[str, Any]:
    """Return the package's direct_url.json (PEP 610). One from an index has none."""
    return dict(json.loads(package.read_text("direct_url.json") or "{}"))


def _pin(name: str, package: Distribution, remedy: Remedy) -> str:
    """Return the requirement for the installed version, or the bare name if the stack has a cap against that."""
    for cap in map(Requirement, remedy.stack.constraints):
        if cap.name == name and package.version not in cap.specifier:
            return name
    origin = _origin(package)
    if commit := origin.get("vcs_info", {}).get("commit_id"):
        return f"{name} @ git+{origin['url']}@{commit}"
    return f"{name}=={package.version.partition('+')[0]}"


def _dependencies(package: Distribution) -> Iterator[str]:
    for text in package.requires or ():
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        if "extra" not in str(requirement.marker):
            yield canonicalize_name(requirement.name)
