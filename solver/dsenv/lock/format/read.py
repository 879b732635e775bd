"""Read a lock. It may come from anyone's pull request, so every value is checked against a narrow pattern."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from dsenv.errors import ChoiceError, InputError
from dsenv.fetch.urls import file_name
from dsenv.lock.copies import keep_copy
from dsenv.lock.format import schema
from dsenv.lock.format.old_formats import read_added_of_format_1, read_held_back_of_format_2
from dsenv.lock.format.sharing import split
from dsenv.lock.model import FORMAT, BuildRecipe, CondaFile, DirectPackage, Links, Lock, Locks, PypiFile
from dsenv.model.arguments import as_path, as_text
from dsenv.model.hold import CAUSES, HeldBack
from dsenv.model.machine import Capability, Driver, Target, parse_glibc
from dsenv.model.profile import read_machine
from dsenv.model.request import RULE_NAME, TORCH_INDEXES, Request
from dsenv.stack.model import EVIDENCES, FINDERS, Added, Stack, with_added
from dsenv.util.schema import Element
from dsenv.util.text import line_of_merge_conflict, read_text
from dsenv.util.variables import VARIABLE
from dsenv.util.yaml_text import parse_yaml

BAD_LOCK = "bad-lock"
UNKNOWN_ENV = "unknown-env"
_SOLVE_AGAIN = "Restore it from version control, or remove it and solve again."
_WORD = r"[A-Za-z0-9][\w.-]{0,127}"
_SOURCE_NAME = rf"{_WORD}(/{_WORD}){{0,3}}"
_CONDA_FILE = r"\w[\w.+!-]{0,127}-[\w.+!]{1,64}-[\w.+]{1,128}\.(conda|tar\.bz2)"
_PYPI_FILE = r"[A-Za-z0-9][\w.-]{0,127}-\d[\w.+!-]{0,200}\.(whl|tar\.gz|zip|tar\.bz2|tgz|tar\.xz)"
_URL_PATH = r"/[\w.~%+/:=,-]+"
_URL = rf"((https?|git|file)://(git@)?|ssh://(\w[\w.-]*@)?)(?!-)[\w.:-]*{_URL_PATH}|{VARIABLE}({_URL_PATH})?"
_VARIABLE_IN_ADDRESS = re.compile(r"(?<!file)(?<!:):(?!:).*\$\{", re.DOTALL)
_REQUIREMENT = rf"{_WORD}(\[[\w.,-]+\])?([<>=!~][\w.*+!<>=~,-]{{1,2000}})?"
_CONDA_SPEC = r"\w[\w.+\[\]*!<>=~,|() -]{0,2000}"
_PATH = r"(?!-)[^\x00-\x1f\x7f]{1,1024}"
_SUBDIRECTORY = r"(?!.*\.\.)\w[\w./-]{0,255}"


def read_lock(path: str | Path, *, env: str | None = None) -> Lock:
    """Read the lock at `path`. Raise an InputError that names the cause if it is missing, damaged or too new.

    `env` picks one of several environments.
    """
    path = as_path("path", path)
    return named_lock(read_locks(path), as_text("env", env), path)


def read_locks(path: str | Path) -> Locks:
    """Do as `read_lock` does, and return every environment."""
    if not Path(path).exists():
        hint = f"Write one: dsenv solve -o {shlex.quote(str(path))}"
        raise InputError("file-not-found", f"There is no lock at {path}.", hint)
    text = read_text(Path(path), "lock")
    locks = parse_locks(text, str(path))
    keep_copy(Path(path), text)
    return locks


def named_lock(locks: Locks, env: str | None, origin: str) -> Lock:
    """Return the environment `env`. Without a name, there must be only one."""
    if not env and len(locks) == 1:
        return next(iter(locks.values()))
    if env and env in locks:
        return locks[env]
    if "" in locks:
        raise InputError(UNKNOWN_ENV, f"{origin} names no environments, so it has no {env!r}.", "Leave --env out.")
    problem = f"has no environment {env!r}" if env else "has several environments"
    raise ChoiceError(UNKNOWN_ENV, f"{origin} {problem}: {', '.join(locks)}.", "Name one with --env.").among(locks)


def parse_lock(text: str, origin: str = "the lock") -> Lock:
    return named_lock(parse_locks(text, origin), None, origin)


def parse_locks(text: str, origin: str = "the lock") -> Locks:
    _refuse_common_damage(text, origin)
    root = parse_yaml(text, origin, BAD_LOCK)
    lock_format = root.check_format(FORMAT)
    documents = split(root) if lock_format > 1 and root["environments"] else {"": root}
    return {name: _lock(document, name, lock_format) for name, document in documents.items()}


def _lock(root: Element, name: str, lock_format: int) -> Lock:
    root.only(*schema.TOP_KEYS)
    machines = tuple(map(read_machine, root["machines"]))
    if not machines:
        root["machines"].fail("is missing")
    target = Target(machines)
    lock = Lock(
        target=target,
        request=_request(root["inputs"]),
        inputs_digest=_sha256(root["inputs"]["digest"], default=""),
        imports=tuple(entry.matching(r"\w+", "a module's name") for entry in root["inputs"]["imports"]),
        stack=with_added(_stack(root["stack"]), _added(root)),
        min_glibc=str(root["stack"]["min_glibc"].parse(parse_glibc)),
        conda=tuple(_conda_files(root["conda"], target.platform)),
        pypi=tuple(_pypi_files(root["pypi"])),
        direct=tuple(_direct_package(key, entry) for key, entry in root["direct"].items()),
        recipes=tuple(_recipe(key, entry) for key, entry in root["build"].items()),
        faults=tuple((key.matching(RULE_NAME, "a rule's name"), why.text()) for key, why in root["faults"].items()),
        held_back=tuple(_held_back(key, row) for key, row in root["held_back"].items()),
        name=name,
        format=lock_format,
    )
    if name:  # its lines may stand in several places
        lock = _in_order(lock)
    _check_no_repeats(lock, root)
    _check_files_are_the_stack(lock, root)
    _check_recipes(lock, root)
    return lock


def _in_order(lock: Lock) -> Lock:
    """Return the lock with everything in the order in which `solve` writes it."""

    def in_order(files: tuple[PypiFile, ...]) -> tuple[PypiFile, ...]:
        return tuple(sorted(files, key=lambda file: (file.index, file.name)))

    recipes = [replace(recipe, tools=in_order(recipe.tools)) for recipe in lock.recipes]
    return replace(
        lock,
        conda=tuple(sorted(lock.conda, key=lambda file: (file.channel, file.subdir, file.name))),
        pypi=in_order(lock.pypi),
        direct=tuple(sorted(lock.direct, key=lambda package: package.name)),
        recipes=tuple(sorted(recipes, key=lambda recipe: recipe.package)),
        faults=tuple(sorted(lock.faults)),
        held_back=tuple(sorted(lock.held_back)),
    )


def _refuse_common_damage(text: str, origin: str) -> None:
    """Name what a shell, git or a copy did to the file, as a YAML error would not."""
    if not text.strip():
        raise InputError(BAD_LOCK, f"{origin} is empty.", "Solve again with -o. That starts from what it last held.")
    if line := line_of_merge_conflict(text):
        message = f"{origin}:{line}: holds merge conflict markers."
        raise InputError(BAD_LOCK, message, f"`dsenv solve -o {shlex.quote(origin)}` merges the two sides.")
    if stated := re.search(r"^format: *(\d{1,9}) *$", text, re.MULTILINE):
        Element({"format": stated[1]}, origin, BAD_LOCK).check_format(FORMAT)  # before its layout is judged
    elif not re.search(r"^[\"']?format\b", text, re.MULTILINE):
        raise InputError(BAD_LOCK, f"{origin} is not a dsenv lock: it has no `format` line.", _SOLVE_AGAIN)
    if not re.search(r"^[\"']?end[\"']? *: *[\"']?true\b", text, re.MULTILINE):
        raise InputError(BAD_LOCK, f"{origin} is cut short: its last line, `end: true`, is missing.", _SOLVE_AGAIN)


def _sha256(element: Element, default: str | None = None) -> str:
    return element.matching(r"[0-9a-f]{64}", "a sha256", default)


def _request(inputs: Element) -> Request:
    inputs.only("digest", "imports", *schema.INPUT_KEYS)
    values: dict[str, Any] = {key: inputs[key].texts() for key in schema.INPUT_LISTS}
    values |= {key: inputs[key].text("") for key in schema.INPUT_TEXTS}
    values |= {key: inputs[key].flag() for key in schema.INPUT_FLAGS}
    entries = [entry for key in schema.INPUT_LISTS for entry in inputs[key]]
    for entry in entries:
        if _VARIABLE_IN_ADDRESS.search(entry.text()):
            entry.fail("has a variable inside an address, whose value would be sent there", _SOLVE_AGAIN)
    inputs["cuda_home"].matching(r"/[\w.+@/-]*", "an absolute path without spaces", default="")
    try:
        return Request(**values)
    except InputError as error:
        inputs.fail(error.message.rstrip("."))


def _stack(stack: Element) -> Stack:
    stack.only("min_glibc", *schema.STACK_KEYS, "reasons")
    cuda = label = channel = min_driver = None
    if stack["cuda"]:
        cuda = stack["cuda"].matching(r"\d{1,2}\.\d{1,2}", "a CUDA version")
        label = stack["cuda_label"].matching(_SOURCE_NAME, "a channel name")
        channel = stack["cuda_channel"].matching(_SOURCE_NAME, "a channel name")
        min_driver = str(stack["min_driver"].parse(Driver))
    ops = {}
    for op, builder in stack["ops"].items():
        ops[op.matching(r"\w+", "an op")] = builder.matching(r"\w+Builder", "a builder")
    return Stack(
        python=stack["python"].matching(r"3\.\d{1,2}", "a Python version"),
        torch=str(stack["torch"].parse(Version)),
        torch_index=stack["torch_index"].choice(TORCH_INDEXES),
        cuda=cuda,
        cuda_label=label,
        cuda_channel=channel,
        gxx=stack["gxx"].matching(r"\d{1,2}", "a g++ major version"),
        deepspeed=str(stack["deepspeed"].parse(Version)),
        evidence=stack["evidence"].choice(EVIDENCES),
        min_driver=min_driver,
        torch_archs=_capabilities(stack["torch_archs"]),
        arch_list=_capabilities(stack["arch_list"]),
        ops=ops,
        reasons={key.text(): value.text() for key, value in stack["reasons"].items()},
    )


def _added(root: Element) -> Iterator[Added]:
    yield from read_added_of_format_1(root["stack"], _requirement)
    for key, row in root["added"].items():
        row.only(*schema.ADDED_KEYS)
        because_of = tuple(name.matching(_WORD, "a package name") for name in row["because_of"])
        yield Added(
            requirement=_requirement(key),
            reason=row["reason"].text(),
            by=row["by"].choice(FINDERS),
            because_of=because_of,
            install=row["install"].flag(),
            rule=row["rule"].matching(RULE_NAME, "a rule's name", default=""),
            cause=row["cause"].choice(CAUSES) if row["cause"] else "rule",
        )


def _held_back(key: Element, row: Element) -> HeldBack:
    package = key.matching(_WORD, "a package name")
    if isinstance(row.value, str):
        return read_held_back_of_format_2(package, row)
    row.only(*schema.HELD_BACK_KEYS)
    needs = str(row["needs"].maybe(Version) or "")
    return HeldBack(package, str(row["version"].parse(Version)), row["by"].choice(CAUSES), needs)


def _requirement(element: Element) -> str:
    element.parse(Requirement)
    return element.matching(_REQUIREMENT, "a package name with a version range")


def _hash_and_links(line: Element, requirement: str) -> tuple[str, Links]:
    """Read what follows a file's name: a hash alone, or a mapping. `requirement` is the pattern of one link."""
    if not isinstance(line.value, dict):
        return _sha256(line), Links()
    line.only("sha256", *schema.LINK_KEYS)
    return _sha256(line["sha256"]), _links(line, requirement)


