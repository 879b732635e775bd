"""`dsenv diff`: what changed between two locks, in the order in which a reviewer needs it."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from packaging.version import Version

from dsenv.lock.format import schema
from dsenv.lock.model import CondaFile, DirectPackage, Lock, LockedFile, Locks, PypiFile, is_private
from dsenv.lock.sources import by_role, place_of
from dsenv.lock.suitability import misfits
from dsenv.model.machine import Gpu
from dsenv.model.parts import PART_TITLES
from dsenv.stack.model import Added, part_versions
from dsenv.table.model import Table
from dsenv.util.text import short_list

_DEFAULT_SOURCES = ("pypi", "conda-forge")
_OF_SOURCES = re.compile(r"another hash$|a new source|now comes? from")


@dataclass(frozen=True)
class ChangedEntry:
    name: str
    old: str  # "" if it was added
    new: str  # "" if it was removed


@dataclass(frozen=True)
class Difference:
    headlines: tuple[str, ...]  # what could stop it working somewhere, or deserves suspicion
    sections: dict[str, tuple[ChangedEntry, ...]]  # only those with changes

    def __bool__(self) -> bool:
        return bool(self.headlines or self.sections)


def compare_all(old: Locks, new: Locks, table: Table) -> Difference:
    """Compare two files. A change that several environments share is listed once, under all their names.

    A new environment is compared with the first one that was there.
    """
    if list(old) == list(new) == [""]:
        return compare(old[""], new[""], table)
    headlines: dict[str, list[str]] = {}
    changes: dict[tuple[str, ChangedEntry], list[str]] = {}
    for name, lock in new.items():
        difference = compare(old.get(name) or next(iter(old.values())), lock, table)
        for headline in difference.headlines:
            if name in old or _OF_SOURCES.search(headline):
                headlines.setdefault(headline, []).append(name)
        for headline in _moved(_private_elsewhere(old, name), _source_of_each(lock)):
            if name not in headlines.setdefault(headline, []):
                headlines[headline].append(name)
        for title, of_section in difference.sections.items():
            for change in of_section:
                changes.setdefault((title, change), []).append(name)

    def labelled(names: list[str], text: str) -> str:
        return text if len(names) == len(new) else f"{', '.join(names)}: {text}"

    sections: dict[str, tuple[ChangedEntry, ...]] = {}
    for (title, change), names in changes.items():
        sections[labelled(names, title)] = (*sections.get(labelled(names, title), ()), change)
    start = next(iter(old)) or "the earlier lock"
    added = [f"adds the environment {name}, which is compared with {start}" for name in new if name and name not in old]
    dropped = [f"drops the environment {name}" for name in old if name and name not in new]
    return Difference((*added, *dropped, *(labelled(names, text) for text, names in headlines.items())), sections)


def compare(old: Lock, new: Lock, table: Table) -> Difference:
    sections = {
        "stack": _changes(_stack(old), _stack(new)),
        "added requirements": _changes(_added(old), _added(new)),
        "known faults": _changes(dict(old.faults), dict(new.faults)),
        "held back": _changes(_held_back(old), _held_back(new)),
        "machines": _changes(_machines(old), _machines(new)),
        "inputs": (*_changes(_inputs(old), _inputs(new)), *_digest_change(old, new)),
        "pypi": _package_changes(old.python_packages, new.python_packages),
        "conda": _package_changes(old.conda, new.conda),
        "build tools": _tool_changes(old, new),
        "builds": _changes(_builds(old), _builds(new)),
        "links": _link_changes(old, new),
        "details": _changes(_details(old), _details(new)),
    }
    of_sources = (*_changed_hashes(old, new), *_changed_sources(old, new), *_new_sources(old, new))
    headlines = (*_changed_needs(old, new, table), *of_sources, *_new_faults(old, new), *_changed_builders(old, new))
    changed = {title: changes for title, changes in sections.items() if changes}
    return Difference(tuple(dict.fromkeys(headlines)), changed)


def _changes(old: dict[str, str], new: dict[str, str]) -> tuple[ChangedEntry, ...]:
    pairs = [ChangedEntry(name, old.get(name, ""), new.get(name, "")) for name in old | new]
    return tuple(change for change in pairs if change.old != change.new)


def _stack(lock: Lock) -> dict[str, str]:
    stack = lock.stack
    return {PART_TITLES[part]: version for part, version in part_versions(stack).items()} | {
        "torch index": stack.torch_index,
        "toolkit source": stack.cuda_channel or "",
        "compiled for": ", ".join(stack.arch_list),
        "ops": ", ".join(stack.ops),
        "caps": ", ".join(added.requirement for added in stack.added if not _is_for_a_package(added)),
        "evidence": stack.evidence,
    }


def _details(lock: Lock) -> dict[str, str]:
    """Return the rest of `stack`. It follows from the parts, unless someone has edited it."""
    stack = lock.stack
    shown = {
        "format": str(lock.format),
        "toolkit label": stack.cuda_label or "",
        "oldest driver": stack.min_driver or "",
        "oldest glibc": lock.min_glibc,
        "torch has code for": ", ".join(stack.torch_archs),
    }
    shown |= {f"builder of {op}": builder for op, builder in stack.ops.items()}
    shown |= {f"cap {added.requirement}": _how_added(added) for added in stack.added if not _is_for_a_package(added)}
    requirements = {added.requirement for added in stack.added}
    return shown | {f"reason for {key}": text for key, text in stack.reasons.items() if key not in requirements}


def _held_back(lock: Lock) -> dict[str, str]:
    return {held.package: str(held) for held in lock.held_back}


def _is_for_a_package(added: Added) -> bool:
    """The others are the stack's own caps, which are shown with the stack."""
    return bool(added.because_of) or added.install or added.by != "rule"


