"""What every format needs: the lock, and where this site serves its files."""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass
from functools import cached_property

from dsenv.errors import InputError, NoFitError
from dsenv.export import FORMATS
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.git import GitUrl
from dsenv.fetch.urls import without_credentials
from dsenv.install.package_source import LockedFile, Supply
from dsenv.lock.model import DirectPackage, Lock, PypiFile
from dsenv.util.progress import Progress
from dsenv.util.threads import in_parallel

NO_SETTINGS = (
    "This format has no room for the build settings. Set CUDA_HOME, CPATH and the rest yourself (docs/export.md)."
)


def public(url: str) -> str:
    """Exports are shared, so they hold no user, password, token or signature."""
    return re.sub(r"(?<=[^/])/t/[\w-]{8,}(?=/)", "", without_credentials(url)).partition("?")[0]


@dataclass
class Job:
    lock: Lock
    lock_name: str
    supply: Supply
    progress: Progress

    @property
    def store(self) -> DownloadCache:
        return self.supply.store

    def run(self, name: str) -> str:
        if name not in FORMATS:
            raise InputError("unknown-format", f"There is no format {name!r}.", f"Known: {', '.join(FORMATS)}.")
        module, _, function = FORMATS[name].partition(":")
        text: str = getattr(importlib.import_module(f"dsenv.export.{module}"), function)(self)
        return text

    def url(self, file: LockedFile) -> str:
        return self._pypi_urls[file] if isinstance(file, PypiFile) else public(self.supply.locate(file).url)

    @cached_property
    def _pypi_urls(self) -> dict[PypiFile, str]:
        urls = in_parallel(lambda file: public(self.supply.locate(file).url), self.lock.pypi)
        return dict(zip(self.lock.pypi, urls, strict=True))

    def pip_line(self, package: PypiFile | DirectPackage) -> str:
        """What is not on PyPI gets its full address, so that pip cannot take a namesake from there."""
        if isinstance(package, PypiFile):
            if package.index == "pypi":
                return f"{package.name}=={package.version}"
            return f"{package.name} @ {public(self.supply.locate(package).url)}"
        if not package.path:
            return f"{package.name} @ {address(package)}"
        if not re.fullmatch(r"[\w./+~-]+", package.path):
            message = f"pip would read the path {package.path!r} of {package.name} as options, a marker or a variable."
            raise NoFitError("cannot-export", message, "Use --format pylock.")
        return f"-e {address(package)}" if package.editable else address(package)


def address(package: DirectPackage) -> str:
    if package.git:
        return str(GitUrl(package.git, package.commit, package.subdirectory))
    fragment = f"#subdirectory={package.subdirectory}" if package.subdirectory else ""
    return (package.url or (package.path if package.path.startswith((".", "/")) else f"./{package.path}")) + fragment
