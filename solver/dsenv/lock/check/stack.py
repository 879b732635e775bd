"""Hold a lock's `stack` section to its files and to the table, and each file to the stack."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from dsenv.fetch.urls import file_name
from dsenv.lock.model import CondaFile, DirectPackage, Lock, versions_with_python
from dsenv.lock.suitability import broken_stack_rules, locked_rows
from dsenv.model.machine import PLATFORMS, Capability
from dsenv.model.parts import PART_TITLES
from dsenv.model.request import PYPI, PYTORCH
from dsenv.model.wheel_tags import best_wheel, wheel_glibc
from dsenv.stack import toolchain
from dsenv.stack.model import SITE_TOOLKIT, part_versions
from dsenv.stack.request_checks import ALWAYS_BUILT
from dsenv.table.combination import Combination
from dsenv.table.model import RecordedBuild, Table

# The conda packages that have the version of each part.
_OF_NVCC = re.compile(r"cuda-(nvcc|nvvm|crt)(-[a-z]+)?(_linux-\w+)?|cuda-version")
_SYSROOT = re.compile(r"sysroot_linux-\w+-2\.\d+-.*")
_OF_GXX = re.compile(r"g(cc|xx)(_impl)?(_linux-\w+)?")


def unknown_to_table(lock: Lock, table: Table) -> Iterator[str]:
    """Yield a sentence for each part and op that the table lacks. Its rules then cannot be applied."""
    rows = locked_rows(lock, table)
    for part, version in part_versions(lock.stack).items():
        if version and part not in rows and not _other_torch_build(lock, table, part):
            yield f"the table has no {PART_TITLES[part]} {version}, so no rule about it was checked"
    yield from (f"the table has no op {op}" for op in lock.stack.ops if op not in table.ops)


def stack_problems(lock: Lock, table: Table) -> Iterator[str]:
    rows = locked_rows(lock, table)
    yield from _torch_problems(lock, table, rows)
    yield from _toolchain_problems(lock)
    yield from _toolkit_problems(lock, table, rows)
    yield from _op_problems(lock, table)
    yield from _file_problems(lock, rows)
    yield from broken_stack_rules(lock, table)
    yield from _broken_limits(lock, table, rows)
    if lock.stack.evidence == "built" and not _was_built(lock, table):
        yield "its evidence says `built`, and the table has no recorded build of this stack from these sources"


def _other_torch_build(lock: Lock, table: Table, part: str = "torch") -> str:
    """Return the build that PyPI's torch of this release really is, if the stack names another."""
    stack = lock.stack
    if part != "torch" or stack.torch_index != PYPI:
        return ""
    on_pypi = [row for row in table.torches if (row.platform, row.index) == (lock.target.platform, PYPI)]
    builds = [str(row) for row in on_pypi if row.release == Version(Version(stack.torch).public)]
    return builds[0] if builds and stack.torch not in builds else ""


def _torch_problems(lock: Lock, table: Table, rows: Combination) -> Iterator[str]:
    stack = lock.stack
    if other := _other_torch_build(lock, table):
        yield f"it says torch {stack.torch}, and PyPI's file of that release is {other}"
    if "torch" in rows and stack.torch_archs != tuple(map(str, rows["torch"].archs)):
        yield f"its `torch_archs` are not those of torch {stack.torch}"
    for package in lock.python_packages:
        source = package.source
        is_of_family = package.name in table.torch_family
        may_come_along = is_of_family or ("torch" in rows and package.name in rows["torch"].brings)
        if source.startswith(f"{PYTORCH}/") and not (may_come_along and source == stack.torch_source):
            yield f"{package.name} comes from {source}, which does not serve it for this stack"
        elif package.name == "torch" and (isinstance(package, DirectPackage) or not package.is_wheel):
            yield "torch is not a wheel from an index"
        elif is_of_family and stack.torch_index == PYTORCH and source == PYPI:
            yield f"it says that torch comes from {stack.torch_source}, and {package.name} comes from {source}"
        elif package.name == "torch" and Version(package.version) not in _spellings(stack.torch):
            yield f"it says torch {stack.torch}, and its file is {package.version}"
        elif package.name == "deepspeed" and Version(package.version) != Version(stack.deepspeed):
            yield f"it says DeepSpeed {stack.deepspeed}, and its file is {package.version}"


def _spellings(torch: str) -> tuple[Version, Version]:
    return Version(torch), Version(Version(torch).public)


def _toolchain_problems(lock: Lock) -> Iterator[str]:
    stack = lock.stack
    has_own_toolkit = stack.cuda_channel not in (None, SITE_TOOLKIT)
    for file in lock.conda:
        series = f"{file.version}."
        if _OF_GXX.fullmatch(file.name) and not series.startswith(f"{stack.gxx}."):
            yield f"it says g++ {stack.gxx}, and has {file.file}"
        elif _OF_NVCC.fullmatch(file.name) and has_own_toolkit and not series.startswith(f"{stack.cuda}."):
            yield f"it says nvcc {stack.cuda}, and has {file.file}"
        elif "nvcc" in file.name and has_own_toolkit and file.channel != stack.cuda_channel:
            yield f"it says that nvcc comes from {stack.cuda_channel}, and {file.name} comes from {file.channel}"
        elif file.name == "python" and not file.build.endswith(f"_{toolchain.python_build(Version(stack.python))}"):
            yield f"{file.file} is not an ordinary CPython"


