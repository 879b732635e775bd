"""Hold a lock to its inputs: it must be in step with them, and take each package from where they say."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.errors import DsenvError, InputError
from dsenv.fetch.addresses import address_for_lock
from dsenv.fetch.git import GitUrl
from dsenv.fetch.urls import fragment_options, local_path
from dsenv.inputs.conda_specs import pypi_name
from dsenv.inputs.declarations import Declared
from dsenv.inputs.ds_config import ops_loaded_by
from dsenv.inputs.gather import requires_of_package
from dsenv.inputs.read import Inputs
from dsenv.inputs.requirement import UNNAMED, UNSET_ADDRESS
from dsenv.inputs.root import PYPROJECT
from dsenv.lock.check.integrity import integrity_problems
from dsenv.lock.check.links import conda_allows
from dsenv.lock.graph import name_in, packages_of, provider
from dsenv.lock.model import DirectPackage, Lock, is_private, locked_versions, own_folders, python_of
from dsenv.lock.own_inputs import OwnInputs, read_own_config, read_own_inputs
from dsenv.lock.suitability import locked_rows
from dsenv.metadata.source_package import read_source_package
from dsenv.model.request import FIND_LINKS, Request, version_ranges
from dsenv.model.requirements import (
    allows_series,
    marker_applies,
    parse_declared,
    parse_requirement,
    patch_limits,
    version_range,
    without_marker_and_address,
)
from dsenv.stack.model import part_versions, torch_variant
from dsenv.stack.request_checks import option_pins, wanted_ops
from dsenv.table.model import Table


def staleness(lock: Lock, base: Path, table: Table) -> tuple[list[str], Inputs | None]:
    """Return why the lock is behind its inputs. If its requirements are in step, return the inputs too."""
    of_configs = _unbuilt_ops(lock, base, table)
    try:
        own = read_own_inputs(lock, base)
    except InputError as error:
        return [f"its inputs can no longer be read: {error.message.rstrip('.')}", *of_configs], None
    reasons = _unmet(lock, own, table) or [
        *integrity_problems(lock, own.inputs.site.integrity),
        *_unmet_of_folders(lock, base, own.inputs.request),
    ]
    return [*reasons, *of_configs], None if reasons else own.inputs


def _unmet(lock: Lock, own: OwnInputs, table: Table) -> list[str]:
    request = own.inputs.request
    unmet = [*_unmet_requirements(lock, request), *_unmet_conda(lock, request), *_unmet_options(lock, request, table)]
    if unmet and own.may_quote:
        return unmet
    files = " or ".join((*lock.request.files, *lock.request.constraint_files))
    if lock.inputs_digest != (own.inputs.digest if lock.format > 1 else own.inputs.format_1_digest):
        return [f"the requirements in {files or 'its inputs'} have changed since it was solved"]
    return [f"it does not have all that {files or 'its `inputs`'} ask for"] if unmet else []


def _unmet_of_folders(lock: Lock, base: Path, request: Request) -> Iterator[str]:
    """Yield what a local package, or its build, has come to require. The lock's digest does not cover its files."""
    recipes = {recipe.package: recipe for recipe in lock.recipes}
    for package in own_folders(lock):
        try:
            source = read_source_package(base / package.path, package.subdirectory)
        except (DsenvError, OSError):
            yield f"the package at {package.path} can no longer be read"
            continue
        if not source.name and not (base / package.path / package.subdirectory / PYPROJECT).exists():
            continue
        recipe = recipes[package.name]
        tools = (locked_versions(lock) if recipe.with_environment else {}) | {
            tool.name: tool.version for tool in recipe.tools
        }
        for need in _unmet_by(tools, source.build_requires, [""], lock):
            yield f"the build of {package.name} now requires {need}"
        declared = {need.name for need in map(parse_declared, source.build_requires) if need}
        for need in recipe.requires:
            if name_in(need) not in declared:
                yield f"the build of {package.name} no longer requires {need}"
        extras = [extra for asked in map(parse_requirement, package.links.asked) for extra in asked.extras]
        overridden = set(map(name_in, request.overrides))
        installed = {canonicalize_name(file.name): "" for file in lock.conda} | locked_versions(lock)
        folder, requires = base / package.path / package.subdirectory, source.requires
        if requires is None and not (folder / "setup.py").exists():  # that may do anything with a file that it reads
            requires = tuple(requires_of_package(folder, {}, extras) or ())
        for need in _unmet_by(installed, requires or (), ["", *extras], lock):
            if name_in(need) not in overridden:
                yield f"{package.name} now requires {need}"


