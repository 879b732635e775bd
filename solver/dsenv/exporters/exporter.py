"""What every format needs: the lock, and where this site serves its files."""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dsenv.context import Context
from dsenv.errors import InputError, NoFitError
from dsenv.exporters import FORMATS
from dsenv.fetch.git import GitUrl
from dsenv.fetch.urls import without_secrets
from dsenv.lock.locate import locate
from dsenv.lock.model import DirectPackage, Lock, LockedFile, PypiFile
from dsenv.masking import MASK, stand_in_for, tokens_in_site_address
from dsenv.model.request import PYPI
from dsenv.util.threads import in_parallel
from dsenv.util.variables import VARIABLE


@dataclass
class Exporter:
    context: Context
    lock: Lock
    lock_name: str  # the lock's file name
    base: Path = Path()  # where its paths start
    is_file: bool = False  # whether it lies there under that name
    output: Path | None = None  # where the export will be written
    base_image: str = ""
    included: tuple[Path, ...] = ()  # files and folders for an image, beyond those that git tracks

    def export(self, format_name: str) -> str:
        if format_name not in FORMATS:
            raise InputError("unknown-format", f"There is no format {format_name!r}.", f"Known: {', '.join(FORMATS)}.")
        module, function = FORMATS[format_name]
        if (self.base_image or self.included) and module != "containers":
            raise InputError(
                "bad-request", "--base-image and --include are only for the formats dockerfile and apptainer."
            )
        text: str = getattr(importlib.import_module(f"dsenv.exporters.{module}"), function)(self)
        if variables := sorted(set(re.findall(rf"{VARIABLE}/", text))):
            self.warn(f"Addresses have variables in place of their secrets. Set or replace {', '.join(variables)}.")
        return text

    def warn(self, message: str) -> None:
        self.context.progress.warn(message)

    def url(self, file: LockedFile) -> str:
        """Return the file's address at this site, without credentials.

        The first PyPI file has all of them looked up.
        """
        return self._pypi_urls[file] if isinstance(file, PypiFile) else self._look_up(file)

    @cached_property
    def _pypi_urls(self) -> dict[PypiFile, str]:
        return dict(zip(self.lock.pypi, in_parallel(self._look_up, self.lock.pypi), strict=True))

    def _look_up(self, file: LockedFile) -> str:
        return file.url if isinstance(file, DirectPackage) else self.shareable(locate(self.context.downloads, file).url)

    def shareable(self, url: str) -> str:
        """Remove the credentials, as exports are shared. A variable takes the place of a token in the path."""
        url = re.sub(r"(?<=[^/])/t/[\w-]{8,}(?=/|$)", "", without_secrets(url))
        tokens = [token for address in self.context.site.addresses for token in tokens_in_site_address(address)]
        for number, token in enumerate(dict.fromkeys(tokens), 1):
            variable = stand_in_for(token) if stand_in_for(token) != MASK else f"${{DSENV_TOKEN_{number}}}"
            url = re.sub(rf"(?<=/){re.escape(token)}(?=/|$)", variable, url)
        return url

    def pip_line(self, package: PypiFile | DirectPackage) -> str:
        """Return the package as a requirement. What is not on PyPI gets its address, so that no namesake is taken."""
        if isinstance(package, PypiFile):
            if package.index == PYPI:
                return f"{package.name}=={package.version}"
            return f"{package.name} @ {self._look_up(package)}"
        if not package.path:
            return f"{package.name} @ {pip_address(package)}"
        if not re.fullmatch(r"[\w./+~-]+", package.path):
            message = f"pip would read the path {package.path!r} of {package.name} as options, a marker or a variable."
            raise NoFitError("cannot-export", message, "Use --format pylock.")
        return f"-e {pip_address(package)}" if package.editable else pip_address(package)


def pip_address(package: DirectPackage) -> str:
    if package.git:
        return str(GitUrl(package.git, package.commit, package.subdirectory))
    address = package.url or package.path
    if not package.url and not address.startswith((".", "/")):
        address = f"./{address}"
    return f"{address}#subdirectory={package.subdirectory}" if package.subdirectory else address
