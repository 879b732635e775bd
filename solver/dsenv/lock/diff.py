"""What changed between two locks, in the order that a reviewer needs it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from packaging.version import Version

from dsenv.lock.fit import misfits
from dsenv.lock.model import CondaFile, Direct, Lock, PypiFile
from dsenv.model.parts import PART_TITLES
from dsenv.table.model import Table

Package = CondaFile | PypiFile | Direct


@dataclass(frozen=True)
class Change:
    name: str
    old: str  # "" if it was added
    new: str  # "" if it was removed


@dataclass(frozen=True)
class Difference:
    headlines: tuple[str, ...]  # what could stop it working somewhere, or deserves suspicion
    sections: dict[str, tuple[Change, ...]]  # only those with changes

    def __bool__(self) -> bool:
        return bool(self.headlines or self.sections)


def compare(old: Lock, new: Lock, table: Table) -> Difference:
    sections = {
        "stack": _changes(_stack(old), _stack(new)),
        "machines": _changes(*(dict.fromkeys(map(str, lock.target.machines), "target") for lock in (old, new))),
        "inputs": _changes(_inputs(old), _inputs(new)),
        "pypi": _package_changes(old.python_packages, new.python_packages),
        "conda": _package_changes(old.conda, new.conda),
        "build tools": _package_changes(
            *([tool for recipe in lock.recipes for tool in recipe.tools] for lock in (old, new))
        ),
    }
    headlines = dict.fromkeys((*_needs(old, new, table), *_suspicious(old, new)))
    return Difference(tuple(headlines), {title: changes for title, changes in sections.items() if changes})


def _changes(old: dict[str, str], new: dict[str, str]) -> tuple[Change, ...]:
    return tuple(
        Change(name, old.get(name, ""), new.get(name, ""))
        for name in {**old, **new}
        if old.get(name, "") != new.get(name, "")
    )


def _stack(lock: Lock) -> dict[str, str]:
    stack = lock.stack
    return {PART_TITLES[part]: getattr(stack, part) or "" for part in PART_TITLES} | {
        "torch index": stack.torch_index,
        "toolkit source": stack.cuda_channel or "",
        "compiled for": ", ".join(stack.arch_list),
        "ops": ", ".join(stack.ops),
        "caps": ", ".join(stack.constraints),
        "evidence": stack.evidence,
    }


def _inputs(lock: Lock) -> dict[str, str]:
    values = {
        name: ", ".join(value) if isinstance(value, tuple) else str(value)
        for name, value in asdict(lock.request).items()
        if value
    }
    return values | {"content of the files": lock.inputs_digest[:12]}


def _package_changes(old: Iterable[Package], new: Iterable[Package]) -> tuple[Change, ...]:
    before, after = ({package.name: package for package in packages} for packages in (old, new))
    changes = []
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            # The shortest description that tells the two apart.
            sides = zip(*(_descriptions(side.get(name)) for side in (before, after)), strict=True)
            changes.append(Change(name, *next(pair for pair in sides if pair[0] != pair[1])))
    return tuple(changes)


def _descriptions(package: Package | None) -> list[str]:
    if package is None:
        return [""] * 4
    usual = package.source in ("pypi", "conda-forge")
    version = package.version if usual else f"{package.version} from {package.source}".strip()
    file = version if isinstance(package, Direct) else package.file
    return [version, file, f"{file} sha256 {package.sha256[:12]}", repr(package)]


def _needs(old: Lock, new: Lock, table: Table) -> Iterator[str]:
    if old.target.platform != new.target.platform:
        yield f"is now for {new.target.platform}, not {old.target.platform}"
        return
    before, after = old.stack.min_driver, new.stack.min_driver
    if after and before != after:
        newer = not before or Version(after) > Version(before)
        yield f"now {'needs' if newer else 'runs from'} driver {after}" + (f" (was {before})" if before else "")
    if Version(new.min_glibc) > Version(old.min_glibc):
        yield f"now needs glibc {new.min_glibc} (was {old.min_glibc})"
    for verb, having, lacking in (("drops", old, new), ("adds", new, old)):
        kept = {gpu.capability for gpu in lacking.target.gpus}
        yield from (f"{verb} {gpu}" for gpu in having.target.gpus if gpu.capability not in kept)
    for machine in old.target.machines:
        if problems := misfits(new, machine, table):
            yield f"no longer fits {machine}: {problems[0]}"
    if (old.stack.evidence, new.stack.evidence) == ("built", "derived"):
        yield "the new stack has no recorded build"


def _suspicious(old: Lock, new: Lock) -> Iterator[str]:
    """A registry never changes a file, so a new hash under an old name is somebody's edit."""
    hashes = {file.file: file.sha256 for file in _files(old)}
    yield from (
        f"{file.file} has the same name and another hash"
        for file in _files(new)
        if hashes.get(file.file, file.sha256) != file.sha256
    )
    known = {
        "pypi",
        "conda-forge",
        *(file.source for file in _files(old)),
        *(entry.git or entry.source for entry in old.direct),
    }
    sources = (*(file.source for file in _files(new)), *(entry.git or entry.source for entry in new.direct))
    yield from (f"takes packages from a new source: {source}" for source in sources if source not in known)


def _files(lock: Lock) -> list[CondaFile | PypiFile]:
    return [*lock.conda, *lock.pypi_files]
