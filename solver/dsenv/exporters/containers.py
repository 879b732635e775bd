"""Container recipes that install the lock with dsenv inside an image, and prove it there.

The user's code comes last, so that a change of it costs an image only its last layers.
"""

from __future__ import annotations

import json
import os
import re

from packaging.version import Version

from dsenv.errors import InputError
from dsenv.exporters.exporter import Exporter
from dsenv.exporters.image_addresses import build_variables
from dsenv.exporters.image_files import CODE, ImageFiles, image_files, write_beside_recipe
from dsenv.exporters.own_wheel import wheel_name

_PREFIX = "/opt/env"
_PROJECT = "/opt/project"
_CACHE = "/opt/dsenv-cache"
_SECRET = "/run/secrets/dsenv"
_ACTIVATED = f'. {_PREFIX}/bin/activate && exec "$@"'


def dockerfile(exporter: Exporter) -> str:
    base, files = _base_image(exporter), _prepared(exporter)

    def copy(names: list[str]) -> list[str]:
        return [f"COPY {files.place}{name} {_PROJECT}/{name}" for name in names]

    def run(commands: list[str]) -> str:
        secret = f"if [ -f {_SECRET} ]; then set -a; . {_SECRET}; set +a; fi"
        return "RUN --mount=type=secret,id=dsenv " + " \\\n && ".join([secret, *commands])

    lines = [f"# {exporter.lock.stack}", "# Build it in this file's folder: docker build ."]
    if files.code:
        lines += ["", "# Your code: only files that git tracks, or that you have named.", f"FROM {base} AS code"]
        lines += [f"COPY {' '.join(names)} {folder}/" for folder, names in _code_by_folder(files).items()]
    lines += ["", f"FROM {base}", *(f'ARG {name}="{value}"' for name, value in _variables(exporter, files).items())]
    lines += [*copy([wheel_name()]), run(_install_dsenv(exporter))]
    lines += ["", "# `dsenv create` ends with its proof, so an image whose ops do not compile is never made."]
    lines += [f"COPY --from=code {_PROJECT}/{name} {_PROJECT}/{name}" for name in files.fork]
    lines += [*copy(files.fixed), run(_create(exporter, "packages" if files.code else ""))]
    if files.code:
        lines += ["", f"COPY --from=code {_PROJECT} {_PROJECT}", run(_create(exporter, "code"))]
    lines += [
        "",
        f"ENV PATH={_PREFIX}/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        f"WORKDIR {_PROJECT}",
        f'ENTRYPOINT ["bash", "-c", {json.dumps(_ACTIVATED)}, "dsenv"]',
        'CMD ["bash"]',
    ]
    return "\n".join(lines) + "\n"


def apptainer(exporter: Exporter) -> str:
    agent, image = _bootstrap(_base_image(exporter))
    files = _prepared(exporter)
    copies = [f"{files.place}{name} {_PROJECT}/{name}" for name in (wheel_name(), *files.fixed)]
    if files.place and files.code:
        copies.insert(0, f"{files.place}{CODE} {_PROJECT}")
    else:
        copies += [f"{name} {_PROJECT}/{name}" for name in files.code if name not in files.fixed]
    # Apptainer prints each command with its variables filled in, and one from outside may hold a password.
    variables = [
        f'[ "${{{name}+set}}" ] || export {name}="{value}"' for name, value in _variables(exporter, files).items()
    ]
    sections = {
        "files": copies,
        "post": ["set -e", *variables, *_install_dsenv(exporter), *_create(exporter, "")],
        "environment": [f"export PATH={_PREFIX}/bin:$PATH"],
        "runscript": [f"exec bash -c '{_ACTIVATED}' dsenv \"${{@:-bash}}\""],
    }
    lines = [f"# {exporter.lock.stack}", "# Build it in this file's folder: apptainer build env.sif FILE"]
    lines += [f"Bootstrap: {agent}", f"From: {image}"]
    for name, body in sections.items():
        lines += ["", f"%{name}", *(f"    {line}" for line in body)]
    return "\n".join(lines) + "\n"


def _code_by_folder(files: ImageFiles) -> dict[str, list[str]]:
    """Return what to copy into each folder of the image."""
    if files.place:
        return {_PROJECT: [f"{files.place}{CODE}"]}
    folders: dict[str, list[str]] = {}
    for name in files.code:
        folders.setdefault(os.path.dirname(f"{_PROJECT}/{name}"), []).append(name)
    return folders


def _prepared(exporter: Exporter) -> ImageFiles:
    """Return the user's files for the image. With an output file, what the recipe needs is put beside that."""
    files = image_files(exporter)
    if exporter.output:
        write_beside_recipe(exporter, files)
    else:
        exporter.warn(f"The recipe needs the lock and {wheel_name()} beside it. With -o FILE, dsenv writes them.")
    return files


def _variables(exporter: Exporter, files: ImageFiles) -> dict[str, str]:
    return build_variables(exporter, [f"{_PROJECT}/{folder}".rstrip("/") for folder in files.wheel_folders])


def _base_image(exporter: Exporter) -> str:
    debian = "bookworm" if Version(exporter.lock.min_glibc) <= Version("2.36") else "trixie"
    image = exporter.base_image or f"python:3.12-slim-{debian}"
    if not re.fullmatch(r"(?!-)[\w./:@+-]+", image, re.ASCII):
        raise InputError("bad-request", f"{image!r} is not the name of an image, such as debian:bookworm-slim.")
    return image


def _bootstrap(image: str) -> tuple[str, str]:
    """Return Apptainer's agent for an image, and the name that the agent takes."""
    if found := re.fullmatch(r"(docker|library|oras)://(.+)|(docker-archive|docker-daemon|oci-archive):(.+)", image):
        return found[1] or found[3], found[2] or found[4]
    is_local = image.startswith(("/", "./", "../")) or image.endswith(".sif")
    return "localimage" if is_local else "docker", image


def _install_dsenv(exporter: Exporter) -> list[str]:
    """A base without a Python that can make a venv gets Debian's or Ubuntu's."""
    is_ready = "python3 -c 'import ensurepip' 2>/dev/null"
    packages = "ca-certificates python3-venv"
    if any(package.git for package in exporter.lock.direct):
        is_ready, packages = f"{is_ready} && command -v git", f"{packages} git"
    apt = f"DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends {packages}"
    return [
        f"if ! {{ {is_ready}; }}; then apt-get update && {apt} && apt-get clean && rm -rf /var/lib/apt/lists/*; fi",
        "python3 -m venv /opt/dsenv",
        f"/opt/dsenv/bin/pip install --no-cache-dir {_PROJECT}/{wheel_name()}",
        "ln -sf /opt/dsenv/bin/dsenv /usr/local/bin/dsenv",
    ]


def _create(exporter: Exporter, layer: str) -> list[str]:
    options = f" --env {exporter.lock.name}" if exporter.lock.name else ""
    options += f" --layer {layer}" if layer else ""
    return [
        f"export DSENV_CACHE_DIR={_CACHE} XDG_CACHE_HOME={_CACHE} TRITON_CACHE_DIR={_CACHE}/triton",
        f"/opt/dsenv/bin/dsenv create {_PROJECT}/{exporter.lock_name} -p {_PREFIX} --ignore-gpu{options}",
        f"rm -rf {_CACHE}",
    ]
