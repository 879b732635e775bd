"""`dsenv check --online`: ask the registries whether a lock's hashes and dependency lists are theirs.

No package's code is run. What only a setup.py could tell is reported as not confirmed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import Version

from dsenv.context import Context
from dsenv.errors import InputError
from dsenv.fetch import cache
from dsenv.fetch.addresses import address_to_fetch
from dsenv.fetch.conda.channels import Channels
from dsenv.fetch.git import GitUrl, checkout
from dsenv.fetch.index import IndexFile
from dsenv.fetch.settings.load import load_site
from dsenv.fetch.site import Site
from dsenv.fetch.urls import file_name, without_credentials
from dsenv.inputs.read import Inputs
from dsenv.lock.check.inputs import staleness
from dsenv.lock.check.whole import LockProblem, check_lock, link_problems
from dsenv.lock.graph import name_in
from dsenv.lock.locate import download_name, locate
from dsenv.lock.model import BuildRecipe, CondaFile, DirectPackage, Lock, PypiFile, is_private, python_of
from dsenv.masking import redact
from dsenv.metadata.new_rows import extend_table
from dsenv.metadata.source_package import SourcePackage, read_source_package
from dsenv.metadata.wheel import read_wheel
from dsenv.model.cutoff import parse_cutoff
from dsenv.model.machine import Target
from dsenv.model.request import FIND_LINKS, PYPI, Request
from dsenv.model.requirements import marker_applies, parse_declared, parse_requirement, without_marker_and_address
from dsenv.resolve.builds.tools import builds_against_torch
from dsenv.resolve.conda import glibc_floors, links_of
from dsenv.resolve.uv.deepspeed_metadata import requirements_of_extras
from dsenv.resolve.uv.extension_releases import requirements_in_table
from dsenv.resolve.uv.needs import active_needs
from dsenv.resolve.uv.resolver import PypiResolver
from dsenv.stack.model import torch_variant
from dsenv.table.model import Table
from dsenv.table.rows import cuda_of_variant
from dsenv.util.files import file_digest
from dsenv.util.graph import reachable
from dsenv.util.progress import SILENT, Progress
from dsenv.util.text import short_list
from dsenv.util.threads import in_parallel

PythonPackage = PypiFile | DirectPackage


def check_online(
    site: Site | None, progress: Progress, lock: Lock, base: Path, table: Table, target: Target | None
) -> list[LockProblem]:
    """Do as `check_lock` does, with the registries' own word. Rows that the table lacks are read from there too."""
    _, inputs = staleness(lock, base, table)
    context = _context(table, site, progress, inputs)
    context = context.with_table(_with_rows_for(context, lock, base))
    confirmer = _Confirmer(context, lock, base, inputs.request if inputs else Request())
    with progress.step("Asking the registries"), cache.in_use(progress):
        true_lock = confirmer.with_true_links()
    problems = check_lock(lock, base, context.table, target)
    known = {problem.message for problem in problems}
    found = sorted(confirmer.problems)
    if not found and (inputs or lock.has_links):  # after a wrong file, what follows from it would only be noise
        found += link_problems(true_lock, context.table, inputs)
    if confirmer.unreadable and not confirmer.problems:
        names = short_list(sorted(confirmer.unreadable))
        progress.warn(f"What {names} requires is not confirmed: only running its setup.py would tell.")
    return problems + [LockProblem("unconfirmed", message) for message in found if message not in known]


def _context(table: Table, flags: Site | None, progress: Progress, inputs: Inputs | None) -> Context:
    """The project's files are under review too. They may not say where PyPI is, or send a variable anywhere."""
    own = inputs.site if inputs else Site()

    def is_plain(url: str) -> bool:
        return redact(without_credentials(url)) == without_credentials(url)

    indexes = {name: without_credentials(url) for name, url in own.indexes.items() if is_plain(url)}
    channels = {
        name: without_credentials(url) for name, url in own.channels.items() if is_plain(url) and is_private(name)
    }
    find_links = tuple(map(without_credentials, filter(is_plain, own.find_links)))
    if not all(map(is_plain, (*own.indexes.values(), *own.channels.values(), *own.find_links))):
        progress.warn(
            "An address in the project's files has a token or a variable, so it is not asked. "
            "Give it to `check` with --index, --channel-url or DSENV_FIND_LINKS."
        )
    project = Site(indexes=indexes, channels=channels, find_links=find_links)
    site = load_site(replace(flags or Site(), refresh=True), project, trust_project=False)
    return Context(table, progress).with_site(site)