def _links(entry: Element, requirement: str) -> Links:
    def requirements(key: str) -> tuple[str, ...]:
        return tuple(item.matching(requirement, "a package name with a version range") for item in entry[key])

    native = tuple(item.matching(_CONDA_SPEC, "a conda package with a version range") for item in entry["native"])
    return Links(asked=requirements("asked"), needs=requirements("needs"), native=native)


def _capabilities(entries: Element) -> tuple[str, ...]:
    return tuple(str(entry.parse(Capability.parse)) for entry in entries)


def _conda_files(section: Element, platform: str) -> Iterator[CondaFile]:
    for folder, files in section.items():
        description = f"a channel name followed by /{platform} or /noarch"
        channel, _, subdir = folder.matching(rf"{_SOURCE_NAME}/({platform}|noarch)", description).rpartition("/")
        for file, line in files.items():
            name = file.matching(_CONDA_FILE, "a conda package's file name")
            yield CondaFile(channel, subdir, name, *_hash_and_links(line, _CONDA_SPEC))


def _pypi_files(section: Element) -> Iterator[PypiFile]:
    for index, files in section.items():
        for name, line in files.items():
            yield _pypi_file(index, name, line)


def _pypi_file(index: Element, name: Element, line: Element) -> PypiFile:
    sha256, links = _hash_and_links(line, _REQUIREMENT)
    file = PypiFile(
        index=index.matching(_SOURCE_NAME, "an index name"),
        file=name.matching(_PYPI_FILE, "a wheel's or sdist's file name"),
        sha256=sha256,
        links=links,
    )
    if file.is_wheel:
        name.parse(parse_wheel_filename)
    else:
        name.parse(lambda _: Version(file.version))
    return file


