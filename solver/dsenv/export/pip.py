"""pylock.toml (PEP 751) and requirements.txt."""

from __future__ import annotations

from typing import Any

import tomli_w

from dsenv.export.exporter import Job
from dsenv.lock.model import DirectPackage, PypiFile
from dsenv.model.machine import PLATFORMS


def _warn(job: Job) -> None:
    stack = job.lock.stack
    tools = f"Python {stack.python}, g++ {stack.gxx}" + (f" and nvcc {stack.cuda}" if stack.cuda else "")
    job.progress.warn(f"This holds the PyPI packages only. It needs {tools}: export those with --format explicit.")


def _pylock_entry(job: Job, package: PypiFile | DirectPackage) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": package.name}
    hashes = {"hashes": {"sha256": package.sha256}}
    if isinstance(package, PypiFile):
        file = {"name": package.file, "url": job.url(package)} | hashes
        return entry | {"version": package.version} | ({"wheels": [file]} if package.is_wheel else {"sdist": file})
    inside = {"subdirectory": package.subdirectory} if package.subdirectory else {}
    if package.git:
        return entry | {"vcs": {"type": "git", "url": package.git, "commit-id": package.commit} | inside}
    if package.sha256:
        return entry | {"archive": ({"url": package.url} if package.url else {"path": package.path}) | hashes | inside}
    return entry | {"directory": {"path": package.path, "editable": package.editable} | inside}


def pylock(job: Job) -> str:
    _warn(job)
    return tomli_w.dumps(
        {
            "lock-version": "1.0",
            "environments": [
                f"sys_platform == 'linux' and platform_machine == '{PLATFORMS[job.lock.target.platform]}'"
            ],
            "requires-python": f"=={job.lock.stack.python}.*",
            "created-by": "dsenv",
            "packages": [_pylock_entry(job, package) for package in job.lock.python_packages],
        }
    )


def requirements(job: Job) -> str:
    _warn(job)
    packages = job.lock.python_packages
    if unhashed := [package.name for package in packages if not package.sha256]:
        job.progress.warn(
            f"pip checks every hash or none, and {unhashed[0]} has none. --format pylock keeps the others'."
        )
    lines = [job.pip_line(package) + ("" if unhashed else f" --hash=sha256:{package.sha256}") for package in packages]
    return "\n".join(
        [f"# For Python {job.lock.stack.python} on {job.lock.target.platform}. Install with --no-deps.", *lines, ""]
    )
