"""One run of uv's resolver: the project that it is given, and what its output means."""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

import tomli_w
from packaging.pylock import Package, Pylock, PylockValidationError
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.errors import DsenvError, NoFitError, SurroundingsError
from dsenv.fetch import query_cache
from dsenv.fetch.git import GitUrl, git_variables
from dsenv.fetch.http import NETWORK_HINT
from dsenv.fetch.index import require_there
from dsenv.fetch.login_pages import ACCESS_DENIED, LOGIN_HINT
from dsenv.fetch.logins import with_known_login
from dsenv.fetch.site import Site
from dsenv.fetch.urls import below, local_path, without_credentials
from dsenv.fetch.uv import passing_cache_dir, run_uv_online, uv_identity
from dsenv.lock.model import is_private
from dsenv.masking import holds_token, redact
from dsenv.model.cutoff import parse_cutoff
from dsenv.model.integrity import ALL
from dsenv.model.machine import Target
from dsenv.model.request import PYPI, PYTORCH, Request
from dsenv.model.requirements import latest_patch, parse_requirement
from dsenv.model.wheel_tags import uv_platform
from dsenv.util import process
from dsenv.util.log import log
from dsenv.util.text import bullet_list, parse_toml

PYPI_CONFLICT = "pypi-conflict"
NO_METADATA = "no-metadata"
CONFLICT_HEADLINE = "The PyPI packages cannot be resolved together:"
_MOST_SENTENCES = 4
_MOST_WORDS = 50
Output = Literal["pylock.toml", "requirements.txt"]
_BUILD_FAILED = re.compile(r"Failed to (?:download and )?build `([\w.-]+)(?:==([^`]+)| @ ([^`]+))`")
_UNLISTED = re.compile(r"there is no version of|was not found in the package registry|only \S+ is available")
_UNAVAILABLE = (
    r"([\w.-]+) was not found in the (?:package registry|provided)",
    r"there (?:are no versions|is no version) of ([\w.-]+)",
    r"Failed to download `([\w.-]+) @",
)
_YANKED = re.compile(r"(?m)^warning: `[\w.-]+==[^`]+` is yanked.*")
_DENIED = re.compile(r"40[13] (Unauth|Forb)")
_UNREACHABLE = re.compile(
    r"Failed to (fetch|download)|error sending request|Git operation failed|network was disabled|40[13] (Unauth|Forb)"
)


@dataclass(frozen=True)
class Query:
    """What uv is asked to resolve."""

    python: Version
    requirements: Sequence[str]
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # packages that must come from a certain index
    prefer: Mapping[str, str] = field(default_factory=dict)  # versions to keep where they fit
    only_wheels: Sequence[str] = ()
    metadata: Sequence[KnownMetadata] = ()  # outranks what the packages say


@dataclass(frozen=True)
class KnownMetadata:
    """A source package's requirements. uv is told them, so that it does not build the package to learn them."""

    name: str
    version: str
    requires: Sequence[str]
    requires_python: str = ""

    @cached_property
    def as_setting(self) -> str:
        """Its table in uv.toml. A run of uv gets over a hundred, and JSON's lists and strings are TOML's too."""
        extras = {extra for entry in self.requires for extra in re.findall(r"extra *== *['\"]([^'\"]+)", entry)}
        setting: dict[str, object] = {
            "name": self.name,
            "version": self.version,
            "requires-dist": list(self.requires),
            "provides-extras": sorted(extras),
        }
        if self.requires_python:
            setting["requires-python"] = self.requires_python
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in setting.items()]
        return "\n[[dependency-metadata]]\n" + "".join(lines)


@dataclass(frozen=True)
class FailedBuild:
    """A source package that uv tried to build. It has either a version, or an address."""

    name: str
    version: str
    address: str


