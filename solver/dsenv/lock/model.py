"""What a lock holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.fetch.urls import CONDA_ENDINGS, name_and_version
from dsenv.model.hold import HeldBack
from dsenv.model.machine import Target
from dsenv.model.request import PYPI, PYTORCH, RELEASES, Request
from dsenv.model.requirements import newest_allowed
from dsenv.stack.model import PlannedBuild, Stack

FORMAT = 3  # the newest


def _stem(file: str, endings: tuple[str, ...]) -> str:
    return next((file.removesuffix(ending) for ending in endings if file.endswith(ending)), file)


@dataclass(frozen=True, kw_only=True)
class Links:
    """Where a package stands among the others. A build tool has none, and neither has a package of lock format 1."""

    asked: tuple[str, ...] = ()  # the user's own requirements on it
    needs: tuple[str, ...] = ()  # its requirements on the lock's other packages
    native: tuple[str, ...] = ()  # what a PyPI package needs of the conda packages, by the table


@dataclass(frozen=True, order=True)
class CondaFile:
    channel: str
    subdir: str
    file: str
    sha256: str
    links: Links = field(default=Links(), compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.file.rsplit("-", 2)[0]

    @property
    def version(self) -> str:
        return self.file.rsplit("-", 2)[1]

    @property
    def build(self) -> str:
        return _stem(self.file, CONDA_ENDINGS).rsplit("-", 2)[2]

    @property
    def record_name(self) -> str:
        """NAME-VERSION-BUILD, as its record in conda-meta is called."""
        return _stem(self.file, CONDA_ENDINGS)

    @property
    def source(self) -> str:
        return self.channel


@dataclass(frozen=True, order=True)
class PypiFile:
    index: str  # "pypi", "pytorch/cu118", "releases/TAG", FIND_LINKS or a private index's alias
    file: str
    sha256: str
    links: Links = field(default=Links(), compare=False, repr=False)

    @property
    def is_wheel(self) -> bool:
        return self.file.endswith(".whl")

    @property
    def is_prebuilt(self) -> bool:
        """Whether it is attached to its project's release, and stands for that release's sdist."""
        return self.index.startswith(f"{RELEASES}/")

    @property
    def release(self) -> str:
        """The version without its local part."""
        return self.version.partition("+")[0]

    @cached_property
    def name(self) -> str:
        return canonicalize_name(name_and_version(self.file)[0])

    @cached_property
    def version(self) -> str:
        return name_and_version(self.file)[1]

    @property
    def source(self) -> str:
        return self.index


@dataclass(frozen=True, kw_only=True)
class DirectPackage:
    """A package that the user named by its place: a git commit, a folder or a file."""

    name: str
    version: str = ""
    git: str = ""
    ref: str = ""  # the branch or tag that was asked for
    commit: str = ""
    url: str = ""
    path: str = ""  # relative to the lock
    sha256: str = ""  # of a file at `url` or `path`
    subdirectory: str = ""
    editable: bool = False
    links: Links = field(default=Links(), compare=False, repr=False)

    @property
    def source(self) -> str:
        return f"{self.git}@{self.commit[:12]}" if self.git else self.url or self.path

    @property
    def is_wheel(self) -> bool:
        return (self.url or self.path).partition("?")[0].endswith(".whl")


LockedFile = CondaFile | PypiFile | DirectPackage


@dataclass(frozen=True)
class BuildRecipe:
    """How a package that has no wheel is built."""

    package: str
    tools: tuple[PypiFile, ...]
    with_environment: bool = False  # it compiles against torch, so it is built last and sees the environment
    uses: tuple[str, ...] = ()  # the environment's packages that can change what it builds
    archs: tuple[str, ...] = ()  # what an extension is compiled for
    minutes: int = 0  # roughly what one core takes to compile it. 0 if it has nothing to compile.
    requires: tuple[str, ...] = ()  # a local folder's `build-system.requires`, which no hash covers
    backend_asks: tuple[str, ...] = ()  # what its backend asks for beyond the package's own list


@dataclass(frozen=True, kw_only=True)
class Lock:
    """A stack, and one file with its hash for every package.

    `read_lock` and `write_lock` turn it from and into text.
    """

    target: Target
    request: Request
    inputs_digest: str  # of what the request's files held; "" without files
    imports: tuple[str, ...] = ()  # the top-level modules of packages that the entry scripts needed
    stack: Stack
    min_glibc: str
    conda: tuple[CondaFile, ...]
    pypi: tuple[PypiFile, ...]
    direct: tuple[DirectPackage, ...] = ()
    recipes: tuple[BuildRecipe, ...] = ()
    faults: tuple[tuple[str, str], ...] = ()  # each rule that it breaks, with what that means
    held_back: tuple[HeldBack, ...] = ()
    name: str = field(default="", compare=False)  # of its environment, in a file that holds several
    format: int = FORMAT  # a lock is written in the format in which it was read
    # The packages, indexes and channels whose source its solve was allowed to change. It is not written down.
    released: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @property
    def has_links(self) -> bool:
        """Whether its packages say what they need, and which were asked for. In format 1, they do not."""
        return self.format > 1

    @property
    def pypi_files(self) -> tuple[PypiFile, ...]:
        """The files from indexes that are installed, and then the build tools."""
        return tuple(dict.fromkeys((*self.pypi, *(tool for recipe in self.recipes for tool in recipe.tools))))

    @property
    def python_packages(self) -> tuple[PypiFile | DirectPackage, ...]:
        return (*self.pypi, *self.direct)


Locks = dict[str, Lock]  # all of one file, by name. The name is "" in a file that names no environments.


def own_folders(lock: Lock) -> list[DirectPackage]:
    """Return the packages in local folders, whose content the lock does not cover. A fork of DeepSpeed is none."""
    return [package for package in lock.direct if package.path and not package.sha256 and package.name != "deepspeed"]


def editable_paths(lock: Lock) -> list[str]:
    """Return the project's folders that are installed in place, relative to the lock."""
    return [package.path for package in own_folders(lock) if package.editable]


def is_private(source: str) -> bool:
    """Return whether an index or a channel is the user's own choice, and none that dsenv picks for a stack."""
    return source not in (PYPI, "conda-forge") and not source.startswith(
        (f"{PYTORCH}/", f"{RELEASES}/", "nvidia/label/")
    )


def python_of(lock: Lock) -> Version:
    """Return the Python that the lock's markers were judged for."""
    return newest_allowed(Version(lock.stack.python), lock.request.python)


def locked_versions(lock: Lock) -> dict[str, str]:
    """Return each Python package's version. torch's is the stack's, which has the variant."""
    return {package.name: package.version for package in lock.python_packages} | {"torch": lock.stack.torch}


def versions_with_python(lock: Lock) -> dict[str, str]:
    """Return the version of everything that an added requirement can limit."""
    return locked_versions(lock) | {"python": lock.stack.python}


def planned_builds(lock: Lock) -> list[PlannedBuild]:
    """Return the prebuilt extensions, and the packages that have something to compile."""
    versions = locked_versions(lock)
    builds = [PlannedBuild(file.name, file.release, prebuilt=file.file) for file in lock.pypi if file.is_prebuilt]
    for recipe in lock.recipes:
        if recipe.minutes:
            builds.append(
                PlannedBuild(recipe.package, versions[recipe.package], archs=recipe.archs, minutes=recipe.minutes)
            )
    return sorted(builds, key=lambda build: build.package)
