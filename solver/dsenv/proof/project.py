"""What the proof must know of the user's project: the packages that it asks for, and its DeepSpeed configs."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.lock.model import Lock
from dsenv.lock.own_inputs import read_own_config, read_own_inputs
from dsenv.table.settings import DsConfig


@dataclass(frozen=True)
class ProjectToProve:
    asked: tuple[str, ...]  # Python packages, by name
    asked_of_conda: tuple[str, ...]  # conda packages, as NAME-VERSION-BUILD
    skipped: tuple[str, ...]  # these need not import
    configs: dict[str, DsConfig] = field(default_factory=dict)  # by file name
    gaps: tuple[str, ...] = ()  # what could not be read here, and so is not proven


def read_project(lock: Lock, base: Path) -> ProjectToProve:
    """`base` is where the lock's paths start. A file that is not there, as beside a bundle, leaves a gap."""
    gaps = []
    asked = [package.name for package in lock.python_packages if package.links.asked]
    if not lock.has_links:  # it does not say which packages its files asked for
        try:
            asked = [wanted.name for wanted in read_own_inputs(lock, base).inputs.request.wanted]
            asked = [package.name for package in lock.python_packages if package.name in asked]
        except InputError as error:
            gaps.append(f"importing your packages: {error.message.rstrip('.')}")
        asked += [package.name for package in lock.direct]
    configs = {}
    for name in lock.request.ds_configs:
        if (base / name).exists():
            configs[name] = read_own_config(name, base)
        else:
            gaps.append(f"training with {name}: that file is not here")
    return ProjectToProve(
        asked=tuple(dict.fromkeys(("torch", "deepspeed", *asked))),
        asked_of_conda=tuple(file.record_name for file in lock.conda if file.links.asked),
        skipped=tuple(map(canonicalize_name, lock.request.skip_imports)),
        configs=configs,
        gaps=tuple(gaps),
    )
