"""Link a DeepSpeed op from the object files of a smoke build that compiled exactly the same, instead of compiling.

A copy lives in the environment as `_dsenv_op_reuse`, around torch's call of ninja. Objects are kept, not the library,
because the linker writes the environment's path into that.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import re
import shutil
import subprocess
from typing import Any, Callable

hook = __import__("_dsenv_hook")

# The smoke build sets these. Only it keeps objects, because dsenv has just checked the environment's files.
reuse = os.environ.get("DSENV_REUSE_OPS") != "0"
keep = False
reused: set[str] = set()  # build folders in which nothing was compiled

_VARIABLES = (
    "CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH COMPILER_PATH GCC_EXEC_PREFIX NVCC_APPEND_FLAGS NVCC_PREPEND_FLAGS"
)


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except OSError:
        return b""


def _digest(path: str) -> str:
    return hashlib.sha256(_content(path)).hexdigest()


def _key(recipe: str) -> str:
    """Stands for all that the objects depend on. "" unless this is one of DeepSpeed's ops, built by our compiler."""
    site, settings = os.path.realpath(hook.SITE_PACKAGES), hook.fixed_settings()
    tree = f"{site}/deepspeed/ops/csrc"
    sources = [os.path.realpath(path) for path in re.findall(r"(?m)^build \S+\.o: \w*compile (.+)", recipe)]
    if (
        not sources
        or not all(path.startswith(f"{tree}/") for path in sources)
        or f"cxx = {hook.PREFIX}/bin/" not in recipe
    ):
        return ""
    parts = [recipe, settings["toolchain"], hook.cpu_key() if "=native" in recipe else ""]
    parts += [os.environ.get(name, "") for name in _VARIABLES.split()]
    # What was installed by hand since, and a site's own toolkit.
    parts += sorted(name for name in os.listdir(site) if re.match(r"(torch-|nvidia|cuda).*\.dist-info", name))
    parts += sorted(name for name in os.listdir(f"{hook.PREFIX}/conda-meta") if name.endswith(".json"))
    for program in re.findall(r"(?m)^nvcc = (.+)", recipe):
        parts.append(f"{os.path.getsize(program)}" if os.path.exists(program) else "")
    parts += [
        f"{path} {_digest(path)}"
        for path in sorted(glob.glob(f"{tree}/**/*.[ch]*", recursive=True))
        if not path.endswith(".pyc")
    ]
    text = "\n".join(parts).replace(hook.SITE_PACKAGES, site).replace(hook.PREFIX, "PREFIX")
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()


def _remove(folder: str, *names: str) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            os.remove(f"{folder}/{name}")


def _link(folder: str, kept: str, objects: list[str]) -> bool:
    """A kept file's name begins with its sha256. One that is damaged, or will not link, is compiled again."""
    for name in objects:
        intact = [path for path in glob.glob(f"{kept}/*-{name}") if f"{kept}/{_digest(path)}-{name}" == path]
        if not intact:
            return False
        shutil.copyfile(intact[0], f"{folder}/{name}")
    commands = subprocess.run(["ninja", "-t", "commands"], cwd=folder, capture_output=True).stdout.splitlines()
    return bool(commands) and not subprocess.run(commands[-1], shell=True, cwd=folder, capture_output=True).returncode


def _keep(folder: str, kept: str, objects: list[str]) -> None:
    with contextlib.suppress(OSError):  # the environment may be read-only
        shutil.rmtree(kept, ignore_errors=True)
        os.makedirs(kept)
        for name in objects:
            shutil.copyfile(f"{folder}/{name}", f"{kept}/{_digest(f'{folder}/{name}')}-{name}")


def around(run_ninja: Callable[..., None]) -> Callable[..., None]:
    def run(build_directory: str, *arguments: Any, **options: Any) -> None:
        """torch holds the folder's lock meanwhile."""
        folder, recipe = build_directory, os.fsdecode(_content(f"{build_directory}/build.ninja"))
        link = re.search(r"(?m)^build (\S+\.so): link (.+)", recipe)
        key = _key(recipe) if link and (reuse or keep) else ""
        if not link or not key:
            _remove(folder, "dsenv-key")
            return run_ninja(build_directory, *arguments, **options)
        library, objects, kept = link[1], link[2].split(), f"{hook.OWN}/ops/{key}"
        if reuse and _content(f"{folder}/dsenv-key") == f"{key} {_digest(f'{folder}/{library}')}".encode():
            reused.add(folder)
            return None
        # Without its log ninja compiles all anew. It does not see every change that the key does.
        _remove(folder, "dsenv-key", ".ninja_log", ".ninja_deps")
        if reuse and _link(folder, kept, objects):
            reused.add(folder)
        else:
            run_ninja(build_directory, *arguments, **options)
            if keep:
                _keep(folder, kept, objects)
        with open(f"{folder}/dsenv-key", "w") as stream:
            stream.write(f"{key} {_digest(f'{folder}/{library}')}")
        return None

    return run