@dataclass(frozen=True)
class UvCompile:
    site: Site
    target: Target
    request: Request
    extra_indexes: Sequence[str]  # the site's, which are searched after PyPI
    metadata: Sequence[KnownMetadata]

    def run(self, query: Query, output: Output, *, may_build: bool) -> tuple[process.Result, str]:
        """Return how uv ended, and the file that it wrote. Without `may_build`, no setup.py can run.

        The answer is trusted for as long as the indexes' pages are, unless the user's own sources have a part in it.
        """
        if self.site.integrity.no_index:
            query = replace(query, sources={})
        indexes = list(map(self._url, (*self._searched, *query.sources.values())))
        for address in (*indexes, *self.site.find_links):
            require_there(address)
        key = (uv_identity(), query, output, indexes, self.metadata, self._options(query))
        has_addresses = any(" @ " in text for text in query.requirements)
        has_own_sources = self.request.indexes or self.site.find_links
        if may_build or has_addresses or has_own_sources or any(map(local_path, indexes)):
            return self._run(query, output, may_build=may_build)
        if not self.site.refresh and (saved := query_cache.load(key, query_cache.TRUSTED_SECONDS)):
            log.debug("decided: take what uv answered to the same question a moment ago")
            return process.Result(saved["status"], "", saved["said"]), saved["text"]
        result, text = self._run(query, output, may_build=False)
        said = redact("\n".join(_YANKED.findall(result.stderr)) if result.ok else result.stderr)
        if result.ok or failed_build(result) or compile_error(result).code == PYPI_CONFLICT:
            query_cache.save(key, {"status": result.status, "said": said, "text": without_credentials(text)})
        return result, text

    def _run(self, query: Query, output: Output, *, may_build: bool) -> tuple[process.Result, str]:
        with tempfile.TemporaryDirectory(prefix="dsenv-") as name:
            folder = Path(name)
            self._write_project(folder, replace(query, requirements=list(map(self._spelt_for_uv, query.requirements))))
            options = self._options(query)
            if output == "requirements.txt":
                options += ["--annotation-style", "line"]
            elif query.prefer:
                _write_preferences(folder / output, query.prefer)
            if may_build:
                options += ["-p", sys.executable]
            else:
                options += ["-p", str(_python_without_backend(folder)), "--no-build-isolation"]
            command = ["pip", "compile", "pyproject.toml", "-c", "constraints.txt", "-o", output, "--no-header"]
            variables = self._variables(query)
            result = run_uv_online(*command, *options, env=variables, cwd=folder, config=folder / "uv.toml")
            text = (folder / output).read_text(encoding="utf-8") if result.ok else ""
            return result, _with_whole_paths(text, folder)

    def _variables(self, query: Query) -> dict[str, str]:
        addresses = [url for text in query.requirements if " @ " in text and (url := parse_requirement(text).url)]
        of_git = [GitUrl.parse(address).url for address in addresses if address.startswith("git+")]
        variables = self.site.environment() | git_variables(of_git)
        if holds_token(" ".join((*self.site.addresses, *addresses))):
            variables["UV_CACHE_DIR"] = str(passing_cache_dir())
        return variables

    def _spelt_for_uv(self, requirement: str) -> str:
        """uv would put a git password among git's arguments. Another address gets its stored login."""
        address = parse_requirement(requirement).url if " @ " in requirement else None
        if not address:
            return requirement
        spelt = without_credentials(address) if address.startswith("git+") else with_known_login(self.site, address)
        return requirement.replace(address, spelt)

    @property
    def _searched(self) -> list[str]:
        return [] if self.site.integrity.no_index else [*self.request.indexes, PYPI, *self.extra_indexes]

    def _url(self, index: str) -> str:
        return with_known_login(self.site, self.site.index(index))

    def _options(self, query: Query) -> list[str]:
        options = ["--python-version", latest_patch(query.python)]
        options += ["--python-platform", uv_platform(self.target.platform, self.target.glibc)]
        options += self._integrity_options(query)
        if query.overrides:
            options += ["--override", "overrides.txt"]
        if self.site.offline:
            options.append("--offline")
        elif self.site.refresh:
            options.append("--refresh")
        if self.request.exclude_newer:
            options += ["--exclude-newer", f"{parse_cutoff(self.request.exclude_newer):%FT%TZ}"]
            undated = [name for name, index in query.sources.items() if index.startswith(f"{PYTORCH}/")]
            options += [f"--exclude-newer-package={name}=false" for name in undated]
        return options

    def _integrity_options(self, query: Query) -> list[str]:
        """A local folder is the user's own code, and may always be built."""
        integrity = self.site.integrity
        only_wheels = {*query.only_wheels, *integrity.only_binary}
        no_wheels = set(integrity.no_binary) - set(query.only_wheels)
        if ALL in only_wheels:
            addresses = {need.name: local_path(need.url or "") for need in map(parse_requirement, query.requirements)}
            no_wheels |= {name for name, path in addresses.items() if path and path.is_dir()}
        options = [f"--only-binary={name}" for name in sorted(only_wheels)]
        options += [f"--no-binary={name}" for name in sorted(no_wheels)]
        options += [f"--exclude-newer-package={entry}" for entry in integrity.exclude_newer_package]
        options += [f"--prerelease={integrity.prerelease}"] if integrity.prerelease else []
        return [*options, "--no-index"] if integrity.no_index else options

    def _write_project(self, folder: Path, query: Query) -> None:
        uv_names = {index: f"index-{number}" for number, index in enumerate(sorted(set(query.sources.values())))}
        uv_table = {
            "sources": {package: {"index": uv_names[index]} for package, index in query.sources.items()},
            "index": [self._index(index) | {"name": name, "explicit": True} for index, name in uv_names.items()],
        }
        project = {"name": "your-request", "version": "0", "dependencies": list(query.requirements)}
        searched = [self._index(name) for name in self._searched]
        if searched:
            searched[-1]["default"] = True
        # uv forgets an overridden package's own index. So its page there is searched first, as an index.
        for name in sorted({parse_requirement(text).name for text in query.overrides} & query.sources.keys()):
            searched.insert(0, {"url": below(self._url(query.sources[name]), f"{name}/"), "format": "flat"})
        metadata = {(known.name, known.version): known for known in (*self.metadata, *query.metadata)}
        find_links = [with_known_login(self.site, address) for address in self.site.find_links]
        settings = tomli_w.dumps({"index": searched, "find-links": find_links})
        files = {
            "pyproject.toml": tomli_w.dumps({"project": project, "tool": {"uv": uv_table}}),
            "uv.toml": settings + "".join(known.as_setting for known in metadata.values()),
            "overrides.txt": "".join(f"{line}\n" for line in _overrides(query)),
            "constraints.txt": "".join(f"{line}\n" for line in query.constraints),
        }
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")

    def _index(self, name: str) -> dict[str, object]:
        """Return uv's settings for an index. They set the caching, as many mirrors allow none at all."""
        if self.site.refresh:  # uv's --refresh does not reach an index that has cache-control
            return {"url": self._url(name)}
        recent = f"max-age={query_cache.TRUSTED_SECONDS}"
        pages = "max-age=0" if is_private(name) else recent  # dsenv, too, reads such a page anew
        files = "max-age=365000000, immutable" if name == PYPI else recent  # a private index may replace a file
        return {"url": self._url(name), "cache-control": {"api": pages, "files": files}}


