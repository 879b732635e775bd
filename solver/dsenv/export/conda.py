"""conda-lock.yml (CEP 37), an explicit file (CEP 23) and environment.yml."""

from __future__ import annotations

import hashlib
from typing import Any

import yaml
from packaging.version import Version
from rattler import RepoDataRecord

from dsenv.errors import NoFitError
from dsenv.export.exporter import NO_SETTINGS, Job, address, public
from dsenv.fetch.conda import CONDA_FORGE, Channels
from dsenv.lock.model import CondaFile, DirectPackage, PypiFile
from dsenv.lock.write import dump_lock
from dsenv.util.files import file_digest


def _channels(job: Job) -> list[str]:
    """In the order of priority that they were solved with."""
    used = {file.channel for file in job.lock.conda}
    return sorted(used, key=lambda name: (name != job.lock.stack.cuda_channel, name != CONDA_FORGE, name))


def _with_records(job: Job) -> list[tuple[CondaFile, RepoDataRecord | None]]:
    """The locked files in an order to install them in, and conda's pip: other tools need it for the PyPI part."""
    channels = Channels(job.store.http.site, job.lock.target.platform)
    listed = {
        (name, record.file_name): record
        for name in _channels(job)
        for record in channels.records(name, [file.name for file in job.lock.conda if file.channel == name])
    }
    files = {file: listed.get((file.channel, file.file)) for file in job.lock.conda}
    python = next(file for file in files if file.name == "python")
    specs = [f"python =={python.version} {python.build}", "pip"]
    locked, kept = {file.name for file in files}, [record for record in files.values() if record]
    for record in channels.solve([CONDA_FORGE], specs, Version(job.lock.min_glibc), keep=kept):
        if record.name.normalized not in locked and record.sha256:
            files[CondaFile(CONDA_FORGE, record.subdir, record.file_name, record.sha256.hex())] = record
    # noarch Python packages can be linked only once Python is there.
    return sorted(files.items(), key=lambda pair: (pair[0].name != "python", pair[0].name))


def _entry(
    job: Job, name: str, version: str, manager: str, url: str, hashes: dict[str, str], needs: list[str]
) -> dict[str, Any]:
    dependencies = {need.split()[0]: "".join(need.split()[1:2]) for need in needs}
    common = {"name": name, "version": version, "manager": manager, "platform": job.lock.target.platform}
    return common | {"dependencies": dependencies, "url": url, "hash": hashes, "category": "main", "optional": False}


def _conda_entry(job: Job, file: CondaFile, record: RepoDataRecord | None) -> dict[str, Any]:
    if record and record.md5:
        md5 = record.md5.hex()
    else:  # withdrawn from the channel's index, but still there to download
        md5 = file_digest(job.store.fetch(job.supply.locate(file).url, file.file, file.sha256), "md5")
    needs = record.depends if record else []
    return _entry(job, file.name, file.version, "conda", job.url(file), {"md5": md5, "sha256": file.sha256}, needs)


def _pip_entry(job: Job, package: PypiFile | DirectPackage) -> dict[str, Any]:
    if isinstance(package, PypiFile) or package.url:  # with `source`, conda-lock would skip the hash check
        return _entry(job, package.name, package.version, "pip", job.url(package), {"sha256": package.sha256}, [])
    if package.path:
        raise NoFitError(
            "cannot-export",
            f"conda-lock's format cannot hold the local package {package.name}.",
            "Use --format pylock.",
        )
    url = address(package)
    return _entry(job, package.name, package.version, "pip", url, {"sha256": package.commit}, []) | {
        "source": {"type": "url", "url": url}
    }


def conda_lock(job: Job) -> str:
    platform = job.lock.target.platform
    metadata = {
        "content_hash": {platform: hashlib.sha256(dump_lock(job.lock).encode()).hexdigest()},
        "channels": [
            {"url": public(job.store.http.site.channel(name)), "used_env_vars": []} for name in _channels(job)
        ],
        "platforms": [platform],
        "sources": [job.lock_name],
    }
    packages = [_conda_entry(job, *pair) for pair in _with_records(job)]
    packages += [_pip_entry(job, package) for package in job.lock.python_packages]
    job.progress.warn(NO_SETTINGS)
    return yaml.safe_dump({"version": 1, "metadata": metadata, "package": packages}, sort_keys=False, width=1000)


def explicit(job: Job) -> str:
    job.progress.warn("An explicit file holds conda packages only. Export the rest with --format requirements.")
    lines = [f"{job.url(file)}#{file.sha256}" for file, _ in _with_records(job)]
    return "\n".join([f"# platform: {job.lock.target.platform}", "@EXPLICIT", *lines, ""])


def environment(job: Job) -> str:
    job.progress.warn(f"environment.yml has no hashes. {NO_SETTINGS}")
    conda = [f"{file.name}={file.version}={file.build}" for file in job.lock.conda]
    pip = {"pip": [job.pip_line(package) for package in job.lock.python_packages]}
    installer = [] if any(file.name == "pip" for file in job.lock.conda) else ["pip"]
    data = {"channels": [*_channels(job), "nodefaults"], "dependencies": [*conda, *installer, pip]}
    return yaml.safe_dump(data, sort_keys=False, width=1000)
