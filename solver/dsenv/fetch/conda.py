"""Ask conda channels through py-rattler."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import rattler
from packaging.version import Version
from rattler import exceptions

from dsenv.errors import DsenvError, InputError, NoFitError, SurroundingsError
from dsenv.fetch import query_cache
from dsenv.fetch.http import NETWORK_HINT, RETRIES
from dsenv.fetch.site import Site
from dsenv.util.files import cache_dir
from dsenv.util.log import log
from dsenv.util.threads import when_stopped

CONDA_FORGE = "conda-forge"
CONDA_CONFLICT = "conda-conflict"
T = TypeVar("T")


def run_async(work: Callable[[], Awaitable[T]]) -> T:
    """Run one of py-rattler's coroutines from plain code, also inside a notebook's running event loop."""

    async def stoppable() -> T:
        loop = asyncio.get_running_loop()
        task = asyncio.ensure_future(work())
        with when_stopped(lambda: loop.call_soon_threadsafe(task.cancel)):
            return await task

    if not _has_running_loop():
        return asyncio.run(stoppable())
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, stoppable()).result()


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def parse_spec(spec: str) -> rattler.MatchSpec:
    try:
        return rattler.MatchSpec(spec)
    except (exceptions.InvalidMatchSpecError, exceptions.PackageNameMatcherParseError) as error:
        raise InputError("bad-requirement", f"{spec!r} is not a conda package spec: {error}.") from error


def dependencies(record: rattler.RepoDataRecord) -> list[tuple[str, str]]:
    """Return the name and the version range of each of a package's dependencies. "" allows any version."""
    return [(spec.name.normalized or "", spec.version or "") for spec in map(parse_spec, record.depends)]


def plain_channel_url(url: str) -> str:
    """Return a channel's address without credentials, and spelt the way py-rattler spells it."""
    return re.sub(r"(?<=://)[^/]*@|(?<=[^/])/t/[\w-]{8,}", "", rattler.Channel(url).base_url).rstrip("/")


class Channels:
    """The conda channels of one site, for one platform."""

    def __init__(self, site: Site, platform: str) -> None:
        self.site = site
        self.subdirs = [rattler.Subdir(platform), rattler.Subdir("noarch")]
        client = _client(site)
        folder = cache_dir() / "repodata"
        self._cache_only = rattler.Gateway(folder, rattler.SourceConfig(cache_action="force-cache-only"), client=client)
        self._online = rattler.Gateway(folder, rattler.SourceConfig(), client=client)

    def name_of(self, record: rattler.RepoDataRecord, names: Iterable[str]) -> str:
        """Return which of the channels `names` a record came from."""
        url = plain_channel_url(record.channel or "")
        return next(name for name in names if plain_channel_url(self.site.channel(name)) == url)

    def records(self, channel: str, packages: Iterable[str]) -> list[rattler.RepoDataRecord]:
        """Return every build of these packages in one channel."""
        names = list(packages)

        def query(gateway: rattler.Gateway) -> Awaitable[list[list[rattler.RepoDataRecord]]]:
            return gateway.query([self._channel(channel)], self.subdirs, names, recursive=False)

        return [record for of_subdir in self._ask([channel], names, query) for record in of_subdir]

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
        """Return packages that satisfy `specs`, keeping those in `keep` where they fit.

        The priority is strict: a package comes from the first channel that has it, or from the one that its spec names.
        """

        def solve(gateway: rattler.Gateway) -> Awaitable[list[rattler.RepoDataRecord]]:
            return rattler.solve(
                [self._channel(name) for name in channels],
                [self._spec(spec) for spec in specs],
                gateway=gateway,
                platforms=self.subdirs,
                virtual_packages=_virtual_packages(glibc, cuda),
                constraints=constraints,
                locked_packages=keep,
                channel_priority=rattler.ChannelPriority.Strict,
                channel_relations="disabled",  # the lock names every channel that is asked
            )

        return self._ask(channels, list(specs), solve)

    def _channel(self, name: str) -> rattler.Channel:
        return rattler.Channel(self.site.channel(name))

    def _spec(self, spec: str) -> rattler.MatchSpec:
        channel, _, rest = spec.rpartition("::")
        return parse_spec(f"{self.site.channel(channel)}::{rest}" if channel else rest)

    def _ask(self, channels: Sequence[str], specs: list[str], work: Callable[[rattler.Gateway], Awaitable[T]]) -> T:
        """Run `work` on the channels. If the same was asked a moment ago, the cached repodata alone answers."""
        addresses = [self.site.channel(name) for name in channels]
        query = (addresses, [str(subdir) for subdir in self.subdirs], specs)

        def ask(gateway: rattler.Gateway, where: str) -> T:
            log.debug("request: by py-rattler, %s %s for: %s", where, " and ".join(addresses), ", ".join(specs))
            return _with_own_errors(channels, lambda: work(gateway))

        if self.site.offline:
            return ask(self._cache_only, "the cached copy of")
        if query_cache.load(query, query_cache.max_age(self.site)):
            with contextlib.suppress(DsenvError):
                return ask(self._cache_only, "the cached copy of")
        result = ask(self._online, "the channels at")
        query_cache.save(query, True)
        return result


def _client(site: Site) -> rattler.Client:
    """py-rattler takes a proxy and a CA bundle only from the environment, at the moment when the client is made."""
    variables = site.environment()
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        return rattler.Client.default_client(max_retries=RETRIES - 1, timeout=300)
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _virtual_packages(glibc: Version, cuda: Version | None) -> list[rattler.GenericVirtualPackage]:
    versions = {"__unix": "0", "__linux": "4.18", "__glibc": str(glibc)}
    if cuda:
        versions["__cuda"] = str(cuda)
    return [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in versions.items()
    ]


def _with_own_errors(channels: Sequence[str], work: Callable[[], Awaitable[T]]) -> T:
    try:
        return run_async(work)
    except exceptions.SolverError as error:
        message = f"No set of conda packages from {', '.join(channels)} fits:\n{str(error).strip()}"
        raise NoFitError(CONDA_CONFLICT, message) from error
    except (exceptions.GatewayError, exceptions.FetchRepoDataError) as error:
        message = f"Cannot read the conda channels {', '.join(channels)}: {error}"
        raise SurroundingsError("network", message, NETWORK_HINT) from error
