"""One run of uv's resolver, and the project that it is given."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tomli_w
from packaging.pylock import Package, Pylock
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.fetch import query_cache
from dsenv.fetch.git import GitUrl, git_variables
from dsenv.fetch.http.logins import with_known_login
from dsenv.fetch.index import require_there
from dsenv.fetch.site import Site
from dsenv.fetch.urls import below, local_path, without_credentials
from dsenv.fetch.uv import passing_cache_dir, run_uv_online
from dsenv.lock.model import is_private
from dsenv.masking import holds_token
from dsenv.model.cutoff import parse_cutoff
from dsenv.model.integrity import ALL
from dsenv.model.machine import Target
from dsenv.model.request import PYPI, PYTORCH, Request
from dsenv.model.requirements import latest_patch, parse_requirement
from dsenv.model.wheel_tags import uv_platform
from dsenv.resolve.uv.guards import LAST, guard_names, with_last_behind_guard, write_guards
from dsenv.resolve.uv.query import KnownMetadata, Query
from dsenv.util import process

Output = Literal["pylock.toml", "requirements.txt"]


@dataclass(frozen=True)
class UvCompile:
    site: Site
    target: Target
    request: Request
    extra_indexes: Sequence[str]  # the site's, which are searched after PyPI
    metadata: Sequence[KnownMetadata]

    def run(self, query: Query, output: Output, *, may_build: bool) -> tuple[process.ProcessResult, str]:
        """Return how uv ended, and the file that it wrote. Without `may_build`, no setup.py can run."""
        if self.site.integrity.no_index:
            query = replace(query, sources={})
        indexes = list(map(self._url, (*self._searched, *query.sources.values())))
        for address in (*indexes, *self.site.find_links):
            require_there(address)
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
        only_wheels = {*query.only_wheels, *integrity.only_binary, *guard_names(query), LAST}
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
        overrides = write_guards(folder / "guards", query)
        direct = with_last_behind_guard(folder / "guards", query)
        project = {"name": "your-request", "version": "0", "dependencies": direct}
        searched = [self._index(name) for name in self._searched]
        if searched:
            searched[-1]["default"] = True
        # uv forgets an overridden package's own index. So its page there is searched first, as an index.
        for name in sorted({parse_requirement(text).name for text in query.overrides} & query.sources.keys()):
            searched.insert(0, {"url": below(self._url(query.sources[name]), f"{name}/"), "format": "flat"})
        metadata = {(known.name, known.version): known for known in (*self.metadata, *query.metadata)}
        find_links = [with_known_login(self.site, address) for address in self.site.find_links]
        if searched:  # uv asks no index after the first that has a package
            searched.insert(0, {"url": str(folder / "guards"), "format": "flat"})
        else:
            find_links.append(str(folder / "guards"))
        settings = tomli_w.dumps({"index": searched, "find-links": find_links, "override-dependencies": overrides})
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
        for own in map(parse_requirement, query.requirements):
            if own.name == override.name:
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