def _overrides(query: Query) -> list[str]:
    """Return the overrides for uv. Each takes in the query's own pin, extras and address, which it would replace."""
    overrides = []
    for override in map(parse_requirement, query.overrides):
        for own in (need for need in map(parse_requirement, query.requirements) if need.name == override.name):
            override.extras |= own.extras
            override.specifier &= own.specifier
            override.url = override.url or own.url
        if override.url:
            override.specifier = SpecifierSet()
        overrides.append(str(override))
    return overrides


def _with_whole_paths(answer: str, folder: Path) -> str:
    """uv writes the path of a package that another names by a relative path, from the folder that it ran in."""
    return re.sub(
        r'\bpath = "(\.\./[^"]*)"', lambda found: f'path = "{os.path.normpath(folder.resolve() / found[1])}"', answer
    )


def _write_preferences(path: Path, versions: Mapping[str, str]) -> None:
    """uv keeps the versions that it finds in its output file."""
    packages = [Package(name=canonicalize_name(name), version=Version(version)) for name, version in versions.items()]
    pylock = Pylock(lock_version=Version("1.0"), created_by="dsenv", packages=packages)
    path.write_text(tomli_w.dumps(pylock.to_dict()), encoding="utf-8")


def _python_without_backend(folder: Path) -> Path:
    """Make a Python that runs no build backend, not even a package's own. uv only looks at it in isolated mode."""
    import venv

    venv.create(folder / "bare", symlinks=True)
    [site_packages] = folder.glob("bare/lib/*/site-packages")
    (site_packages / "no-build.pth").write_text("import os, sys; sys.flags.isolated or os._exit(1)\n")
    return folder / "bare/bin/python"


def read_pylock(text: str) -> Sequence[Package]:
    """Return the packages in uv's answer."""
    head, *entries = re.split(r"(?m)^(?=\[\[packages\]\]$)", text)
    return [package for entry in entries for package in _read_entry(head + entry.rstrip())]