def _added(lock: Lock) -> dict[str, str]:
    return {added.requirement: _how_added(added) for added in lock.stack.added if _is_for_a_package(added)}


def _how_added(added: Added) -> str:
    cause = f", for {' and '.join(added.because_of)}" if added.because_of else ""
    finder = " ".join(filter(None, (added.by, added.rule)))
    machine = "" if added.cause == "rule" else f", with this {added.cause}"
    return f"{'installed ' if added.install else ''}by {finder}{cause}{machine}: {added.reason}"


def _machines(lock: Lock) -> dict[str, str]:
    shown: dict[str, list[str]] = defaultdict(list)
    for machine in dict.fromkeys(lock.target.machines):
        notes = [f"{gpu.count} of {gpu.name}" for gpu in machine.gpus if gpu.count != 1]
        notes += [f"MIG on {gpu.name}" for gpu in machine.gpus if gpu.mig]
        notes += [f"capability {gpu.capability}" for gpu in machine.gpus if str(gpu) == gpu.name]
        if machine.driver and (machine.driver.wsl or not machine.gpus):
            notes.append(f"{'WSL, ' if machine.driver.wsl else ''}driver {machine.driver}")
        shown[str(machine)].append(", ".join(["target", *notes]))
    return {name: "; ".join(sorted(notes)) for name, notes in shown.items()}


def _inputs(lock: Lock) -> dict[str, str]:
    shown = {}
    for key in schema.INPUT_KEYS:
        if value := getattr(lock.request, key):
            shown[key] = ", ".join(map(_list_entry, value)) if key in schema.INPUT_LISTS else str(value)
    return shown | ({"imports": ", ".join(lock.imports)} if lock.imports else {})


def _digest_change(old: Lock, new: Lock) -> tuple[ChangedEntry, ...]:
    length = 64 if old.inputs_digest[:12] == new.inputs_digest[:12] else 12
    return _changes(*({"content of the files": lock.inputs_digest[:length]} for lock in (old, new)))


def _list_entry(text: str) -> str:
    return shlex.quote(text) if ", " in text or "'" in text or not text else text


def _tool_changes(old: Lock, new: Lock) -> tuple[ChangedEntry, ...]:
    """Each package has tools of its own. A change names the packages, unless it is the same for all."""
    before, after = ({recipe.package: recipe.tools for recipe in lock.recipes} for lock in (old, new))
    packages: dict[ChangedEntry, list[str]] = defaultdict(list)
    for package in before | after:
        for change in _package_changes(before.get(package, ()), after.get(package, ())):
            packages[change].append(package)
    return tuple(
        change if len(names) == len(before | after) else replace(change, name=f"{change.name} for {', '.join(names)}")
        for change, names in packages.items()
    )


def _builds(lock: Lock) -> dict[str, str]:
    shown = {}
    for recipe in lock.recipes:
        if not recipe.tools:
            shown[f"{recipe.package}: tools"] = "none"
        for key in schema.BUILD_KEYS:
            if value := getattr(recipe, key):
                shown[f"{recipe.package}: {key}"] = ", ".join(value) if isinstance(value, tuple) else str(value).lower()
    return shown


def _package_changes(old: Iterable[LockedFile], new: Iterable[LockedFile]) -> tuple[ChangedEntry, ...]:
    before = {package.name: package for package in old}
    after = {package.name: package for package in new}
    changes = []
    for name in sorted(before.keys() | after.keys()):
        descriptions = zip(_descriptions(before.get(name)), _descriptions(after.get(name)), strict=True)
        for was, now in descriptions:
            if was != now:
                changes.append(ChangedEntry(name, was, now))
                break
    return tuple(changes)


def _link_changes(old: Lock, new: Lock) -> tuple[ChangedEntry, ...]:
    """Return what changed in the links of the files that stayed. Format 1 has no links to compare."""
    if not (old.has_links and new.has_links):
        return ()
    before = {package: package.links for package in (*old.conda, *old.python_packages)}
    changes = []
    for package in (*new.conda, *new.python_packages):
        for key in schema.LINK_KEYS:
            was, now = getattr(before.get(package, package.links), key), getattr(package.links, key)
            if was != now:
                gone, come = [entry for entry in was if entry not in now], [entry for entry in now if entry not in was]
                changes.append(ChangedEntry(f"{package.name}: {key}", ", ".join(gone), ", ".join(come)))
    return tuple(changes)