def _unmet_by(versions: Mapping[str, str], requires: Iterable[str], extras: list[str], lock: Lock) -> Iterator[str]:
    for need in filter(None, map(parse_declared, requires)):
        if any(marker_applies(need.marker, lock.target.platform, python_of(lock), extra) for extra in extras):
            version = versions.get(need.name)
            if version is None or (version and not _satisfies(version, need, torch_variant(lock.stack))):
                yield without_marker_and_address(need)


def _unbuilt_ops(lock: Lock, base: Path, table: Table) -> list[str]:
    reasons = []
    for name in lock.request.ds_configs:
        try:
            ops = ops_loaded_by(read_own_config(name, base), table)
        except InputError as error:
            return [f"its DeepSpeed config can no longer be read: {error.message.rstrip('.')}"]
        to_build = [op for op in ops if lock.target.gpus or not table.ops[op].cuda]
        reasons += [f"{name} now needs the op {op}" for op in to_build if op not in lock.stack.ops]
    return reasons


def _unmet_requirements(lock: Lock, request: Request) -> Iterator[str]:
    versions, packages = locked_versions(lock), packages_of(lock)
    for at, wanted in enumerate(request.limits):
        if wanted.name == UNNAMED or not marker_applies(wanted.marker, lock.target.platform, python_of(lock)):
            continue
        locked = versions.get(wanted.name)
        if at < len(request.wanted) and not provider(packages, "pypi", wanted.name):
            yield f"{wanted.name} is asked for and not locked"
        elif locked and not _satisfies(locked, wanted, torch_variant(lock.stack)):
            yield f"{wanted.name}{wanted.specifier} is asked for, and {locked} is locked"


def _satisfies(locked: str, wanted: Requirement, variant: str) -> bool:
    """PyPI's torchvision 0.16.2 is what `torchvision==0.16.2+cu121` asks for, if torch is a cu121 build."""
    with_variant = f"{locked.partition('+')[0]}+{variant}"
    return locked in wanted.specifier or with_variant in wanted.specifier


def _unmet_conda(lock: Lock, request: Request) -> Iterator[str]:
    files = {file.name: file for file in lock.conda}
    of_pypi = locked_versions(lock)
    for spec in request.conda:
        channel, _, rest = spec.rpartition("::")
        file = files.get(name_in(rest))
        if file is None and parse_requirement(pypi_name(name_in(rest))).name not in of_pypi:
            yield f"{spec} is asked of conda, and is not locked"
        elif file and not (conda_allows(rest.partition(" ")[2], file.version) and channel in ("", file.channel)):
            yield f"{spec} is asked of conda, and {file.file} from {file.channel} is locked"


def _unmet_options(lock: Lock, request: Request, table: Table) -> Iterator[str]:
    stack = lock.stack
    for part, asked in version_ranges(request).items():
        locked = part_versions(stack)[part]
        if asked and locked and not allows_series(version_range(part, asked), Version(locked)):
            yield f"{part} {asked} is asked for, and {locked} is locked"
    python = next(file.version for file in lock.conda if file.name == "python")
    if python not in patch_limits(Version(stack.python), request.python):
        yield f"python {request.python} is asked for, and {python} is locked"
    rows = locked_rows(lock, table)
    for pin in option_pins(request):
        if pin.parts <= rows.keys() and not pin.holds(rows):
            yield f"{pin.name} is asked for, and the stack does not keep to that"
    if stack.cuda and request.cuda_channel and not (stack.cuda_channel or "").startswith(request.cuda_channel):
        yield f"--cuda-channel {request.cuda_channel} is asked for, and the toolkit is from {stack.cuda_channel}"
    try:
        ops = wanted_ops(table, lock.target, request)
    except DsenvError as error:
        yield error.message.rstrip(".")
    else:
        yield from (f"the op {op.name} is asked for, and is not in `ops`" for op in ops if op.name not in stack.ops)


