"""A toolchain in a folder of its own: its small lock, its packages, and the settings that point builds at it."""

from __future__ import annotations

import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from dsenv.context import Context
from dsenv.diagnose.live.environment import LiveEnvironment
from dsenv.fetch.conda_install import link_archives
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource, downloading, missing_files
from dsenv.install.toolkit.build_settings import RUNTIME
from dsenv.install.toolkit.cuda_links import link_all, link_cuda, write_nvcc_script
from dsenv.lock.model import CondaFile
from dsenv.model.machine import PLATFORMS
from dsenv.resolve.conda import CondaResolver
from dsenv.stack.model import Stack
from dsenv.stack.problem import Problem
from dsenv.stack.toolchain import compiler_specs, python_spec
from dsenv.util.files import PACKAGE, file_digest, text_digest

FORMAT = 1
_UNBUNDLED_HEADERS = ("pybind11", "fmt")
_RUNTIME = RUNTIME | {"_dsenv_attached.py": PACKAGE / "runtime/attached.py"}


def code_folder(place: Environment) -> Path:
    """The hook takes the third folder above its own for the toolchain."""
    return place.prefix / "dsenv/python/code"


def lock_file(place: Environment) -> Path:
    return place.prefix / "toolchain.lock"


@dataclass(frozen=True)
class Toolchain:
    environment: LiveEnvironment
    stack: Stack
    platform: str
    files: tuple[CondaFile, ...]

    @classmethod
    def solve(cls, context: Context, environment: LiveEnvironment, problem: Problem, stack: Stack) -> Toolchain:
        """Python itself is taken only for its headers, where the environment's has none."""
        specs = [*compiler_specs(problem.target, stack), "ninja"]
        if not Path(environment.include, "Python.h").exists():
            specs.append(python_spec(Version(stack.python)))
        resolver = CondaResolver(context.downloads, problem.target.platform)
        with context.progress.step("Solving the toolchain"):
            pins = resolver.resolve(problem, stack, environment.packages.keys(), base=specs)
        return cls(environment, stack, problem.target.platform, pins.files)

    @property
    def lock_text(self) -> str:
        stack = self.stack
        parts = {"torch": stack.torch, "deepspeed": stack.deepspeed, "python": stack.python, "cuda": stack.cuda}
        parts |= {"gxx": stack.gxx, "arch_list": " ".join(stack.arch_list)}
        lines = ["# The toolchain that `dsenv attach` installed here, and what it is for.", f"format: {FORMAT}"]
        lines += [f"{key}: {json.dumps(value)}" for key, value in parts.items()]
        lines += [
            "conda:",
            *(f"  {file.channel}/{file.subdir}/{file.file}: {file.sha256}" for file in self.files),
        ]
        return "\n".join(lines) + "\n"

    def is_in(self, place: Environment) -> bool:
        if not (place.is_installed and lock_file(place).is_file() and place.settings.is_file()):
            return False
        return (
            lock_file(place).read_text("utf-8") == self.lock_text
            and place.settings.read_text("utf-8") == self._settings()
        )

    def install(self, context: Context, place: Environment, loaded_libstdcxx: Path | None) -> None:
        """`loaded_libstdcxx` is the one that the environment's torch loads."""
        source, progress = PackageSource(context.downloads, Path()), context.progress
        with downloading(source, missing_files(source, self.files, progress), progress):
            pass
        place.start_installing()
        with progress.step("Installing the toolchain", len(self.files)) as advance:
            archives = [(source.path(file), context.site.channel(file.channel)) for file in self.files]
            link_archives(archives, place.prefix, place.prefix, advance)
        link_cuda(place, self._torch.parent, "")
        self._link_programs(place)
        self._link_headers(place)
        self._link_headers_of_condas_torch(place)
        ours = place.prefix / "lib/libstdc++.so.6"
        if ours.exists() and _release_of(ours) > _release_of(loaded_libstdcxx):  # an op needs that of its g++
            link_all(place, place.own / "runtime", [(ours.name, ours)])
        code_folder(place).mkdir(parents=True)
        for name, original in _RUNTIME.items():
            shutil.copyfile(original, code_folder(place) / name)
        place.extensions.mkdir()
        place.settings.write_text(self._settings(), encoding="utf-8")
        lock_file(place).write_text(self.lock_text, encoding="utf-8")
        place.set_state("installed")

    @property
    def _torch(self) -> Path:
        folder = self.environment.folder("torch")
        assert folder
        return folder

    def _settings(self) -> str:
        settings = {
            "identity": text_digest(self.lock_text),
            "runtime": text_digest(" ".join(map(file_digest, _RUNTIME.values()))),
            "triplet": f"{PLATFORMS[self.platform]}-conda-linux-gnu",
            "arch_list": ";".join(self.stack.arch_list),
            "cuda_home": "",
            "toolchain": text_digest(self.lock_text),
            "torch_checksum": zlib.crc32((self._torch / "version.py").read_bytes()),
            "torch_file": self._torch / "version.py",
        }
        return "".join(f"{key}={value}\n" for key, value in settings.items())

    def _link_programs(self, place: Environment) -> None:
        """`dsenv/bin` leads PATH, so it has only what must outrank the machine's own."""
        if self.stack.cuda:
            write_nvcc_script(place.own / "bin", place.prefix)
        link_all(place, place.own / "bin", [("ninja", place.prefix / "bin/ninja")])

    def _link_headers(self, place: Environment) -> None:
        """conda's g++ does not look in /usr/include, where Debian keeps a part of Python's headers."""
        include = Path(self.environment.include)
        own = list(place.prefix.glob(f"include/python{self.stack.python}*/*"))
        link_all(place, place.own / "include", [(path.name, path) for path in own])
        for part in () if own else include.parent.glob(f"*-linux-gnu/{include.name}"):
            link_all(place, place.own / "include" / part.parent.name, [(part.name, part)])

    def _link_headers_of_condas_torch(self, place: Environment) -> None:
        """conda-forge's torch leaves some headers to other packages, where only the environment's own g++ looks."""
        for name in _UNBUNDLED_HEADERS:
            headers = Path(self.environment.prefix, "include", name)
            if headers.is_dir() and not (self._torch / "include" / name).exists():
                link_all(place, place.own / "include", [(name, headers)])


def _release_of(library: Path | None) -> list[int]:
    """Return the numbers in the real name of a libstdc++, such as 6.0.33."""
    return [int(part) for part in library.resolve().name.split(".") if part.isdigit()] if library else []
