"""What the proof must know of the user's project: its packages, configs, scripts and commands."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.inputs.manifest import find_manifest
from dsenv.inputs.source.code import Code, Script, package_folder, read_code
from dsenv.lock.graph import asked_for
from dsenv.lock.model import Lock, editable_paths, own_folders
from dsenv.lock.own_inputs import read_own_config, read_own_inputs
from dsenv.table.settings import DsConfig


@dataclass(frozen=True)
class Command:
    text: str  # for a shell
    folder: Path


@dataclass(frozen=True)
class ScriptToProve:
    title: str
    file: str
    module: str
    roots: tuple[str, ...]  # the folders that it needs on PYTHONPATH
    modules: tuple[str, ...]  # the top-level modules of other packages that it imports, guarded or not
    needed: tuple[str, ...]  # those that a run is sure to import, also inside functions


@dataclass(frozen=True)
class ProjectToProve:
    asked: tuple[str, ...]  # Python packages, by name
    asked_of_conda: tuple[str, ...]  # conda packages, as NAME-VERSION-BUILD
    skipped: tuple[str, ...]  # these need not import
    configs: dict[str, DsConfig] = field(default_factory=dict)  # by file name
    gaps: tuple[str, ...] = ()  # what could not be read here, and so is not proven
    base: Path = Path()
    scripts: tuple[ScriptToProve, ...] = ()
    names: tuple[str, ...] = ()  # the dotted names that they take from packages
    code_digest: str = ""
    commands: tuple[Command, ...] = ()


def read_project(lock: Lock, base: Path) -> ProjectToProve:
    """`base` is where the lock's paths start. A file that is not there, as beside a bundle, leaves a gap."""
    gaps = []
    asked = [name for kind, name in asked_for(lock) if kind == "pypi"]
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
    try:
        code = read_code(base, lock.request.entries, (base / path for path in editable_paths(lock)))
    except InputError as error:
        code = Code()
        gaps.append(f"importing your scripts: {error.message.rstrip('.')}")
    manifest = find_manifest(base)
    entry = manifest and manifest.environments.get(lock.name, manifest.common)
    return ProjectToProve(
        asked=tuple(dict.fromkeys(("torch", "deepspeed", *asked))),
        asked_of_conda=tuple(file.record_name for file in lock.conda if file.links.asked),
        skipped=tuple(map(canonicalize_name, lock.request.skip_imports)),
        configs=configs,
        gaps=tuple(gaps),
        base=base.resolve(),
        scripts=tuple(_to_prove(script, lock, base) for script in code.scripts),
        names=tuple(sorted({placed.use.dotted for placed in code.uses})),
        code_digest=code.digest,
        commands=tuple(Command(text, base.resolve()) for text in entry.prove) if entry else (),
    )


def _to_prove(script: Script, lock: Lock, base: Path) -> ScriptToProve:
    """A folder that is installed must work as it is installed, so it is not put on the path."""
    installed = {(base / package.path).resolve() for package in own_folders(lock)}
    roots = [str(root) for root in script.roots if package_folder(root) not in installed]
    return ScriptToProve(
        script.title,
        str(script.file),
        script.module,
        tuple(roots),
        tuple(sorted(script.modules)),
        tuple(sorted(script.needed - sys.stdlib_module_names)),
    )