def _toolkit_problems(lock: Lock, table: Table, rows: Combination) -> Iterator[str]:
    stack = lock.stack
    if not stack.cuda:
        return
    if not lock.target.gpus:
        yield "it has a CUDA toolkit, and none of its machines has a GPU"
    if not re.fullmatch(rf"nvidia/label/cuda-{re.escape(stack.cuda)}\.\d+", stack.cuda_label or ""):
        yield f"{stack.cuda_label} is not a label of CUDA {stack.cuda}"
    channels = (SITE_TOOLKIT,) if lock.request.cuda_home else ("conda-forge", stack.cuda_label)
    if stack.cuda_channel not in channels:
        yield f"its toolkit cannot come from {stack.cuda_channel}"
    floor = table.floor(Version(stack.cuda)).linux
    if Version(stack.min_driver or "0") < Version(floor.text):
        yield f"it says that driver {stack.min_driver} will do, and CUDA {stack.cuda} needs {floor}"
    if "cuda" in rows and not lock.request.cuda_home:
        for arch in stack.arch_list:
            if Capability.parse(arch) not in rows["cuda"].targets:
                yield f"its ops are to be compiled for {arch}, which nvcc {stack.cuda} cannot do"


def _op_problems(lock: Lock, table: Table) -> Iterator[str]:
    for name, builder in lock.stack.ops.items():
        if name in table.ops and builder != table.ops[name].builder:
            yield f"the op {name} is built by {table.ops[name].builder}, and not by {builder}"
    for name in ALWAYS_BUILT:
        if name not in lock.stack.ops and (lock.target.gpus or not table.ops[name].cuda):
            yield f"its `ops` lack {name}, which every proof builds"


def _file_problems(lock: Lock, rows: Combination) -> Iterator[str]:
    """Hold each file to the platform, the Python and the glibc that the lock states."""
    platform, python, glibc = lock.target.platform, Version(lock.stack.python), Version(lock.min_glibc)
    wheels = [file.file for file in lock.pypi_files if file.is_wheel]
    wheels += [file_name(package.url or package.path) for package in lock.direct if package.is_wheel]
    for name in wheels:
        if not best_wheel([name], platform, Version("2.99"), python):
            yield f"{name} is not for Python {python} on {platform}"
    floors = {name: wheel_glibc(name) for name in wheels}
    floors |= {file.file: Version(file.version) for file in lock.conda if _SYSROOT.fullmatch(file.file)}
    if "torch" in rows:
        floors[f"torch {lock.stack.torch}"] = rows["torch"].glibc
    for name, floor in floors.items():
        if floor > glibc:
            yield f"it says that glibc {glibc} will do, and {name} needs {floor}"
    for file in lock.conda:
        if not _fits(file, platform, python):
            yield f"{file.file} is not for Python {python} on {platform}"
    yield from _tool_problems(lock)
    for package in lock.direct:
        yield from _direct_problems(package)


def _fits(file: CondaFile, platform: str, python: Version) -> bool:
    """Go by the name, which is all that a conda package's file tells."""
    others = [name for name in PLATFORMS if name != platform]
    stated = re.search(r"(?<![a-z])py3(\d{1,2})(?=h|_|$)", file.build)
    needs_that_python = any(need.startswith("python_abi ") for need in file.links.needs)
    is_for_other_python = stated and int(stated[1]) != python.minor and needs_that_python
    return not is_for_other_python and not file.name.endswith(tuple(others))


def _tool_problems(lock: Lock) -> Iterator[str]:
    with_wheel = {package.name for package in lock.python_packages if package.is_wheel}
    for recipe in lock.recipes:
        if recipe.package in with_wheel:
            yield f"it has tools to build {recipe.package}, which is a wheel"
        names = [tool.name for tool in recipe.tools]
        for tool in recipe.tools:
            if not tool.is_wheel or names.count(tool.name) > 1:
                yield f"{tool.file} cannot build {recipe.package}: each tool must be one wheel"
    hashes: dict[tuple[str, str], set[str]] = defaultdict(set)
    for file in lock.pypi_files:
        hashes[file.index, file.file].add(file.sha256)
    yield from (f"{name} has two hashes" for (_, name), found in hashes.items() if len(found) > 1)


def _direct_problems(package: DirectPackage) -> Iterator[str]:
    if (package.ref and not package.git) or (package.sha256 and package.git) or (package.editable and not package.path):
        yield f"{package.name} has a key that does not go with its kind of address"
    name = file_name(package.url or package.path)
    try:
        project, version, _, _ = parse_wheel_filename(name)
    except InvalidWheelFilename:
        return
    if project != package.name or version.public != Version(package.version or str(version)).public:
        yield f"it says {package.name} {package.version}, and its file is {name}"


def _broken_limits(lock: Lock, table: Table, rows: Combination) -> Iterator[str]:
    versions = versions_with_python(lock)
    for cap in table.caps:
        for need in cap.requirements:
            locked = versions.get(need.name)
            if locked and cap.when.applies(rows) and locked not in need.specifier:
                yield f"{cap.explain(rows)}, and {need.name} {locked} is locked"
    for added in lock.stack.added:
        locked = versions.get(added.name)
        if locked and locked not in Requirement(added.requirement).specifier:
            yield f"it has {added.requirement} among its added requirements, and {locked} is locked"


def _was_built(lock: Lock, table: Table) -> bool:
    """Builds are recorded with PyPI's torch and DeepSpeed, and conda-forge's toolkit."""
    stack = lock.stack
    is_fork = any(package.name == "deepspeed" for package in lock.direct)
    if is_fork or stack.torch_index != PYPI or stack.cuda_channel not in (None, "conda-forge"):
        return False
    versions = {part: Version(version) for part, version in part_versions(stack).items() if version}
    return RecordedBuild(lock.target.platform, versions) in table.builds