def misplaced_packages(lock: Lock, inputs: Inputs, table: Table) -> Iterator[str]:
    """Yield a sentence for each package that does not come from where the inputs say. Only the lock is quoted."""
    request = inputs.request
    pinned = dict(pair.split("=", 1) for pair in request.pinned_indexes)
    for file in lock.pypi_files:
        if (
            file in lock.pypi
            and pinned.get(file.name, file.index) != file.index
            and file.name not in table.torch_family
        ):
            yield f"{file.name} comes from {file.index}, and the inputs name another index for it"
        if file.is_prebuilt and (file.name not in table.extensions or request.no_prebuilt):
            yield f"{file.name} cannot come from {file.index}"
        if request.default_sources_only and is_private(file.index) and file.index != FIND_LINKS:
            yield f"{file.name} comes from {file.index}, although only the default sources are asked for"
    channels = {"conda-forge", lock.stack.cuda_channel, *request.channels}
    channels |= {spec.partition("::")[0] for spec in request.conda}
    for name in sorted({file.channel for file in lock.conda} - channels):
        yield f"it has packages from the channel {name}, which the inputs do not name"
    yield from _misplaced_direct(lock, inputs)
    yield from _unmarked(lock, inputs)


def _misplaced_direct(lock: Lock, inputs: Inputs) -> Iterator[str]:
    by_address = [entry for entry in inputs.declared if entry.address]
    # uv lets only a package that has an address of its own name another by its address.
    needed = {name_in(need) for package in lock.direct for need in package.links.needs}
    for package in lock.direct:
        own = [entry for entry in by_address if entry.name in (package.name, "")]
        is_named = any(entry.name for entry in own)
        may_be_needed = package.name in needed or (not lock.has_links and len(lock.direct) > 1)
        if not any(_is_at(package, entry, inputs) for entry in own) and (is_named or not may_be_needed):
            yield f"{package.name} comes from {package.source}, and the inputs do not say so"
    direct = {package.name for package in lock.direct}
    for entry in inputs.declared:
        if not (entry.address and _is_installed(entry, inputs)):
            continue
        if entry.name and entry.name not in direct and entry.name in locked_versions(lock):
            yield f"{entry.name} is asked for by its address, and comes from an index"
        elif not entry.name and not any(_is_at(package, entry, inputs) for package in lock.direct):
            yield f"a package that {entry.location} names by its address is not locked"


def _is_installed(entry: Declared, inputs: Inputs) -> bool:
    return entry.unnamed or entry.text in (*inputs.request.requirements, *inputs.request.editables)


def _is_at(package: DirectPackage, entry: Declared, inputs: Inputs) -> bool:
    """Return whether the locked place is the one that the requirement names."""
    address = entry.address
    if UNSET_ADDRESS in address:
        return (package.git or package.url).startswith(f"${{{entry.starts_with}}}")
    options = fragment_options(address.partition("#")[2])
    if (
        package.subdirectory != options.get("subdirectory", "")
        or options.get("sha256", package.sha256) != package.sha256
    ):
        return False
    if path := local_path(address):
        is_there = bool(package.path) and os.path.realpath(inputs.base / package.path) == os.path.realpath(path)
        return is_there and package.editable == entry.editable
    # Format 1 has a variable's value.
    spellings = {address_for_lock(address, [entry.starts_with]), address_for_lock(address, [])}
    if not address.startswith("git+"):
        return package.url in spellings
    ref = GitUrl.parse(address).ref
    is_commit = bool(re.fullmatch(r"[0-9a-f]{40,}", ref))
    return package.git in spellings and (package.commit == ref if is_commit else package.ref in (ref, package.commit))


def _unmarked(lock: Lock, inputs: Inputs) -> Iterator[str]:
    """The proof imports the packages that are marked as asked for."""
    request = inputs.request
    applying = [
        wanted for wanted in request.wanted if marker_applies(wanted.marker, lock.target.platform, python_of(lock))
    ]
    wanted = {("pypi", wanted.name) for wanted in applying}
    wanted |= {("conda", name_in(spec.rpartition("::")[2])) for spec in request.conda}
    for entry in inputs.declared:
        if entry.unnamed:
            wanted |= {("pypi", package.name) for package in lock.direct if _is_at(package, entry, inputs)}
    if lock.has_links:
        for key, package in packages_of(lock).items():
            if key in wanted and not package.links.asked:
                yield f"{package.name} is asked for, and its line does not say so"
