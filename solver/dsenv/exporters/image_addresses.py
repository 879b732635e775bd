"""The addresses from which an image's build gets the lock's files, as the variables that dsenv and pip read."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dsenv.exporters.exporter import Exporter
from dsenv.lock.model import is_private
from dsenv.masking import redact
from dsenv.model.request import FIND_LINKS, PYTORCH

_PLAIN = re.compile(r"https?://[\w.:/%+~=,\[\]-]+", re.ASCII)  # it goes into recipe syntax


def build_variables(exporter: Exporter, wheel_folders: list[str]) -> dict[str, str]:
    """Return the variables that are safe to write down. One with a credential or a local folder gets a warning."""
    variables = {}
    for name, what, entries in _addresses(exporter):
        if all(_PLAIN.fullmatch(url) and redact(url) == url for _, url in entries if url):
            variables[name] = " ".join(label + url for label, url in entries if url)
        else:
            exporter.warn(f"The recipe leaves out the address of {what}. Give the build {name} as a secret.")
    if wheel_folders:
        variables["DSENV_FIND_LINKS"] = " ".join([*wheel_folders, variables.get("DSENV_FIND_LINKS", "")]).strip()
    return {name: value for name, value in variables.items() if value}


def _addresses(exporter: Exporter) -> Iterator[tuple[str, str, list[tuple[str, str]]]]:
    """Yield each variable, what it is for, and its addresses, each with what stands before it."""
    lock, site = exporter.lock, exporter.context.site
    indexes = sorted({file.index for file in lock.pypi_files})
    yield "PIP_INDEX_URL", "PyPI's mirror", [("", site.index_url)]
    yield "DSENV_CHANNEL_ALIAS", "conda's mirror", [("", site.channel_alias)]
    owners = {name for file in lock.conda for name in (file.channel, file.channel.partition("/")[0])}
    yield "DSENV_CHANNEL_URL", "the channels", [(f"{name}=", site.channels.get(name, "")) for name in sorted(owners)]
    private = [name for name in indexes if is_private(name) and name != FIND_LINKS]
    yield "UV_INDEX", "the private indexes", [(f"{name}=", site.indexes.get(name, "unknown")) for name in private]
    if any(name.startswith(f"{PYTORCH}/") for name in indexes):
        yield "DSENV_TORCH_INDEX_URL", "the PyTorch index", [("", site.torch_index_url)]
    if any(file.is_prebuilt for file in lock.pypi):
        yield "DSENV_RELEASES_URL", "the prebuilt wheels", [("", site.releases_url)]
    if FIND_LINKS in indexes:
        pages = [url for url in site.find_links if not url.startswith("file:")]
        yield "DSENV_FIND_LINKS", "the pages of wheels", [("", url) for url in pages]
