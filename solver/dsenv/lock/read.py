"""Read a lock. It may come from anyone's pull request, so every value is checked against a narrow pattern."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from dsenv.errors import InputError
from dsenv.fetch.urls import file_name
from dsenv.lock.model import FORMAT, CondaFile, Direct, Lock, PypiFile, Recipe
from dsenv.model.machine import Capability, Driver, Target, parse_glibc
from dsenv.model.profile import read_machine
from dsenv.model.request import TORCH_INDEXES, Request
from dsenv.stack.model import EVIDENCES, Stack
from dsenv.util.schema import Element
from dsenv.util.text import read_text
from dsenv.util.yaml_text import parse_yaml

CODE = "bad-lock"
SOLVE_AGAIN = "Restore it from version control, or write it anew with `dsenv solve -o FILE`."
_WORD = r"[A-Za-z0-9][\w.-]{0,127}"
SOURCE_NAME = rf"{_WORD}(/{_WORD}){{0,3}}"
_CONDA_FILE = r"\w[\w.+!-]{0,127}-[\w.+!]{1,64}-[\w.+]{1,128}\.(conda|tar\.bz2)"
_PYPI_FILE = r"[A-Za-z0-9][\w.-]{0,127}-\d[\w.+!-]{0,200}\.(whl|tar\.gz|zip|tar\.bz2|tgz|tar\.xz)"
_URL = r"(https?|ssh|git|file)://(git@)?(?!-)[\w.:-]*/[\w.~%+/:=,-]+"
_PATH = r"(?!-)[^\x00-\x1f\x7f]{1,1024}"
_INSIDE = r"(?!.*\.\.)\w[\w./-]{0,255}"


def read_lock(path: str | Path) -> Lock:
    if not Path(path).exists():
        raise InputError("file-not-found", f"There is no lock at {path}.", f"Write one: dsenv solve -o {path}")
    return parse_lock(read_text(Path(path), "lock"), str(path))


def parse_lock(text: str, origin: str = "the lock") -> Lock:
    if not text.strip():
        raise InputError(CODE, f"{origin} is empty. A failed `dsenv solve > FILE` leaves it so.", SOLVE_AGAIN)
    if marker := re.search(r"^(<{7}|>{7})( |$)", text, re.MULTILINE):
        line = text.count("\n", 0, marker.start()) + 1
        raise InputError(CODE, f"{origin}:{line}: holds merge conflict markers.", "Take either side, then solve again.")
    if stated := re.search(r"^format: *(\d{1,9}) *$", text, re.MULTILINE):
        Element({"format": stated[1]}, origin, CODE).check_format(FORMAT)  # before its layout is judged
    elif not re.search(r"^[\"']?format\b", text, re.MULTILINE):
        raise InputError(CODE, f"{origin} is not a dsenv lock: it has no `format` line.", SOLVE_AGAIN)
    if not re.search(r"^[\"']?end[\"']? *: *[\"']?true\b", text, re.MULTILINE):
        raise InputError(CODE, f"{origin} is cut short: its last line, `end: true`, is missing.", SOLVE_AGAIN)
    root = parse_yaml(text, origin, CODE)
    root.check_format(FORMAT)
    root.only("format", "machines", "inputs", "stack", "conda", "pypi", "direct", "build", "end")
    machines = tuple(map(read_machine, root["machines"]))
    if not machines:
        root["machines"].fail("is missing")
    target = Target(machines)
    lock = Lock(
        target=target,
        request=_request(root["inputs"]),
        inputs_digest=_sha256(root["inputs"]["digest"]) if root["inputs"]["digest"] else "",
        stack=_stack(root["stack"]),
        min_glibc=str(root["stack"]["min_glibc"].parse(parse_glibc)),
        conda=tuple(file for place, files in root["conda"].items() for file in _conda(place, files, target.platform)),
        pypi=_pypi(root["pypi"]),
        direct=tuple(_direct(name, entry) for name, entry in root["direct"].items()),
        recipes=tuple(_recipe(name, entry) for name, entry in root["build"].items()),
    )
    _check_whole(lock, root)
    return lock


def _sha256(node: Element) -> str:
    return node.matching(r"[0-9a-f]{64}", "a sha256")


def _request(node: Element) -> Request:
    node.only("digest", *(field.name for field in fields(Request)))
    readers: dict[type, Callable[[Element], Any]] = {
        tuple: Element.texts,
        bool: Element.flag,
        str: lambda value: value.text(""),
    }
    values = {field.name: readers[type(field.default)](node[field.name]) for field in fields(Request)}
    if node["cuda_home"]:
        node["cuda_home"].matching(r"/[\w.+@/-]*", "an absolute path without spaces")
    try:
        return Request(**values)
    except InputError as error:
        node.fail(error.message.rstrip("."))


def _stack(node: Element) -> Stack:
    node.only("min_glibc", *(field.name for field in fields(Stack)))

    def optional(key: str, pattern: str, words: str) -> str | None:
        return node[key].matching(pattern, words) if node["cuda"] else None

    return Stack(
        python=node["python"].matching(r"3\.\d{1,2}", "a Python version"),
        torch=str(node["torch"].parse(Version)),
        torch_index=node["torch_index"].choice(TORCH_INDEXES),
        cuda=optional("cuda", r"\d{1,2}\.\d{1,2}", "a CUDA version"),
        cuda_label=optional("cuda_label", SOURCE_NAME, "a channel name"),
        cuda_channel=optional("cuda_channel", SOURCE_NAME, "a channel name"),
        gxx=node["gxx"].matching(r"\d{1,2}", "a g++ major version"),
        deepspeed=str(node["deepspeed"].parse(Version)),
        constraints=tuple(str(entry.parse(Requirement)) for entry in node["constraints"]),
        evidence=node["evidence"].choice(EVIDENCES),
        min_driver=str(node["min_driver"].parse(Driver)) if node["cuda"] else None,
        torch_archs=tuple(str(entry.parse(Capability.parse)) for entry in node["torch_archs"]),
        arch_list=tuple(str(entry.parse(Capability.parse)) for entry in node["arch_list"]),
        ops={
            key.matching(r"\w+", "an op"): value.matching(r"\w+Builder", "a builder")
            for key, value in node["ops"].items()
        },
        reasons={key.text(): value.text() for key, value in node["reasons"].items()},
    )


def _conda(place: Element, files: Element, platform: str) -> Iterable[CondaFile]:
    words = f"a channel name followed by /{platform} or /noarch"
    channel, _, subdir = place.matching(rf"{SOURCE_NAME}/({platform}|noarch)", words).rpartition("/")
    for file, sha256 in files.items():
        yield CondaFile(channel, subdir, file.matching(_CONDA_FILE, "a conda package's file name"), _sha256(sha256))


def _pypi(node: Element) -> tuple[PypiFile, ...]:
    found = []
    for index, files in node.items():
        for file, sha256 in files.items():
            entry = PypiFile(
                index.matching(SOURCE_NAME, "an index name"),
                file.matching(_PYPI_FILE, "a wheel's or sdist's file name"),
                _sha256(sha256),
            )
            file.parse(parse_wheel_filename if entry.is_wheel else lambda _, version=entry.version: Version(version))  # type: ignore[misc]
            found.append(entry)
    return tuple(found)


def _direct(name: Element, node: Element) -> Direct:
    node.only(*(field.name for field in fields(Direct) if field.name != "name"))

    def optional(key: str, pattern: str, words: str) -> str:
        return node[key].matching(pattern, words) if node[key] else ""

    if sum(bool(node[key]) for key in ("git", "url", "path")) != 1:
        node.fail("must have exactly one of git, url and path")
    if node["url"] and not re.fullmatch(r"\w[\w.+!-]{0,250}\.\w+", node["url"].parse(file_name), re.ASCII):
        node["url"].fail("does not end in a package's file name")
    return Direct(
        name=name.matching(_WORD, "a package name"),
        version=str(node["version"].parse(Version)) if node["version"] else "",
        git=optional("git", _URL, "a git address without credentials"),
        ref=optional("ref", r"\w[\w./+@-]{0,255}", "a git ref"),
        commit=node["commit"].matching(r"[0-9a-f]{40}|[0-9a-f]{64}", "a full commit id") if node["git"] else "",
        url=optional("url", _URL, "an address without credentials"),
        path=optional("path", _PATH, "a path"),
        sha256=_sha256(node["sha256"]) if node["url"] or node["sha256"] else "",
        subdirectory=optional("subdirectory", _INSIDE, "a folder inside the package"),
        editable=node["editable"].flag(),
    )


def _recipe(name: Element, node: Element) -> Recipe:
    node.only("tools", "with_environment")
    return Recipe(name.matching(_WORD, "a package name"), _pypi(node["tools"]), node["with_environment"].flag())


def _check_whole(lock: Lock, root: Element) -> None:
    """The files must be the stack that the lock's head shows its reviewer."""
    for section, packages in (("conda", lock.conda), ("pypi", lock.python_packages)):
        for name, count in Counter(package.name for package in packages).items():
            if count > 1:
                root[section].fail(f"lists {name} {count} times", SOLVE_AGAIN)
    stack = lock.stack
    conda = {file.name: file.version for file in lock.conda}
    pypi = {package.name: package.version for package in lock.python_packages}
    expected = [
        ("python", conda.get("python"), stack.python),
        ("g++", conda.get(f"gxx_impl_{lock.target.platform}"), stack.gxx),
        ("torch", pypi.get("torch"), stack.torch),
        ("deepspeed", pypi.get("deepspeed"), stack.deepspeed),
    ]
    if stack.cuda and not lock.request.cuda_home:
        expected.append(("nvcc", conda.get("cuda-nvcc-impl") or conda.get("cuda-nvcc"), stack.cuda))
    for name, found, stated in expected:
        if found is None:
            root.fail(f"has no file for {name}", SOLVE_AGAIN)
        plain, _, variant = found.partition("+")
        same_variant = name != "torch" or variant in ("", stated.partition("+")[2])
        if not f"{plain}.".startswith(f"{stated.partition('+')[0]}.") or not same_variant:
            root.fail(f"says {name} {stated}, but its file is {found}", SOLVE_AGAIN)
    built = {recipe.package for recipe in lock.recipes}
    for package in lock.python_packages:
        if not package.is_wheel and package.name not in built:
            root["build"].fail(f"has no tools to build {package.name}", SOLVE_AGAIN)
