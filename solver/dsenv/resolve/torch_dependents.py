"""conda packages that depend on conda's own pytorch would overwrite the stack's, so they come from PyPI instead."""

from __future__ import annotations

from dataclasses import replace

from dsenv.fetch.conda import CONDA_FORGE, Channels
from dsenv.fetch.site import Site
from dsenv.model.request import Request
from dsenv.project.conda_specs import parse_conda_spec, pip_specifier, pypi_name

_TORCH = {"pytorch", "pytorch-gpu", "pytorch-cpu", "torchvision", "torchaudio"}


def move_to_pypi(request: Request, site: Site, platform: str) -> tuple[Request, list[str]]:
    """The request with those moved, and a warning for each."""
    specs = {spec: parts for spec in request.conda if (parts := parse_conda_spec(spec)) and not parts[0]}
    records = Channels(site, platform).records(CONDA_FORGE, [name for _, name, _, _ in specs.values()]) if specs else []
    newest = {record.name.normalized: record for record in sorted(records, key=lambda record: record.version)}
    moved = {
        spec: pypi_name(name) + (pip_specifier(version) or "")
        for spec, (_, name, version, _) in specs.items()
        if name in newest and any(need.split()[0] in _TORCH for need in newest[name].depends)
    }
    conda = tuple(spec for spec in request.conda if spec not in moved)
    warnings = [
        f"{text} is taken from PyPI, as its conda package would bring a second torch." for text in moved.values()
    ]
    return replace(request, conda=conda, requirements=(*request.requirements, *moved.values())), warnings