def _direct_package(name: Element, entry: Element) -> DirectPackage:
    entry.only(*schema.DIRECT_KEYS, *schema.LINK_KEYS)
    if sum(bool(entry[key]) for key in ("git", "url", "path")) != 1:
        entry.fail("must have exactly one of git, url and path")
    if entry["url"] and not re.fullmatch(r"\w[\w.+!-]{0,250}\.\w+", entry["url"].parse(file_name), re.ASCII):
        entry["url"].fail("does not end in a package's file name")
    return DirectPackage(
        name=name.matching(_WORD, "a package name"),
        version=str(entry["version"].maybe(Version) or ""),
        git=entry["git"].matching(_URL, "a git address without credentials", default=""),
        ref=entry["ref"].matching(r"\w[\w./+@-]{0,255}", "a git ref", default=""),
        commit=entry["commit"].matching(r"[0-9a-f]{40}|[0-9a-f]{64}", "a full commit id") if entry["git"] else "",
        url=entry["url"].matching(_URL, "an address without credentials", default=""),
        path=entry["path"].matching(_PATH, "a path", default=""),
        sha256=_sha256(entry["sha256"], default=None if entry["url"] else ""),
        subdirectory=entry["subdirectory"].matching(_SUBDIRECTORY, "a folder inside the package", default=""),
        editable=entry["editable"].flag(),
        links=_links(entry, _REQUIREMENT),
    )