def _with_rows_for(context: Context, lock: Lock, base: Path) -> Table:
    stack = lock.stack
    deepspeed = next(package for package in lock.python_packages if package.name == "deepspeed")
    torch = Version(stack.torch).public if stack.torch_index == PYPI else stack.torch
    place = _fork_address(context, deepspeed, base) or f"=={stack.deepspeed}"
    return extend_table(context, lock.target, Request(requirements=(f"torch=={torch}", f"deepspeed{place}")))[0]


def _fork_address(context: Context, package: PythonPackage, base: Path) -> str:
    """Return what follows a package's name in a requirement on its locked place. That is "" for one of an index."""
    if isinstance(package, PypiFile):
        return ""
    if package.git:
        return f" @ {GitUrl(address_to_fetch(package.git, context.site), package.commit, package.subdirectory)}"
    url = address_to_fetch(package.url, context.site) if package.url else (base / package.path).resolve().as_uri()
    return f" @ {url}#subdirectory={package.subdirectory}"


class _Confirmer:
    def __init__(self, context: Context, lock: Lock, base: Path, request: Request) -> None:
        self.context = context
        self.lock = lock
        self.base = base
        self.request = request
        self.resolver = PypiResolver(context.downloads, lock.target, request)
        self.problems: set[str] = set()
        self.unreadable: set[str] = set()
        self._sources: dict[str, SourcePackage] = {}

    def with_true_links(self) -> Lock:
        """Return the lock with what the registries say that each package needs. Differences go to `problems`."""
        lock = self.lock
        stated = dict(zip(lock.python_packages, in_parallel(self._requirements, lock.python_packages), strict=True))
        needs = self._needs(stated)
        for recipe in lock.recipes:
            self._confirm_tools(recipe)
        return replace(
            lock,
            conda=tuple(self._conda_files()),
            pypi=tuple(replace(file, links=replace(file.links, needs=needs[file.name])) for file in lock.pypi),
            direct=tuple(
                replace(package, links=replace(package.links, needs=needs[package.name])) for package in lock.direct
            ),
        )

    def _conda_files(self) -> Iterator[CondaFile]:
        lock = self.lock
        channels = Channels(self.context.site, lock.target.platform)
        for channel in sorted({file.channel for file in lock.conda}):
            files = [file for file in lock.conda if file.channel == channel]
            records = channels.records(channel, [file.name for file in files])
            by_place = {(record.url.rsplit("/", 2)[1], record.file_name): record for record in records}
            for file in files:
                record = by_place.get((file.subdir, file.file))
                if record is None:
                    self.problems.add(f"{channel} does not list {file.subdir}/{file.file}")
                    continue
                self._compare_hash(file, record.sha256.hex() if record.sha256 else self._download(file))
                if floor := max(
                    (glibc for glibc in glibc_floors([record]) if glibc > Version(lock.min_glibc)), default=None
                ):
                    self.problems.add(f"it says that glibc {lock.min_glibc} will do, and {file.file} needs {floor}")
                needs = links_of(record, "").needs
                # A channel patches the ranges of published packages. Those of today must still be met.
                self._compare_needs(file.name, {*map(name_in, file.links.needs)}, {*map(name_in, needs)})
                yield replace(file, links=replace(file.links, needs=needs))

    def _requirements(self, package: PythonPackage) -> Sequence[str] | None:
        """Confirm the package's hash, and return all that it requires, or None if that cannot be read."""
        if isinstance(package, DirectPackage):
            requires = self._of_direct(package)
        elif listed := self._listed(package):
            requires = self._of_file(package, listed)
        else:
            return None
        return self._in_table(package) or requires

    def _listed(self, file: PypiFile) -> IndexFile | None:
        """Return the index's entry, if it has the locked hash."""
        indexes = self.resolver.indexes
        if file.is_prebuilt:
            listed = [IndexFile(file.file, locate(self.context.downloads, file).url)]
        else:
            listed = [entry for entry in indexes.files(file.index, file.name) if entry.name == file.file]
        if not listed:
            self.problems.add(f"{file.index} does not list {file.file}")
            return None
        is_by_search = file.index == PYPI or (is_private(file.index) and file.index != FIND_LINKS)
        if is_by_search and file.index not in indexes.private and file.name not in indexes.pinned:
            first = indexes.index_of(file.name)
            if first != PYPI:
                self.problems.add(f"{file.name} comes from {file.index}, although the inputs' index {first} has it")
        cutoff = self.lock.request.exclude_newer
        day = f"{parse_cutoff(cutoff):%F}" if cutoff else ""
        if day and file.index == PYPI and file in self.lock.pypi and listed[0].uploaded > day:
            self.problems.add(f"{file.file} is from {listed[0].uploaded}, and the inputs allow nothing after {day}")
        if listed[0].yanked:
            self.context.progress.warn(f"{file.file} was yanked from {file.index}.")
        return listed[0] if self._compare_hash(file, indexes.sha256(listed[0])) else None

    def _of_file(self, file: PypiFile, listed: IndexFile) -> Sequence[str] | None:
        if file.is_wheel:
            return self.resolver.indexes.read_wheel(listed).requires
        self._sources[file.name] = self.resolver.indexes.read_sdist(listed)
        return self._sources[file.name].requires

    def _of_direct(self, package: DirectPackage) -> Sequence[str] | None:
        site = self.context.site
        if package.git:
            path = checkout(address_to_fetch(package.git, site), package.commit)
        elif package.url:
            path = self.context.downloads.path(file_name(package.url), self._download(package))
        else:
            path = self.base / package.path
        if not path.exists():
            self.problems.add(f"there is nothing at {package.path}")
            return None
        # The hash of a local file is not shown: it may be any file.
        if path.is_file() and file_digest(path) != package.sha256:
            self.problems.add(f"{package.source} does not have the locked hash")
            return None
        if not package.is_wheel:
            source = self._sources[package.name] = read_source_package(path, package.subdirectory)
            self._compare_with_source(package, source, is_folder=path.is_dir())
            return source.requires
        try:
            with ZipFile(path) as wheel:
                return read_wheel(wheel).requires
        except BadZipFile as error:
            raise InputError("bad-package", f"{package.source} is not a wheel.") from error

    def _compare_with_source(self, package: DirectPackage, source: SourcePackage, *, is_folder: bool) -> None:
        if is_folder and package.sha256:
            self.problems.add(f"{package.name} has a hash, and is a folder")
        if source.name and canonicalize_name(source.name) != package.name:
            self.problems.add(f"the package at {package.source} is not {package.name}")
        # A build may add a local part, and a local folder's version moves on.
        locked, stated = (canonicalize_version(text.partition("+")[0]) for text in (package.version, source.version))
        if not package.path and locked and re.fullmatch(r"[\d.]+", stated) and locked != stated:
            self.problems.add(f"{package.name} has the version {stated}, and the lock says {package.version}")

    def _in_table(self, package: PythonPackage) -> Sequence[str]:
        """DeepSpeed and the extensions answer differently on each machine, so the table's word counts for them."""
        table = self.context.table
        if package.name == "deepspeed":
            for row in table.deepspeeds:
                if row.version == Version(package.version):
                    return (
                        *row.requires,
                        *requirements_of_extras(self.resolver, self._as_locked(package), row, SILENT),
                    )
        elif isinstance(package, PypiFile) and package.name in table.extensions:
            cuda = cuda_of_variant(torch_variant(self.lock.stack) or "cpu")
            for sdist in table.extensions[package.name].sdists:
                if sdist.version == Version(package.release if package.is_prebuilt else package.version):
                    return requirements_in_table(sdist, cuda)
        return ()

    def _as_locked(self, deepspeed: PythonPackage) -> Request:
        """Return DeepSpeed's extras at the locked place. The inputs' own address may have a variable in it."""
        extras = {extra for wanted in self.request.wanted if wanted.name == "deepspeed" for extra in wanted.extras}
        return Request(
            requirements=(f"deepspeed[{','.join(extras)}]{_fork_address(self.context, deepspeed, self.base)}",)
        )

    def _needs(self, stated: Mapping[PythonPackage, Sequence[str] | None]) -> dict[str, tuple[str, ...]]:
        """Return what each package needs here, with the extras that are asked of it, and compare that with the lock."""
        python = python_of(self.lock)
        declared = {}
        for package, requires in stated.items():
            if requires is None:
                self.unreadable.add(package.name)
            needs = _parsed(package.links.needs if requires is None else requires)
            declared[package.name] = self.resolver.with_overrides(needs, python)
        asked = [text for package in stated for text in package.links.asked]
        asked += [added.requirement for added in self.lock.stack.added if added.install]
        roots = [*map(parse_requirement, asked), *filter(self._applies, self.request.wanted)]
        found = {}
        for name, active in self._active(declared, roots).items():
            found[name] = tuple(sorted(set(map(without_marker_and_address, active))))
        for package, requires in stated.items():
            if requires is not None:
                self._compare_needs(package.name, set(package.links.needs), set(found[package.name]))
        return found

    def _confirm_tools(self, recipe: BuildRecipe) -> None:
        """Each tool must be its index's file, and the package's own build must lead to it."""
        listed = dict(zip(recipe.tools, in_parallel(self._listed, recipe.tools), strict=True))
        source = self._sources.get(recipe.package)
        if source is None or not all(listed.values()):
            return
        indexes = self.resolver.indexes
        declared = {tool.name: _parsed(indexes.read_wheel(file).requires) for tool, file in listed.items() if file}
        roots = list(filter(self._applies, _parsed(source.build_requires)))
        asked = _parsed(recipe.backend_asks)
        needs = self._active(declared, [*roots, *asked])
        backends = {backend.name: backend.tools for backend in self.context.table.packages.backends}
        usual = {tool for name in declared for tool in backends.get(name, ())}
        if unusual := [need.name for need in asked if need.name not in usual]:
            self.context.progress.warn(
                f"That the backend of {recipe.package} asks for {short_list(unusual)} is not confirmed: "
                "only running it would tell."
            )

        def led_to(name: str) -> list[str]:
            tools = [tool for tool in backends.get(name, ()) if tool in declared]
            return [*(need.name for need in needs.get(name, ())), *tools]

        reached = reachable([root.name for root in (*roots, *asked)], led_to)
        for name in declared.keys() - reached:
            self.problems.add(f"{name} is among the tools of {recipe.package}, whose build does not ask for it")
        if not recipe.with_environment:  # else the environment may have it
            for name in reached - declared.keys():
                self.problems.add(f"the build of {recipe.package} needs {name}, which is not among its tools")
        if recipe.with_environment != builds_against_torch(recipe.package, source, roots):
            self.problems.add(f"`with_environment` is wrong for {recipe.package}")

    def _active(
        self, declared: dict[str, list[Requirement]], roots: Sequence[Requirement]
    ) -> dict[str, tuple[Requirement, ...]]:
        """Do as `active_needs` does, and keep the requirements on packages that are not there."""
        missing: dict[str, list[Requirement]] = {need.name: [] for needs in declared.values() for need in needs}
        return active_needs(missing | declared, roots, self.lock.target.platform, python_of(self.lock))

    def _applies(self, requirement: Requirement) -> bool:
        return marker_applies(requirement.marker, self.lock.target.platform, python_of(self.lock))

    def _download(self, file: CondaFile | DirectPackage) -> str:
        """Return the hash of a file for which none is published."""
        downloads = self.context.downloads
        return downloads.fetch_unhashed(locate(downloads, file).url, download_name(file))

    def _compare_hash(self, file: CondaFile | PypiFile, sha256: str) -> bool:
        if sha256 != file.sha256:
            self.problems.add(f"{file.file} has the hash {sha256} on {file.source}, and the lock has another")
        return sha256 == file.sha256

    def _compare_needs(self, name: str, locked: set[str], true: set[str]) -> None:
        if not self.lock.has_links:
            return
        for need in true - locked:
            self.problems.add(f"{name} requires {need}, and its line does not say so")
        for need in locked - true:
            self.problems.add(f"{name} does not require {need}, although its line says so")


def _parsed(requirements: Sequence[str]) -> list[Requirement]:
    return [need for need in map(parse_declared, requirements) if need]