@lru_cache(maxsize=4096)  # most packages are the same from one answer to the next
def _read_entry(text: str) -> Sequence[Package]:
    data = parse_toml(text, "uv's answer", "uv-failed")
    for entry in data["packages"]:
        if "sdist" in entry:  # uv still takes old endings such as .tar.bz2, which the standard forbids
            entry["sdist"]["name"] = f"{entry['name']}-{entry['version']}.tar.gz"
    try:
        return Pylock.from_dict(data).packages
    except PylockValidationError as error:
        raise SurroundingsError("uv-failed", f"uv's answer is not a valid pylock.toml: {error}.") from error


def failed_build(result: process.Result) -> FailedBuild | None:
    """Return the source package whose build stopped uv, unless the cause was the network."""
    found = _BUILD_FAILED.search(result.stderr)
    if not found or _UNREACHABLE.search(result.stderr.replace(found[0], "")):
        return None
    return FailedBuild(found[1], found[2] or "", found[3] or "")


def yanked_releases(result: process.Result) -> dict[tuple[str, str], str]:
    """Return what uv says of each yanked release in its answer, by name and version."""
    found = re.findall(r"(?m)^warning: `([\w.-]+)==([^`]+)` is yanked(.*)", result.stderr)
    return {(name, version): reason.rstrip(".") for name, version, reason in found}


def mentions(result: process.Result, package: str) -> bool:
    return package in re.findall(r"[a-z0-9][\w-]*", result.stderr)


def unavailable_package(result: process.Result) -> str:
    """Return a package of which uv got no file at all, unless a server was slow or down. Return "" if there is none."""
    said = " ".join(result.stderr.split())
    if _DENIED.search(said) or not re.search(r"timed out|error sending request|Git operation", said):
        for pattern in _UNAVAILABLE:
            if found := re.search(pattern, said):
                return found[1]
    return "pip" if _DENIED.search(said) else ""


def compile_error(result: process.Result) -> DsenvError:
    """Return the error for a run of uv that failed. All of uv's output decides which error that is."""
    said = re.sub(r"(?m)^warning: .*\n", "", result.output + "\n")
    said = re.sub(r"your-request(==0)? depends on", "you require", said).strip()
    ending = "\n".join(said.splitlines()[-40:])
    if _DENIED.search(said):
        return SurroundingsError(ACCESS_DENIED, f"uv was refused by a package index:\n{ending}", LOGIN_HINT)
    if _UNREACHABLE.search(_BUILD_FAILED.sub("", said)):
        return SurroundingsError("network", f"uv could not read a package index:\n{ending}", NETWORK_HINT)
    if "No solution found" in said:
        hint = "For a release that is only minutes old, pass --refresh." if _UNLISTED.search(said) else ""
        if minors := re.findall(r"manylinux_2_(\d+)", said.partition("Wheels are available")[2]):
            hint = f"If your machines have glibc 2.{min(map(int, minors))} or newer, say so with --glibc."
        return NoFitError(PYPI_CONFLICT, CONFLICT_HEADLINE + bullet_list(_short_explanation(said)), hint)
    if failed := _BUILD_FAILED.search(said):
        message = f"{failed[1]} has no wheel, and its setup.py fails to give its requirements:\n{ending}"
        return NoFitError(NO_METADATA, message)
    return SurroundingsError("uv-failed", f"uv failed:\n{ending}")


def _short_explanation(said: str) -> list[str]:
    """Return the sentences of uv's explanation. Of a long chain, only the first and the last ones are kept."""
    chain, *hints = re.split(r"\n\s*hint: ", said.partition("No solution found")[2].partition("\n")[2])
    chain = " ".join(chain.split()).removeprefix("cause: ")
    sentences = re.split(r"(?<=\.) (?=And because|Because)", chain)
    if len(sentences) > _MOST_SENTENCES:
        sentences = [sentences[0], "...", *sentences[-2:]]
    sentences += [hint for hint in hints if hint.startswith("Wheels are available")][:1]
    return [_without_middle(" ".join(sentence.split())) for sentence in sentences]


def _without_middle(sentence: str) -> str:
    """Shorten a long sentence between two words. Its middle is usually a list of versions."""
    words = sentence.split()
    if len(words) <= _MOST_WORDS:
        return sentence
    return " ".join([*words[: _MOST_WORDS // 2], "...", *words[-_MOST_WORDS // 2 :]])
