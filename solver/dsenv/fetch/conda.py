"""Ask conda channels, and link packages, through py-rattler."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import rattler
from packaging.version import Version
from rattler import exceptions

from dsenv.errors import DsenvError, InputError, NoFitError, SurroundingsError, surroundings_error
from dsenv.fetch import query_cache as answers
from dsenv.fetch.downloads import Store
from dsenv.fetch.http import NETWORK_HINT, RETRIES
from dsenv.fetch.site import Site
from dsenv.util.files import cache_dir
from dsenv.util.threads import in_parallel, when_stopped

CONDA_FORGE = "conda-forge"
T = TypeVar("T")


def wait(work: Callable[[], Awaitable[T]]) -> T:
    """Run py-rattler's coroutines from plain code, also inside a notebook's running event loop."""

    async def main() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work())
        with when_stopped(lambda: loop.call_soon_threadsafe(task.cancel)):
            return await task

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, main()).result()
    return asyncio.run(main())


class Channels:
    """The channels of one site, for one platform."""

    def __init__(self, site: Site, platform: str) -> None:
        self.site = site
        self.subdirs = [rattler.Subdir(platform), rattler.Subdir("noarch")]
        before = dict(os.environ)
        os.environ.update(site.environment())  # read once, when the client is made
        try:
            client = rattler.Client.default_client(max_retries=RETRIES - 1, timeout=300)
        finally:
            for name in site.environment():
                os.environ.pop(name)
            os.environ.update({name: before[name] for name in site.environment() if name in before})
        self._cached, self._live = (
            rattler.Gateway(cache_dir() / "repodata", config, client=client)
            for config in (rattler.SourceConfig(cache_action="force-cache-only"), rattler.SourceConfig())
        )

    def _ask(self, channels: Sequence[str], question: object, work: Callable[[rattler.Gateway], Awaitable[T]]) -> T:
        """From the cached repodata alone, if it answered this very question a moment ago."""
        if self.site.offline:
            return _asking(channels, lambda: work(self._cached))
        addresses = [self.site.channel(name) for name in channels]
        question = (addresses, list(map(str, self.subdirs)), question)
        if answers.recall(question, answers.trusted_for(self.site)):
            with contextlib.suppress(DsenvError):
                return _asking(channels, lambda: work(self._cached))
        found = _asking(channels, lambda: work(self._live))
        answers.remember(question, True)
        return found

    def channel(self, name: str) -> rattler.Channel:
        return rattler.Channel(self.site.channel(name))

    def name_of(self, record: rattler.RepoDataRecord, names: Iterable[str]) -> str:
        """Which of the channels `names` a record came from."""
        place = _plain(record.channel or "")
        return next(name for name in names if _plain(self.site.channel(name)) == place)

    def records(self, channel: str, packages: Iterable[str]) -> list[rattler.RepoDataRecord]:
        names = list(packages)
        found = self._ask(
            [channel],
            names,
            lambda gateway: gateway.query([self.channel(channel)], self.subdirs, names, recursive=False),
        )
        return [record for subdir in found for record in subdir]

    def solve(
        self,
        channels: Sequence[str],
        specs: Sequence[str],
        glibc: Version,
        *,
        cuda: Version | None = None,
        constraints: Sequence[str] = (),
        keep: Sequence[rattler.RepoDataRecord] = (),
    ) -> list[rattler.RepoDataRecord]:
        """Strict priority: a package comes from the first channel that has it, or the one that its spec names."""
        present = {"__unix": "0", "__linux": "4.18", "__glibc": str(glibc)} | ({"__cuda": str(cuda)} if cuda else {})
        virtual = [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in present.items()
        ]
        return self._ask(
            channels,
            list(specs),
            lambda gateway: rattler.solve(
                [self.channel(name) for name in channels],
                [self._spec(spec) for spec in specs],
                gateway=gateway,
                platforms=self.subdirs,
                virtual_packages=virtual,
                constraints=constraints,
                locked_packages=keep,
                channel_priority=rattler.ChannelPriority.Strict,
                channel_relations="disabled",  # the lock names every channel that is asked
            ),
        )

    def _spec(self, spec: str) -> rattler.MatchSpec:
        channel, _, rest = spec.rpartition("::")
        return parse_spec(f"{self.site.channel(channel)}::{rest}" if channel else rest)


def parse_spec(spec: str) -> rattler.MatchSpec:
    try:
        return rattler.MatchSpec(spec)
    except (exceptions.InvalidMatchSpecError, exceptions.PackageNameMatcherParseError) as error:
        raise InputError("bad-requirement", f"{spec!r} is not a conda package spec: {error}.") from error


def _plain(url: str) -> str:
    """Without credentials, and spelt the way py-rattler spells it."""
    return re.sub(r"(?<=://)[^/]*@|(?<=[^/])/t/[\w-]{8,}", "", rattler.Channel(url).base_url).rstrip("/")


def _asking(channels: Sequence[str], work: Callable[[], Awaitable[T]]) -> T:
    try:
        return wait(work)
    except exceptions.SolverError as error:
        message = f"No set of conda packages from {', '.join(channels)} fits:\n{str(error).strip()}"
        raise NoFitError("conda-conflict", message) from error
    except (exceptions.GatewayError, exceptions.FetchRepoDataError) as error:
        message = f"Cannot read the conda channels {', '.join(channels)}: {error}"
        raise SurroundingsError("network", message, NETWORK_HINT) from error


class _Linked(rattler.InstallerReporter):
    def __init__(self, advance: Callable[[int], None]) -> None:
        self.advance = advance

    def on_link_complete(self, index: int) -> None:
        self.advance(1)


def install(
    store: Store, platform: str, specs: Sequence[str], glibc: Version, place: Path, prefix: Path | None = None
) -> None:
    """Solve, fetch and link packages from conda-forge that no lock names."""
    site = store.http.site

    def fetch(record: rattler.RepoDataRecord) -> tuple[Path, str]:
        url = f"{site.channel(CONDA_FORGE)}/{record.url.rsplit('/', 2)[1]}/{record.file_name}"
        sha256 = record.sha256.hex() if record.sha256 else store.add(url, record.file_name)
        return store.fetch(url, record.file_name, sha256), site.channel(CONDA_FORGE)

    records = Channels(site, platform).solve([CONDA_FORGE], specs, glibc)
    link(in_parallel(fetch, records), place, prefix or place, platform=platform)


def link(
    archives: Sequence[tuple[Path, str]],
    place: Path,
    prefix: Path,
    advance: Callable[[int], None] = lambda _: None,
    platform: str = "",
) -> None:
    """Install local archives, each with its channel's address, at `place`, to be used at `prefix`."""

    async def work() -> None:
        records = []
        for path, channel in archives:
            record = await rattler.RepoDataRecord.from_package_archive(path)
            record.channel = _plain(channel) + "/"
            records.append(record)
        await rattler.install(
            records,
            place,
            # Full validation: these files are hard-linked into environments, where someone may have edited them.
            package_cache=rattler.PackageCache.new_layered(
                [cache_dir() / "conda"], False, rattler.ValidationMode.full()
            ),
            platform=rattler.Subdir(platform) if platform else None,
            alternative_target_prefix=prefix,
            execute_link_scripts=False,
            reporter=_Linked(advance),  # type: ignore[abstract]
        )

    try:
        wait(work)
    except (exceptions.InstallerError, exceptions.ExtractError, exceptions.IoError) as error:
        raise surroundings_error("install-failed", f"The conda packages could not be installed: {error}") from error
