"""A lock for a working twin of a live environment: its packages, on the nearest stack that fits."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import Distribution

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from dsenv.doctor.live.environment import Installed
from dsenv.doctor.remedy import Remedy
from dsenv.errors import NoFitError
from dsenv.lock.model import Lock
from dsenv.model.request import Request
from dsenv.util.progress import Progress

# The stack decides these, or they are the old environment's own tools.
_NOT_COPIED = re.compile(
    r"torch|deepspeed|(pytorch-)?triton|nvidia-.*|cuda-.*|pip|wheel|setuptools|dsenv|conda.*|libmambapy|mkl.*"
)


def _pin(name: str, package: Distribution) -> str:
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if commit := origin.get("vcs_info", {}).get("commit_id"):
        return f"{name} @ git+{origin['url']}@{commit}"
    return f"{name}=={package.version.partition('+')[0]}"


def _needs(package: Distribution) -> Iterator[str]:
    for text in package.requires or ():
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        if "extra" not in str(requirement.marker):
            yield canonicalize_name(requirement.name)


def twin_lock(env: Installed, remedy: Remedy, solve: Callable[[Request], Lock], progress: Progress) -> Lock:
    """Every version is kept if they all fit; else those of the packages that nothing else requires; else only names."""
    capped = {Requirement(cap).name: Requirement(cap).specifier for cap in remedy.stack.constraints}
    packages = {}
    for name, package in sorted(env.packages.items()):
        if "dir_info" in (origin := package.read_text("direct_url.json") or "") and "conda" not in (
            package.read_text("INSTALLER") or ""
        ):
            progress.warn(
                f"{name} was installed from the folder {json.loads(origin)['url']}, and is left out. Add it with -e."
            )
        elif not _NOT_COPIED.fullmatch(name):
            packages[name] = package
    required = {name for package in env.packages.values() for name in _needs(package)}
    pins = {
        name: _pin(name, package) if name not in capped or package.version in capped[name] else name
        for name, package in packages.items()
    }
    tops = [name for name in packages if name not in required]
    attempts = {
        "": list(pins.values()),
        "The installed versions do not all fit together, so only those of the top-level packages are kept.": [
            pins[name] for name in tops
        ],
        "The installed versions do not fit the stack, so only the names of the top-level packages are kept.": tops,
    }
    for warning, requirements in attempts.items():
        if warning:
            progress.warn(warning)
        try:
            return solve(replace(remedy.request, requirements=(*remedy.request.requirements, *requirements)))
        except NoFitError as error:
            failure = error
    raise failure
