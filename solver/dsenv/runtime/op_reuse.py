"""Link a DeepSpeed op from the object files of a proof that compiled exactly the same, instead of compiling it.

A copy lives in the environment as `_dsenv_op_reuse`. A job gets one wrapper from it, around torch's call of ninja. The
objects are kept, and not the library, because the linker writes the environment's path into the library.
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

settings = __import__("_dsenv_settings")

_STAMP = "dsenv-key"  # in a build folder: the key and the hash of a library that a proof's objects went into
_COMPILER_VARIABLES = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "NVCC_APPEND_FLAGS",
    "NVCC_PREPEND_FLAGS",
)


def with_reuse(run_ninja: Callable[..., None]) -> Callable[..., None]:
    """Wrap torch's function that runs ninja, so that it is skipped where a proof's objects can be used."""

    def run(build_directory: str, *arguments: Any, **options: Any) -> None:
        if not OpBuild(build_directory).reuse():
            run_ninja(build_directory, *arguments, **options)

    run.__wrapped__ = run_ninja  # type: ignore[attr-defined]
    return run


class OpBuild:
    """A folder in which torch has just written a build.ninja. torch holds the folder's lock while this is in use."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        build_file = os.fsdecode(_read(f"{folder}/build.ninja"))
        link = re.search(r"(?m)^build (\S+\.so): link (.+)", build_file)
        self.library = f"{folder}/{link[1]}" if link else ""
        self.objects = link[2].split() if link else []
        self.key = _key(build_file) if link else ""
        self.kept_in = f"{settings.OWN}/ops/{self.key}"

    def reuse(self) -> bool:
        """Make the library from kept objects, unless it is made from them already. Return whether that worked."""
        stamp = _read(f"{self.folder}/{_STAMP}")
        if self.key and stamp == self._stamp():
            return True
        kept = self._kept_objects()
        if stamp or kept:
            self.reset()
        if not kept or not self._link(kept):
            return False
        self._write_stamp()
        return True

    def reset(self) -> None:
        """Make ninja compile everything anew. It does not see every change that the key does."""
        for name in (_STAMP, ".ninja_log", ".ninja_deps"):
            with contextlib.suppress(FileNotFoundError):
                os.remove(f"{self.folder}/{name}")

    def keep(self) -> None:
        """Keep the objects that ninja has just compiled.

        Only a proof does, as dsenv has then checked the sources.
        """
        if not self.key:
            return
        self._write_stamp()
        with contextlib.suppress(OSError):  # the environment may be read-only
            shutil.rmtree(self.kept_in, ignore_errors=True)
            os.makedirs(self.kept_in)
            for name in self.objects:
                path = f"{self.folder}/{name}"
                shutil.copyfile(path, f"{self.kept_in}/{_sha256(path)}-{name}")

    def _kept_objects(self) -> dict[str, str]:
        """Return the kept file for each object, or nothing unless all are intact.

        A file's name starts with its hash.
        """
        kept = {}
        if self.key:
            for name in self.objects:
                for path in glob.glob(f"{self.kept_in}/*-{name}"):
                    if os.path.basename(path) == f"{_sha256(path)}-{name}":
                        kept[name] = path
        return kept if len(kept) == len(self.objects) else {}

    def _link(self, kept: dict[str, str]) -> bool:
        """Run the build file's own link command on the kept objects."""
        for name, path in kept.items():
            shutil.copyfile(path, f"{self.folder}/{name}")
        options: dict[str, Any] = {"cwd": self.folder, "env": dict(os.environ), "capture_output": True}
        commands = subprocess.run(["ninja", "-t", "commands"], **options).stdout.splitlines()
        return bool(commands) and subprocess.run(commands[-1], shell=True, **options).returncode == 0

    def _stamp(self) -> bytes:
        return f"{self.key} {_sha256(self.library)}".encode()

    def _write_stamp(self) -> None:
        with open(f"{self.folder}/{_STAMP}", "wb") as stream:
            stream.write(self._stamp())


def _key(build_file: str) -> str:
    """Return a hash of all that the objects depend on, or "" unless this is a DeepSpeed op built by our compiler."""
    site_packages = os.path.realpath(settings.SITE_PACKAGES)
    tree = f"{site_packages}/deepspeed/ops/csrc"
    sources = [os.path.realpath(path) for path in re.findall(r"(?m)^build \S+\.o: \w*compile (.+)", build_file)]
    is_deepspeeds = bool(sources) and all(path.startswith(f"{tree}/") for path in sources)
    if not is_deepspeeds or f"cxx = {settings.PREFIX}/bin/" not in build_file:
        return ""
    inputs = [build_file, settings.fixed_settings()["toolchain"]]
    if "=native" in build_file:
        inputs.append(settings.cpu_key())
    inputs += [os.environ.get(name, "") for name in _COMPILER_VARIABLES]
    # The lock's own files are in the toolchain setting. These show what was installed by hand, and a site's toolkit.
    inputs += sorted(name for name in os.listdir(site_packages) if re.match(r"(torch-|nvidia|cuda).*\.dist-info", name))
    records = sorted(os.listdir(f"{settings.PREFIX}/conda-meta"))
    inputs += [name for name in records if re.fullmatch(settings.TOOLCHAIN_PACKAGES, name.rsplit("-", 2)[0])]
    inputs += [f"{path} {_sha256(path)}" for path in _shadowing_headers(site_packages)]
    for nvcc in re.findall(r"(?m)^nvcc = (.+)", build_file):
        inputs.append(str(os.path.getsize(nvcc)) if os.path.exists(nvcc) else "")
    for path in sorted(glob.glob(f"{tree}/**/*.[ch]*", recursive=True)):
        if not path.endswith(".pyc"):
            inputs.append(f"{path} {_sha256(path)}")
    portable = "\n".join(inputs).replace(settings.SITE_PACKAGES, site_packages).replace(settings.PREFIX, "PREFIX")
    return hashlib.sha256(portable.encode("utf-8", "replace")).hexdigest()


def _shadowing_headers(site_packages: str) -> list[str]:
    """Return the headers of other conda packages that the compiler finds before torch's or its own, as pybind11's."""
    names = {"omp.h", *map(os.path.basename, glob.glob(f"{site_packages}/torch/include/*"))}
    paths = []
    for name in sorted(names):
        paths += glob.glob(f"{settings.PREFIX}/include/{name}")
        paths += sorted(glob.glob(f"{settings.PREFIX}/include/{name}/**/*.h*", recursive=True))
    return paths


def _read(path: str) -> bytes:
    """Return a file's content, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except OSError:
        return b""


def _sha256(path: str) -> str:
    return hashlib.sha256(_read(path)).hexdigest()
