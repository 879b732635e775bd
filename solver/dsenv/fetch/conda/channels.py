"""Ask conda channels through py-rattler."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

import rattler
from packaging.version import Version
from rattler import exceptions

from dsenv.errors import DsenvError, InputError, NoFitError, SurroundingsError
from dsenv.fetch import query_cache
from dsenv.fetch.conda.client import Stalled, make_client, plain_channel_url, run_async
from dsenv.fetch.http.client import NETWORK_HINT, Http, network_error, timeout_error
from dsenv.fetch.http.login_pages import ACCESS_DENIED, LOGIN_HINT, is_web_page, login_page_error
from dsenv.fetch.site import Site
from dsenv.fetch.urls import local_path
from dsenv.fetch.waiting import timeout
from dsenv.util.files import cache_part
from dsenv.util.log import log
from dsenv.util.threads import in_parallel

CONDA_FORGE = "conda-forge"
CONDA_CONFLICT = "conda-conflict"
T = TypeVar("T")


def parse_spec(spec: str) -> rattler.MatchSpec:
    try:
        return rattler.MatchSpec(spec)
    except (exceptions.InvalidMatchSpecError, exceptions.PackageNameMatcherParseError) as error:
        raise InputError("bad-requirement", f"{spec!r} is not a conda package spec: {error}.") from error


def dependencies(record: rattler.RepoDataRecord) -> list[tuple[str, str]]:
    """Return the name and the version range of each of a package's dependencies. "" allows any version."""
    return [(spec.name.normalized or "", spec.version or "") for spec in map(parse_spec, record.depends)]


class Channels:
    """The conda channels of one site, for one platform."""

    def __init__(self, site: Site, platform: str) -> None:
        self.site = site
        self.subdirs = [rattler.Subdir(platform), rattler.Subdir("noarch")]
        self._failures: dict[tuple[str, ...], SurroundingsError] = {}  # so that nobody waits twice
        client = make_client(site)
        folder = cache_part("repodata")
        self._cache_only = rattler.Gateway(folder, rattler.SourceConfig(cache_action="force-cache-only"), client=client)
        self._online = rattler.Gateway(folder, rattler.SourceConfig(), client=client)

    def name_of(self, record: rattler.RepoDataRecord, names: Iterable[str]) -> str:
        """Return which of the channels `names` a record came from."""
        url = (record.channel or "").rstrip("/")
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
        return rattler.Channel(plain_channel_url(self.site.channel(name)))

    def _spec(self, spec: str) -> rattler.MatchSpec:
        channel, _, rest = spec.rpartition("::")
        return parse_spec(f"{plain_channel_url(self.site.channel(channel))}::{rest}" if channel else rest)

    def _ask(self, channels: Sequence[str], specs: list[str], work: Callable[[rattler.Gateway], Awaitable[T]]) -> T:
        """Run `work` on the channels. If the same was asked a moment ago, the cached repodata alone answers."""
        addresses = [self.site.channel(name) for name in channels]
        query = (addresses, [str(subdir) for subdir in self.subdirs], specs)

        def ask(gateway: rattler.Gateway, where: str) -> T:
            log.debug("request: by py-rattler, %s %s for: %s", where, " and ".join(addresses), ", ".join(specs))
            return self._with_own_errors(channels, lambda: work(gateway), is_online=gateway is self._online)

        if self.site.offline:
            return ask(self._cache_only, "the cached copy of")
        if query_cache.load(query, query_cache.max_age(self.site)):
            with contextlib.suppress(DsenvError):
                return ask(self._cache_only, "the cached copy of")
        if failure := self._failures.get(tuple(channels)):
            raise failure
        try:
            result = ask(self._online, "the channels at")
        except SurroundingsError as error:
            self._failures[tuple(channels)] = error
            raise
        query_cache.save(query, True)
        return result

    def _with_own_errors(self, channels: Sequence[str], work: Callable[[], Awaitable[T]], *, is_online: bool) -> T:
        try:
            return run_async(work, _sign_of_life)
        except exceptions.SolverError as error:
            message = f"No set of conda packages from {', '.join(channels)} fits:\n{str(error).strip()}"
            raise NoFitError(CONDA_CONFLICT, message) from error
        except Stalled:
            if len(channels) > 1:
                in_parallel(self._try_directly, channels)
            named = [f"the conda channel {name} at {self.site.channel(name)}" for name in channels]
            raise timeout_error(" or ".join(named)) from None
        except (exceptions.GatewayError, exceptions.FetchRepoDataError) as error:
            message = f"Cannot read the conda channels {', '.join(channels)}: {error}"
            if re.search(r"40[13] (Unauthorized|Forbidden)", message):
                raise SurroundingsError(ACCESS_DENIED, message, LOGIN_HINT) from error
            if is_online:
                in_parallel(self._try_directly, channels)
            raise SurroundingsError("network", message, NETWORK_HINT) from error

    def _try_directly(self, channel: str) -> None:
        """Raise an error that names the channel if it cannot be reached, stalls, or sends a login page."""
        url = f"{self.site.channel(channel)}/noarch/repodata.json"
        if local_path(url):
            return
        with Http(self.site, retries=0).get(url, stream=True, allow=(401, 403, 404)) as response:
            try:
                start = next(response.iter_content(1024), b"")
            except OSError as error:
                raise network_error(url, error) from error
        if response.ok and is_web_page(start):
            raise login_page_error(f"The conda channel {channel} at {self.site.channel(channel)}")


def _virtual_packages(glibc: Version, cuda: Version | None) -> list[rattler.GenericVirtualPackage]:
    versions = {"__unix": "0", "__linux": "4.18", "__glibc": str(glibc)}
    if cuda:
        versions["__cuda"] = str(cuda)
    return [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in versions.items()
    ]


def _sign_of_life() -> object:
    """Return what changes while py-rattler downloads into its cache, or solves."""
    sizes = []
    for folder, _, names in os.walk(cache_part("repodata")):
        for name in names:
            with contextlib.suppress(OSError):
                sizes.append(os.stat(f"{folder}/{name}").st_size)
    return len(sizes), sum(sizes), int(time.process_time() / max(1, timeout() / 2))
