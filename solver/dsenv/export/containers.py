"""Recipes that install the lock with dsenv inside an image, and run the smoke build there."""

from __future__ import annotations

import re
from importlib.metadata import version

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.export.exporter import Job

_PREFIX = "/opt/env"
_PROJECT = "/opt/project"


def _wheel() -> str:
    return f"dsenv-{version('dsenv')}-py3-none-any.whl"


def _header(job: Job, build: str) -> list[str]:
    return [
        f"# {job.lock.stack}",
        f"# Put the lock and dsenv's wheel (`pip wheel --no-deps .` in its checkout) beside this file, then: {build}",
    ]


def _image(job: Job) -> str:
    return "python:3.12-slim-" + ("bookworm" if Version(job.lock.min_glibc) <= Version("2.36") else "trixie")


def _copied(job: Job) -> list[str]:
    """Names go into shell and recipe syntax, so only plain ones are taken."""
    if job.lock.request.cuda_home:
        raise NoFitError(
            "cannot-export",
            "The lock uses a site's own toolkit, which an image does not have.",
            "Solve without --cuda-home.",
        )
    names = [_wheel(), job.lock_name, *(entry.path for entry in job.lock.direct if entry.path)]
    for name in names:
        if not re.fullmatch(r"(?!-|/)[\w./+-]+", name, re.ASCII) or ".." in name.split("/"):
            message = (
                f"{name!r} cannot be copied into an image: it must lie under the lock's folder and have a plain name."
            )
            raise NoFitError("cannot-export", message)
    return names


def _commands(job: Job) -> list[str]:
    git = ["apt-get update", "apt-get install -y --no-install-recommends git", "rm -rf /var/lib/apt/lists/*"]
    return [
        *(git if any(entry.git for entry in job.lock.direct) else []),
        "python -m venv /opt/dsenv",
        f"/opt/dsenv/bin/pip install --no-cache-dir {_PROJECT}/{_wheel()}",
        "export DSENV_CACHE_DIR=/opt/dsenv-cache",
        f"/opt/dsenv/bin/dsenv create {_PROJECT}/{job.lock_name} -p {_PREFIX} --ignore-gpu",
        "rm -rf /opt/dsenv-cache",
    ]


def dockerfile(job: Job) -> str:
    lines = [
        *_header(job, "docker build ."),
        f"FROM {_image(job)}",
        *(f"COPY {name} {_PROJECT}/{name}" for name in _copied(job)),
        "# `dsenv create` ends with the smoke build, so an image whose ops do not compile is never made.",
        "RUN " + " \\\n && ".join(_commands(job)),
        f"ENV PATH={_PREFIX}/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        f'ENTRYPOINT ["/opt/dsenv/bin/dsenv", "run", "-p", "{_PREFIX}", "--"]',
        'CMD ["bash"]',
    ]
    return "\n".join(lines) + "\n"


def apptainer(job: Job) -> str:
    sections = {
        "files": [f"{name} {_PROJECT}/{name}" for name in _copied(job)],
        "post": ["set -e", *_commands(job)],
        "environment": [f"export PATH={_PREFIX}/bin:$PATH"],
        "runscript": [f'exec /opt/dsenv/bin/dsenv run -p {_PREFIX} -- "$@"'],
    }
    lines = [*_header(job, "apptainer build env.sif FILE"), "Bootstrap: docker", f"From: {_image(job)}"]
    for name, body in sections.items():
        lines += ["", f"%{name}", *(f"    {line}" for line in body)]
    return "\n".join(lines) + "\n"
