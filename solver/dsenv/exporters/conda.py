"""conda-lock.yml (CEP 37), an explicit file (CEP 23) and environment.yml."""

from __future__ import annotations

import yaml
from packaging.version import Version
from rattler import RepoDataRecord

from dsenv.errors import NoFitError
from dsenv.exporters.exporter import Exporter, pip_address
from dsenv.fetch.conda.channels import CONDA_FORGE, Channels, dependencies
from dsenv.lock.format.write import dump_lock
from dsenv.lock.locate import locate
from dsenv.lock.model import CondaFile, DirectPackage, Lock, PypiFile
from dsenv.util.files import file_digest, text_digest

_NO_SETTINGS = "This format has no room for the build settings. Set CUDA_HOME and the rest (docs/how-to/export.md)."


def conda_lock(exporter: Exporter) -> str:
    lock = exporter.lock
    channel_urls = [exporter.shareable(exporter.context.site.channel(name)) for name in _channels(lock)]
    metadata = {
        "content_hash": {lock.target.platform: text_digest(dump_lock(lock))},
        "channels": [{"url": url, "used_env_vars": []} for url in channel_urls],
        "platforms": [lock.target.platform],
        "sources": [exporter.lock_name],
    }
    packages = [_conda_entry(exporter, file, record) for file, record in _conda_files(exporter)]
    packages += [_pip_entry(exporter, package) for package in lock.python_packages]
    exporter.warn(_NO_SETTINGS)
    return yaml.safe_dump({"version": 1, "metadata": metadata, "package": packages}, sort_keys=False, width=1000)


def explicit(exporter: Exporter) -> str:
    exporter.warn("An explicit file holds conda packages only. Export the rest with --format requirements.")
    lines = [f"{exporter.url(file)}#{file.sha256}" for file, _ in _conda_files(exporter)]
    return "\n".join([f"# platform: {exporter.lock.target.platform}", "@EXPLICIT", *lines, ""])


def environment(exporter: Exporter) -> str:
    exporter.warn(f"environment.yml has no hashes. {_NO_SETTINGS}")
    lock = exporter.lock
    specs = [f"{file.name}={file.version}={file.build}" for file in lock.conda]
    if not any(file.name == "pip" for file in lock.conda):
        specs.append("pip")
    pip = {"pip": [exporter.pip_line(package) for package in lock.python_packages]}
    data = {"channels": [*_channels(lock), "nodefaults"], "dependencies": [*specs, pip]}
    return yaml.safe_dump(data, sort_keys=False, width=1000)


def _channels(lock: Lock) -> list[str]:
    """Return the lock's channels in the order of priority that they were solved with."""
    used = {file.channel for file in lock.conda}
    return sorted(used, key=lambda name: (name != lock.stack.cuda_channel, name != CONDA_FORGE, name))


def _conda_files(exporter: Exporter) -> list[tuple[CondaFile, RepoDataRecord | None]]:
    """Return the locked files in an order to install them in, with conda's pip, which other tools need.

    A file has no record if it was withdrawn from its channel's index.
    """
    lock = exporter.lock
    channels = Channels(exporter.context.site, lock.target.platform)
    records: dict[CondaFile, RepoDataRecord | None] = {}
    for channel in _channels(lock):
        files = [file for file in lock.conda if file.channel == channel]
        listed = {record.file_name: record for record in channels.records(channel, [file.name for file in files])}
        records |= {file: listed.get(file.file) for file in files}

    python = next(file for file in lock.conda if file.name == "python")
    specs = [f"python =={python.version} {python.build}", "pip"]
    locked_names = {file.name for file in lock.conda}
    keep = [record for record in records.values() if record]
    for record in channels.solve([CONDA_FORGE], specs, Version(lock.min_glibc), keep=keep):
        if record.name.normalized not in locked_names and record.sha256:
            records[CondaFile(CONDA_FORGE, record.subdir, record.file_name, record.sha256.hex())] = record
    # noarch Python packages can be linked only once Python is there.
    ordered = sorted(records, key=lambda file: (file.name != "python", file.name))
    return [(file, records[file]) for file in ordered]


def _conda_entry(exporter: Exporter, file: CondaFile, record: RepoDataRecord | None) -> dict[str, object]:
    if record and record.md5:
        md5 = record.md5.hex()
    else:
        downloads = exporter.context.downloads
        md5 = file_digest(downloads.fetch(locate(downloads, file).url, file.file, file.sha256), "md5")
    entry = _entry(exporter, file, "conda", exporter.url(file), {"md5": md5, "sha256": file.sha256})
    if record:
        entry["dependencies"] = dict(dependencies(record))
    return entry


def _pip_entry(exporter: Exporter, package: PypiFile | DirectPackage) -> dict[str, object]:
    if isinstance(package, PypiFile) or package.url:  # with `source`, conda-lock would skip the hash check
        return _entry(exporter, package, "pip", exporter.url(package), {"sha256": package.sha256})
    if package.path:
        message = f"conda-lock's format cannot hold the local package {package.name}."
        raise NoFitError("cannot-export", message, "Use --format pylock.")
    url = pip_address(package)
    return _entry(exporter, package, "pip", url, {"sha256": package.commit}) | {"source": {"type": "url", "url": url}}


def _entry(
    exporter: Exporter, package: CondaFile | PypiFile | DirectPackage, manager: str, url: str, hashes: dict[str, str]
) -> dict[str, object]:
    return {
        "name": str(package.name),
        "version": package.version,
        "manager": manager,
        "platform": exporter.lock.target.platform,
        "dependencies": {},
        "url": url,
        "hash": hashes,
        "category": "main",
        "optional": False,
    }
