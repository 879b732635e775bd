"""Adjust the build file that torch writes for a package's setup.py, before ninja runs it.

`dsenv create` puts a copy beside a build's tools, as `_dsenv_source_build`. Jobs never load it. It changes which
architectures are compiled, and in which order the files are, and keeps each object file as soon as it is finished.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from typing import Any, Callable

PLAN = "DSENV_BUILD_PLAN"  # holds JSON: `archs`, `first_files_only` and `scratch`
OBJECTS = "DSENV_BUILD_OBJECTS"  # the folder that keeps the finished object files
RUNNING = "running.json"  # in that folder: the objects of ninja's present run
STOPPED = "dsenv: the first files have compiled"

_GENCODE = re.compile(r" '?(?:-gencode|--generate-code)[ =]'?arch=compute_(\d+)([af]?),code=(\S+)")
_EDGE = re.compile(r"(?m)^build (\S+\.o): (compile|cuda_compile) (\S+)$")
_COMPILE_COMMAND = re.compile(r"(?m)^(rule (?:cuda_)?compile\n(?:  .*\n)*?  command = .*)")
_KEPT = f'"$${OBJECTS}/$kept"'
_RESTORE_RULE = f"rule restore\n  command = cp {_KEPT} $out\n"
_EMBEDDED = (53, 62, 72, 87, 101)  # their code runs on no other GPU


def with_plan(run_ninja: Callable[..., None]) -> Callable[..., None]:
    """Wrap torch's function that runs ninja."""

    def run(build_directory: str, *arguments: Any, **options: Any) -> None:
        plan = json.loads(os.environ[PLAN])
        path = os.path.join(build_directory, "build.ninja")
        with open(path) as stream:
            text = for_archs(stream.read(), plan["archs"])
        with open(path, "w") as stream:
            stream.write(_with_kept_objects(text, plan))
        run_ninja(build_directory, *arguments, **options)
        if plan["first_files_only"]:
            sys.exit(STOPPED)

    return run


def for_archs(text: str, archs: list[str]) -> str:
    """Keep only the code that `archs` need, and give nvcc one thread. Flags that lack such code stay as they are."""
    offered = [(int(number), suffix) for number, suffix, code in _GENCODE.findall(text) if "sm_" in code]
    kept = [_best_code(offered, int(arch.replace(".", ""))) for arch in archs]
    if kept and all(kept):
        text = _GENCODE.sub(lambda flag: flag[0] if int(flag[1]) in kept else "", text)
    return re.sub(r"(?<= --threads[ =])\d+", "1", text)


def _best_code(offered: list[tuple[int, str]], gpu: int) -> int:
    """Return the newest of the offered sm_ numbers whose code runs on `gpu`, or 0."""
    runnable = []
    for number, suffix in offered:
        is_relative = number // 10 == gpu // 10 and number < gpu and suffix != "a" and number not in _EMBEDDED
        if number == gpu or is_relative:
            runnable.append(number)
    return max(runnable, default=0)


def _with_kept_objects(text: str, plan: dict[str, Any]) -> str:
    """Return the build file with each object kept or restored, and with one file of each language compiled first."""
    folder = os.environ[OBJECTS]
    flags = _EDGE.sub("", text)
    names = {edge[1]: _object_name(flags + edge[0], plan["scratch"]) for edge in _EDGE.finditer(text)}
    done = {output for output, name in names.items() if os.path.exists(f"{folder}/{name}")}
    first_of = {rule: output for output, rule, _ in reversed(_EDGE.findall(text))}
    first = list(first_of.values())

    def rewritten(edge: re.Match[str]) -> str:
        output = edge[1]
        statement = f"build {output}: restore" if output in done else edge[0]
        # A CUDA file takes minutes, and fails in its first seconds. So the other CUDA files need not wait for it.
        awaited = [entry for rule, entry in first_of.items() if "compile" in (rule, edge[2])]
        if awaited and output not in first:
            statement += " || " + " ".join(awaited)
        return f"{statement}\n  kept = {names[output]}"

    keep = f" && cp $out {_KEPT}.part && mv {_KEPT}.part {_KEPT}"
    text = _COMPILE_COMMAND.sub(lambda command: command[0] + keep, _EDGE.sub(rewritten, text))
    wanted = first if plan["first_files_only"] else list(names)
    _note_running(folder, [names[output] for output in wanted if output not in done], len(done))
    goal = f"\ndefault {' '.join(first)}\n" if plan["first_files_only"] and first else ""
    return _RESTORE_RULE + text + goal


def _object_name(description: str, scratch: str) -> str:
    """Return a name that is the same for the same file and flags in a later build, whose folders are others."""
    places = (os.getcwd(), scratch, os.path.realpath(sys.prefix))
    for place in sorted(places, key=len, reverse=True):
        description = description.replace(place, "")
    return hashlib.sha256(os.fsencode(description)).hexdigest()[:32] + ".o"


def _note_running(folder: str, waiting: list[str], earlier: int) -> None:
    with open(f"{folder}/{RUNNING}.part", "w") as stream:
        json.dump({"waiting": waiting, "earlier": earlier}, stream)
    os.replace(f"{folder}/{RUNNING}.part", f"{folder}/{RUNNING}")