def _recipe(name: Element, entry: Element) -> BuildRecipe:
    entry.only(*schema.BUILD_KEYS, "tools")
    tools = tuple(_pypi_files(entry["tools"]))
    if any(tool.links != Links() for tool in tools):
        entry["tools"].fail("must have a hash alone after each file")
    return BuildRecipe(
        package=name.matching(_WORD, "a package name"),
        tools=tools,
        with_environment=entry["with_environment"].flag(),
        requires=tuple(map(_requirement, entry["requires"])),
        backend_asks=tuple(map(_requirement, entry["backend_asks"])),
        uses=tuple(used.matching(_WORD, "a package name") for used in entry["uses"]),
        archs=_capabilities(entry["archs"]),
        minutes=entry["minutes"].integer() if entry["minutes"] else 0,
    )


def _check_no_repeats(lock: Lock, root: Element) -> None:
    for section, packages in (("conda", lock.conda), ("pypi", lock.python_packages)):
        for name, count in Counter(package.name for package in packages).items():
            if count > 1:
                root[section].fail(f"lists {name} {count} times", _SOLVE_AGAIN)


def _check_files_are_the_stack(lock: Lock, root: Element) -> None:
    """The files must be the versions that the `stack` section shows a reviewer."""
    stack = lock.stack
    conda = {file.name: file.version for file in lock.conda}
    pypi = {package.name: package.version for package in lock.python_packages}
    parts = [
        ("python", conda.get("python"), stack.python),
        ("g++", conda.get(f"gxx_impl_{lock.target.platform}"), stack.gxx),
        ("torch", pypi.get("torch"), stack.torch),
        ("deepspeed", pypi.get("deepspeed"), stack.deepspeed),
    ]
    if stack.cuda and not lock.request.cuda_home:
        parts.append(("nvcc", conda.get("cuda-nvcc-impl") or conda.get("cuda-nvcc"), stack.cuda))
    for name, found, stated in parts:
        if found is None:
            root.fail(f"has no file for {name}", _SOLVE_AGAIN)
        found_release, _, found_variant = found.partition("+")
        stated_release, _, stated_variant = stated.partition("+")
        same_series = f"{found_release}.".startswith(f"{stated_release}.")
        same_variant = name != "torch" or found_variant in ("", stated_variant)
        if not (same_series and same_variant):
            root.fail(f"says {name} {stated}, but its file is {found}", _SOLVE_AGAIN)


def _check_recipes(lock: Lock, root: Element) -> None:
    with_recipe = {recipe.package for recipe in lock.recipes}
    for package in lock.python_packages:
        if not package.is_wheel and package.name not in with_recipe:
            root["build"].fail(f"has no tools to build {package.name}", _SOLVE_AGAIN)
    names = {package.name for package in lock.python_packages}
    for recipe in lock.recipes:
        for name in (recipe.package, *recipe.uses):
            if name not in names:
                root["build"][recipe.package].fail(f"names {name}, which is not locked", _SOLVE_AGAIN)
