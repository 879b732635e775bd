"""Take a conda package from PyPI if it depends on conda's own pytorch, which would overwrite the stack's torch."""

from __future__ import annotations

from dataclasses import replace

from dsenv.fetch.conda.channels import CONDA_FORGE, Channels, dependencies
from dsenv.fetch.site import Site
from dsenv.inputs.conda_specs import parse_conda_spec, pip_specifier, pypi_name
from dsenv.model.request import Request

_TORCH = {"pytorch", "pytorch-gpu", "pytorch-cpu", "torchvision", "torchaudio"}


def move_to_pypi(request: Request, site: Site, platform: str) -> tuple[Request, list[str]]:
    """Return the request with such packages moved to its requirements, and a warning for each."""
    parsed = {text: parse_conda_spec(text) for text in request.conda}
    specs = {text: spec for text, spec in parsed.items() if not spec.channel}
    if not specs:
        return request, []
    records = Channels(site, platform).records(CONDA_FORGE, [spec.name for spec in specs.values()])
    newest = {record.name.normalized: record for record in sorted(records, key=lambda record: record.version)}
    moved = {}
    for text, spec in specs.items():
        if spec.name in newest and any(name in _TORCH for name, _ in dependencies(newest[spec.name])):
            moved[text] = pypi_name(spec.name) + (pip_specifier(spec.version) or "")
    request = replace(
        request,
        conda=tuple(text for text in request.conda if text not in moved),
        requirements=(*request.requirements, *moved.values()),
    )
    why = "is taken from PyPI, as its conda package would bring a second torch."
    return request, [f"{requirement} {why}" for requirement in moved.values()]
