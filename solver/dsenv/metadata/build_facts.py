"""Read what a source package's build would compile, download and look at. Nothing of it is run."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from dsenv.fetch import query_cache
from dsenv.metadata.source_files import list_files, read_files

_BUILD_FILES = re.compile(r"setup\.(py|cfg)|pyproject\.toml|CMakeLists\.txt|meson\.build|Makefile|build_tools/\w+\.py")
_COMPILES = re.compile(r"ext[_-]modules|Extension\(|cythonize|cffi_mod|build_ext|scikit.build|meson|maturin|[-_]rust")
_SOURCE_ENDING = re.compile(r".+\.(c|cc|cpp|cxx|cu|pyx|f90|rs)")
_NOT_BUILT = re.compile(r"(^|/)(tests?|examples?|docs?|bench\w*|demos?|third_?party|cutlass|composable_kernel)/")
_VARIABLE = re.compile(r"""(?:getenv\(|environ\.get\(|environ\[)\s*["'](\w+)["']""")
_SWITCH = re.compile(r"""["'](\w*(FORCE_BUILD|SKIP_CUDA_BUILD))["'][^=\n]*(?:==\s*["'](\w+)["'])?""")
_WHEEL_URL = re.compile(r"""["'](https?://[^"'\s]+/\{tag_name\}/\{wheel_name\})["']""")


@dataclass(frozen=True)
class BuildFacts:
    sources: dict[str, int]  # how many files of each ending it may compile
    switches: dict[str, str]  # the variables that make its setup.py compile, and not download
    wheel_url: str  # where its setup.py would download a wheel, with {tag_name} and {wheel_name} left open
    variables: list[str]  # that its build files read
    modules: list[str]  # that its setup.py imports
    is_for_this_cpu: bool  # it may compile with -march=native


def read_build_facts(path: Path, subdirectory: str = "", sha256: str = "") -> BuildFacts:
    """Read a source tree or an sdist. With the sdist's `sha256`, the result is kept for good."""
    if not sha256:
        return _read(path, subdirectory)
    key = ("build", sha256, subdirectory)
    return BuildFacts(**query_cache.cached(key, query_cache.FOREVER, lambda: asdict(_read(path, subdirectory))))


def _read(path: Path, subdirectory: str) -> BuildFacts:
    files = read_files(path, _BUILD_FILES, subdirectory)
    text = without_comments("\n".join(files.values()))
    setup_py = files.get("setup.py", "")
    wheel_url = _WHEEL_URL.search(setup_py)
    return BuildFacts(
        sources=_count_sources(list_files(path, subdirectory)) if _COMPILES.search(text) else {},
        switches=_switches(text),
        wheel_url=wheel_url[1] if wheel_url else "",
        variables=sorted(set(_VARIABLE.findall(text))),
        modules=sorted(set(re.findall(r"(?m)^[ \t]*(?:import|from) (\w+)", setup_py))),
        is_for_this_cpu=bool(re.search(r"=native\b|_NATIVE\b", re.sub(r".*offload-arch.*", "", text))),
    )


def without_comments(source: str) -> str:
    return re.sub(r"(?m)^\s*#.*", "", source)


def _count_sources(names: list[str]) -> dict[str, int]:
    matches = [_SOURCE_ENDING.fullmatch(name) for name in names if not _NOT_BUILT.search(name)]
    return dict(sorted(Counter(match[1] for match in matches if match).items()))


def _switches(text: str) -> dict[str, str]:
    """Most of them are on only for one exact word. Without a comparison, the value is read as a number."""
    switches: dict[str, str] = {}
    for name, kind, word in _SWITCH.findall(text):
        if kind == "FORCE_BUILD":
            switches.setdefault(name, word or "1")
        else:  # people set it to make setup.py download. In a forced build it would leave the kernels out.
            switches[name] = "0"
    return switches
