"""Put conda packages into a folder, through py-rattler. Their link scripts are never run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import rattler
from packaging.version import Version
from rattler import exceptions

from dsenv.errors import surroundings_error
from dsenv.fetch.conda.channels import CONDA_FORGE, Channels
from dsenv.fetch.conda.client import plain_channel_url, run_async
from dsenv.fetch.downloads import DownloadCache
from dsenv.util.files import cache_part
from dsenv.util.progress import Advance, ignore_progress
from dsenv.util.threads import in_parallel


def install_from_conda_forge(
    downloads: DownloadCache,
    platform: str,
    specs: Sequence[str],
    glibc: Version,
    folder: Path,
    prefix: Path | None = None,
) -> None:
    """Solve, fetch and link packages that no lock names. They are installed in `folder`, to be used at `prefix`."""
    channel_url = downloads.site.channel(CONDA_FORGE)

    def fetch(record: rattler.RepoDataRecord) -> tuple[Path, str]:
        url = f"{channel_url}/{record.url.rsplit('/', 2)[1]}/{record.file_name}"
        sha256 = record.sha256.hex() if record.sha256 else downloads.fetch_unhashed(url, record.file_name)
        return downloads.fetch(url, record.file_name, sha256), channel_url

    records = Channels(downloads.site, platform).solve([CONDA_FORGE], specs, glibc)
    link_archives(in_parallel(fetch, records), folder, prefix or folder, platform=platform)


def link_archives(
    archives: Sequence[tuple[Path, str]],
    folder: Path,
    prefix: Path,
    advance: Advance = ignore_progress,
    platform: str = "",
    staying: Sequence[str] = (),
) -> None:
    """Install local archives, each given with its channel's address, in `folder`, to be used at `prefix`.

    Of the packages that are there already, only those stay whose NAME-VERSION-BUILD is in `staying`.
    """

    async def install() -> None:
        records: list[rattler.RepoDataRecord] = []
        records += [rattler.PrefixRecord.from_path(folder / f"conda-meta/{name}.json") for name in staying]
        for path, channel_url in archives:
            record = await rattler.RepoDataRecord.from_package_archive(path)
            record.channel = plain_channel_url(channel_url) + "/"
            records.append(record)
        # Full validation: these files are hard-linked into environments, where someone may have edited them.
        unpacked = rattler.PackageCache.new_layered([cache_part("conda")], False, rattler.ValidationMode.full())
        await rattler.install(
            records,
            folder,
            package_cache=unpacked,
            platform=rattler.Subdir(platform) if platform else None,
            alternative_target_prefix=prefix,
            execute_link_scripts=False,
            reporter=_CountLinked(advance),  # type: ignore[abstract]
        )

    try:
        run_async(install)
    except (exceptions.InstallerError, exceptions.ExtractError, exceptions.IoError) as error:
        raise surroundings_error("install-failed", f"The conda packages could not be installed: {error}") from error


def paths_in(archive: Path) -> list[str]:
    """Return the files that a conda package installs."""
    return [str(entry.relative_path) for entry in rattler.PathsJson.from_package_archive(archive).paths]


class _CountLinked(rattler.InstallerReporter):
    def __init__(self, advance: Advance) -> None:
        self.advance = advance

    def on_link_complete(self, index: int) -> None:
        self.advance(1)
