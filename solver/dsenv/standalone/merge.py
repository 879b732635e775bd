"""Compile cpu_adam's two source files as one, which takes little more than half the CPU time.

A copy lives in the environment as `_dsenv_merge`, around torch's call of ninja. Most of each file's time goes to
parsing torch's headers. The second includes all that the first does, so neither can hide a fault of the other.
"""

from __future__ import annotations

import re
import subprocess
import sys
from typing import Any, Callable

wanted = False  # only the smoke build of `create` sets it
merged: set[str] = set()  # build folders

_PAIR = re.compile(r"(?m)^(build cpu_adam\.o: compile) (.+)\n(build cpu_adam_impl\.o: compile) (.+)$")


def _build_merged(folder: str) -> bool:
    """The objects keep their names, so the link command, and reuse, stay as they are."""
    with open(f"{folder}/build.ninja", errors="surrogateescape") as stream:
        recipe = stream.read()
    pair = _PAIR.search(recipe)
    if not pair:
        return False
    files = {
        "merged.cpp": f'#include "{pair[2]}"\n#include "{pair[4]}"\n',
        "empty.cpp": "",
        "merged.ninja": recipe.replace(pair[0], f"{pair[1]} merged.cpp\n{pair[3]} empty.cpp"),
    }
    for name, text in files.items():
        with open(f"{folder}/{name}", "w", errors="surrogateescape") as stream:
            stream.write(text)
    ninja = subprocess.run(["ninja", "-v", "-f", "merged.ninja"], cwd=folder, capture_output=True)
    if ninja.returncode == 0:
        sys.stdout.write(ninja.stdout.decode("ascii", "backslashreplace"))
    return ninja.returncode == 0


def around(run_ninja: Callable[..., None]) -> Callable[..., None]:
    def run(build_directory: str, *arguments: Any, **options: Any) -> None:
        if wanted and _build_merged(build_directory):
            merged.add(build_directory)
        else:  # only DeepSpeed's own recipe can fail a build
            run_ninja(build_directory, *arguments, **options)

    return run
