"""Container recipes that install the lock with dsenv inside an image, and run the smoke build there."""

from __future__ import annotations

import re
from importlib.metadata import version

from packaging.version import Version

from dsenv.errors import NoFitError
from dsenv.export.exporter import Exporter

_PREFIX = "/opt/env"
_PROJECT = "/opt/project"


def dockerfile(exporter: Exporter) -> str:
    lines = [
        *_header(exporter, "docker build ."),
        f"FROM {_base_image(exporter)}",
        *(f"COPY {name} {_PROJECT}/{name}" for name in _files_to_copy(exporter)),
        "# `dsenv create` ends with the smoke build, so an image whose ops do not compile is never made.",
        "RUN " + " \\\n && ".join(_commands(exporter)),
        f"ENV PATH={_PREFIX}/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        f'ENTRYPOINT ["/opt/dsenv/bin/dsenv", "run", "-p", "{_PREFIX}", "--"]',
        'CMD ["bash"]',
    ]
    return "\n".join(lines) + "\n"


def apptainer(exporter: Exporter) -> str:
    sections = {
        "files": [f"{name} {_PROJECT}/{name}" for name in _files_to_copy(exporter)],
        "post": ["set -e", *_commands(exporter)],
        "environment": [f"export PATH={_PREFIX}/bin:$PATH"],
        "runscript": [f'exec /opt/dsenv/bin/dsenv run -p {_PREFIX} -- "$@"'],
    }
    lines = [*_header(exporter, "apptainer build env.sif FILE"), "Bootstrap: docker", f"From: {_base_image(exporter)}"]
    for name, body in sections.items():
        lines += ["", f"%{name}", *(f"    {line}" for line in body)]
    return "\n".join(lines) + "\n"


def _own_wheel() -> str:
    return f"dsenv-{version('dsenv')}-py3-none-any.whl"


def _header(exporter: Exporter, build: str) -> list[str]:
    return [
        f"# {exporter.lock.stack}",
        f"# Put the lock and dsenv's wheel (`pip wheel --no-deps .` in its checkout) beside this file, then: {build}",
    ]


def _base_image(exporter: Exporter) -> str:
    debian = "bookworm" if Version(exporter.lock.min_glibc) <= Version("2.36") else "trixie"
    return f"python:3.12-slim-{debian}"


def _files_to_copy(exporter: Exporter) -> list[str]:
    """Return dsenv's wheel, the lock and its local packages. Their names go into recipe syntax, so must be plain."""
    if exporter.lock.request.cuda_home:
        message = "The lock uses a site's own toolkit, which an image does not have."
        raise NoFitError("cannot-export", message, "Solve without --cuda-home.")
    names = [_own_wheel(), exporter.lock_name, *(package.path for package in exporter.lock.direct if package.path)]
    for name in names:
        if not re.fullmatch(r"(?!-|/)[\w./+-]+", name, re.ASCII) or ".." in name.split("/"):
            why = "it must lie under the lock's folder and have a plain name"
            raise NoFitError("cannot-export", f"{name!r} cannot be copied into an image: {why}.")
    return names


def _commands(exporter: Exporter) -> list[str]:
    commands = []
    env = f"--env {exporter.lock.name} " if exporter.lock.name else ""
    if any(package.git for package in exporter.lock.direct):
        commands += ["apt-get update", "apt-get install -y --no-install-recommends git", "rm -rf /var/lib/apt/lists/*"]
    return [
        *commands,
        "python -m venv /opt/dsenv",
        f"/opt/dsenv/bin/pip install --no-cache-dir {_PROJECT}/{_own_wheel()}",
        "export DSENV_CACHE_DIR=/opt/dsenv-cache",
        f"/opt/dsenv/bin/dsenv create {_PROJECT}/{exporter.lock_name} {env}-p {_PREFIX} --ignore-gpu",
        "rm -rf /opt/dsenv-cache",
    ]
