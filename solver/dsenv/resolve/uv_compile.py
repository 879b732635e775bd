"""One run of uv's resolver: the project that it is given, and what its failure means."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from packaging.version import Version

from dsenv.errors import DsenvError, NoFitError, SurroundingsError
from dsenv.fetch import query_cache as answers
from dsenv.fetch.http import NETWORK_HINT
from dsenv.fetch.site import Site
from dsenv.fetch.uv import run_uv
from dsenv.model.machine import Target
from dsenv.model.request import PYPI, Request
from dsenv.model.requirements import latest_patch
from dsenv.resolve.wheel_tags import uv_platform
from dsenv.util import process

CONFLICT = "pypi-conflict"
NOT_BUILT = re.compile(r"Failed to (?:download and )?build `([\w.-]+)(?:==([^`]+)| @ ([^`]+))`")
_UNLISTED = re.compile(r"there is no version of|was not found in the package registry|only \S+ is available")
UNREACHABLE = re.compile(
    r"Failed to (fetch|download)|error sending request|Git operation failed|network was disabled|40[13] (Unauth|Forb)"
)


@dataclass(frozen=True)
class Query:
    python: Version
    requirements: Sequence[str]
    constraints: Sequence[str] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # packages that must come from a certain index
    prefer: Mapping[str, str] = field(default_factory=dict)  # versions to keep where they fit
    only_wheels: Sequence[str] = ()


@dataclass(frozen=True)
class Compiler:
    site: Site
    target: Target
    request: Request
    extras: Sequence[str]  # the site's extra indexes
    metadata: Sequence[Mapping[str, Any]]  # of source packages, which uv then need not build

    def run(self, query: Query, output: str, options: Sequence[str], may_build: bool) -> tuple[process.Result, str]:
        with tempfile.TemporaryDirectory(prefix="dsenv-") as name:
            folder = Path(name)
            self._write_project(folder, query)
            if query.prefer and output == "pylock.toml":
                kept = [{"name": name, "version": version} for name, version in query.prefer.items()]
                (folder / output).write_text(
                    tomli_w.dumps({"lock-version": "1.0", "created-by": "dsenv", "packages": kept})
                )
            result = run_uv(
                *("pip", "compile", "pyproject.toml", "-c", "constraints.txt", "-o", output, "--no-header", *options),
                *("--python-version", latest_patch(query.python)),
                *("--python-platform", uv_platform(self.target.platform, self.target.glibc)),
                *(("-p", sys.executable) if may_build else ("-p", _bare_python(folder), "--no-build-isolation")),
                *(f"--only-binary={name}" for name in query.only_wheels),
                *(("--offline",) if self.site.offline else ("--refresh",) if self.site.refresh else ()),
                *(("--exclude-newer", f"{day}T23:59:59Z") if (day := self.request.exclude_newer) else ()),
                cwd=folder,
                config=folder / "uv.toml",
                env=self.site.environment(),
            )
            return result, (folder / output).read_text(encoding="utf-8") if result.ok else ""

    def _write_project(self, folder: Path, query: Query) -> None:
        sources = query.sources
        explicit = {index: f"index-{number}" for number, index in enumerate(sorted(set(sources.values())))}
        project = {
            "project": {"name": "your-request", "version": "0", "dependencies": list(query.requirements)},
            "tool": {
                "uv": {
                    "sources": {name: {"index": explicit[index]} for name, index in sources.items()},
                    "index": [
                        self._uv_index(index) | {"name": key, "explicit": True} for index, key in explicit.items()
                    ],
                }
            },
        }
        *earlier, last = map(self._uv_index, (*self.request.indexes, PYPI, *self.extras))
        settings = {"index": [*earlier, last | {"default": True}], "dependency-metadata": self.metadata}
        (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
        (folder / "uv.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
        (folder / "constraints.txt").write_text("".join(f"{line}\n" for line in query.constraints), encoding="utf-8")

    def _uv_index(self, name: str) -> dict[str, Any]:
        """Many mirrors allow no caching at all. PyPI never changes a file, but a private index may."""
        if self.site.refresh:  # uv's --refresh does not reach an index that has these settings
            return {"url": self.site.index(name)}
        pages = f"max-age={answers.TRUSTED_SECONDS}"
        files = "max-age=365000000, immutable" if name == PYPI else pages
        return {"url": self.site.index(name), "cache-control": {"api": pages, "files": files}}


def _bare_python(folder: Path) -> Path:
    """A Python with no build backend, in which any attempt to run a setup.py fails at once."""
    import venv

    venv.create(folder / "bare", symlinks=True)
    return folder / "bare/bin/python"


def failure_of(result: process.Result) -> DsenvError:
    said = re.sub(
        r"(?m)^warning: .*\n|your-request(==0)? depends on",
        lambda found: "" if found[0].endswith("\n") else "you require",
        result.tail(40) + "\n",
    ).strip()
    if UNREACHABLE.search(NOT_BUILT.sub("", said)):
        return SurroundingsError("network", f"uv could not read a package index:\n{said}", NETWORK_HINT)
    if "No solution found" in said:
        hint = "For a release that is only minutes old, pass --refresh." if _UNLISTED.search(said) else ""
        return NoFitError(CONFLICT, f"The PyPI packages cannot be resolved together:\n{said}", hint)
    if failed := NOT_BUILT.search(said):
        return NoFitError(
            "no-metadata", f"{failed[1]} has no wheel, and its setup.py fails to give its requirements:\n{said}"
        )
    return SurroundingsError("uv-failed", f"uv failed:\n{said}")