def _descriptions(package: LockedFile | None) -> tuple[str, str, str, str]:
    """Return ever longer descriptions of a package. The first that tells two packages apart is shown."""
    if package is None:
        return "", "", "", ""
    if isinstance(package, DirectPackage):
        notes = [f"{key} {getattr(package, key)}" for key in ("ref", "subdirectory") if getattr(package, key)]
        short = ", ".join(
            [f"{package.version} from {package.source}".strip(), *notes, *(["editable"] if package.editable else [])]
        )
        return short, f"{short}, sha256 {package.sha256[:12]}", repr(package), repr(package)
    version = package.version
    if package.source not in _DEFAULT_SOURCES:
        version = f"{package.version} from {package.source}"
    return version, package.file, f"{package.file} sha256 {package.sha256[:12]}", repr(package)


def _changed_needs(old: Lock, new: Lock, table: Table) -> Iterator[str]:
    if old.target.platform != new.target.platform:
        yield f"is now for {new.target.platform}, not {old.target.platform}"
        return
    yield from _changed_driver(old.stack.min_driver, new.stack.min_driver)
    if Version(new.min_glibc) > Version(old.min_glibc):
        yield f"now needs glibc {new.min_glibc} (was {old.min_glibc})"
    for gpu in _gpus_only_in(old, new):
        yield f"drops {gpu}"
    for gpu in _gpus_only_in(new, old):
        yield f"adds {gpu}"
    for machine in old.target.machines:
        if problems := misfits(new, machine, table):
            yield f"no longer fits {machine}: {problems[0]}"
    if (old.stack.evidence, new.stack.evidence) == ("built", "derived"):
        yield "the new stack has no recorded build"


def _changed_driver(old: str | None, new: str | None) -> Iterator[str]:
    if not new or new == old:
        return
    if not old:
        yield f"now needs driver {new}"
    elif Version(new) > Version(old):
        yield f"now needs driver {new} (was {old})"
    else:
        yield f"now runs from driver {new} (was {old})"


def _gpus_only_in(lock: Lock, other: Lock) -> list[Gpu]:
    capabilities = {gpu.capability for gpu in other.target.gpus}
    return [gpu for gpu in lock.target.gpus if gpu.capability not in capabilities]


def _changed_hashes(old: Lock, new: Lock) -> Iterator[str]:
    """A registry never changes a file, so a new hash under an old name is somebody's edit."""
    hashes = {file.file: file.sha256 for file in _registry_files(old)}
    for file in _registry_files(new):
        if hashes.get(file.file, file.sha256) != file.sha256:
            yield f"{file.file} has the same name and another hash"


def _changed_sources(old: Lock, new: Lock) -> Iterator[str]:
    return _moved(_source_of_each(old), _source_of_each(new))


def _private_elsewhere(locks: Locks, name: str) -> Mapping[tuple[str, str], str]:
    """Return the private sources that the other environments have for packages that this one lacks."""
    own = _source_of_each(locks[name]) if name in locks else {}
    pairs = [pair for lock in locks.values() for pair in _source_of_each(lock).items()]
    return {key: source for key, source in pairs if key not in own and is_private(source)}


def _moved(before: Mapping[tuple[str, str], str], after: Mapping[tuple[str, str], str]) -> Iterator[str]:
    moved: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key in sorted(before.keys() & after.keys()):
        if before[key] != after[key] and key[1] not in moved[before[key], after[key]]:
            moved[before[key], after[key]].append(key[1])
    for (was, now), names in moved.items():
        yield f"{short_list(names)} now {'come' if len(names) > 1 else 'comes'} from {now}, and not from {was}"


def _source_of_each(lock: Lock) -> Mapping[tuple[str, str], str]:
    """Return each package's source, by its role and name. A new commit or release at one place is no new source."""
    return {role: place_of(package) for role, package in by_role(lock).items()}


def _new_faults(old: Lock, new: Lock) -> Iterator[str]:
    for rule in new.request.accept:
        if rule not in old.request.accept:
            yield f"now accepts the known fault {rule}"


def _changed_builders(old: Lock, new: Lock) -> Iterator[str]:
    for op, builder in new.stack.ops.items():
        if old.stack.ops.get(op, builder) != builder:
            yield f"the op {op} is now built by {builder}"


def _new_sources(old: Lock, new: Lock) -> Iterator[str]:
    known = {*_DEFAULT_SOURCES, *_sources(old)}
    for source in _sources(new):
        if source not in known:
            yield f"takes packages from a new source: {source}"


def _sources(lock: Lock) -> list[str]:
    registries = [file.source for file in _registry_files(lock)]
    return registries + [package.git or package.source for package in lock.direct]


def _registry_files(lock: Lock) -> list[CondaFile | PypiFile]:
    return [*lock.conda, *lock.pypi_files]
