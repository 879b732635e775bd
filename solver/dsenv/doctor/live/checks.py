"""Examine a live environment, changing nothing. Tiny real builds go through the same signatures as a pasted log."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from dsenv.doctor.evidence import Case, explained
from dsenv.doctor.live.environment import LOOK, Installed, answer_of
from dsenv.install.drift import matches_record
from dsenv.model.finding import Finding, Severity
from dsenv.model.machine import Target
from dsenv.smoke.runner import scratch_folder
from dsenv.util import process
from dsenv.util.first_error import first_error
from dsenv.util.progress import Progress

IMPORT_SECONDS = 180
_IDLE_SECONDS = 600  # no single file takes this long to compile
# What any torch extension asks of libstdc++.
_LIBRARY = """
#include <Python.h>
#include <exception>
#include <iostream>
#include <vector>
void use(std::size_t n) {
    std::vector<long> v(n);
    v.push_back(1);
    std::cout << v[0] << bool(std::current_exception());
}
"""
_KERNEL = "#include <cmath>\n#include <functional>\n__global__ void kernel() {}\n"
_HEADERS = "".join(f"#include <{name}.h>\n" for name in ("cuda_runtime_api", "cublas_v2", "cusparse", "cusolverDn"))


@dataclass
class Examination:
    env: Installed
    target: Target | None  # None if no GPU is here or named
    case: Case
    progress: Progress

    def run(self) -> None:
        self._read_packages()
        if not self.env.torch_build[0]:
            self._note(
                "not-installed", "warning", f"{self.env.python} has no torch.", "Name the right Python with --python."
            )
            return
        with scratch_folder() as self.scratch:
            self._check_files()
            self._check_cache()
            with self.progress.step("Trying the compilers"):
                library = self._check_gxx()
                if self.env.torch_build[1] != "none":
                    self._check_toolkit()
            with self.progress.step("Importing torch and DeepSpeed"):
                self._check_imports(library)

    def _observe(self, code: str, evidence: str, severity: Severity = "error") -> None:
        self.case.observed.append(explained(code, severity, [evidence]))

    def _note(self, code: str, severity: Severity, message: str, fix: str = "", evidence: str = "") -> None:
        self.case.observed.append(Finding(code, severity, message, evidence, fix))

    def _run(self, *command: str | Path, timeout: float = 120) -> process.Result:
        own = {"TRITON_CACHE_DIR": str(self.scratch), "TORCH_EXTENSIONS_DIR": str(self.scratch), "LC_ALL": "C"}
        return process.run(command, env=self.env.environ | own, cwd=self.scratch, timeout=timeout, merge=True)

    def _try(self, what: str, *command: str | Path, timeout: float = 120) -> process.Result:
        """A failure that no signature knows is still a finding."""
        result = self._run(*command, timeout=timeout)
        if not result.ok:
            output = f"{result.stdout}{result.stderr}\n{result.why_it_failed()}"
            self.case.read_text(output, facts=False)
            self.case.unexplained.append(
                Finding("failed", "error", f"{what} fails.", first_error(output) or result.why_it_failed(), "")
            )
        return result

    def _read_packages(self) -> None:
        facts, (torch, cuda) = self.case.facts, self.env.torch_build
        facts.state("python", self.env.version, f"Python {self.env.version} at {self.env.python}")
        if torch:
            facts.state("torch_cuda", cuda, f"torch {torch} is built with CUDA {cuda}")
            facts.state("torch", torch, f"torch {torch} is built with CUDA {cuda}")
        for name, package in self.env.packages.items():
            if name in ("deepspeed", "numpy", "pydantic", "setuptools"):
                facts.package(name, package.version, f"{name} {package.version} is installed")
        if foreign := self.env.folder("op_builder"):
            facts.state("colossalai", "0", f"{foreign} is importable as op_builder")
        if self.target:
            facts.machines(self.target)

    def _check_files(self) -> None:
        if not self.env.which("ninja"):
            beside = self.env.python.with_name("ninja")
            self._observe(
                "ninja-missing", f"{beside} exists, but is not on PATH" if beside.exists() else "no ninja on PATH"
            )
        torch = self.env.folder("torch")
        script = torch / "utils/cpp_extension.py" if torch else None
        if not script or not script.is_file():
            return
        if edit := re.search(
            r"^\s*command = \[['\"]ninja['\"], *['\"]--v(ersion)?['\"]\]", script.read_text(), re.MULTILINE
        ):
            self._observe("build-skipped", f"{script}: {edit[0].strip()}")
        elif "torch" in self.env.packages and _differs_from_record(self.env, script):
            self._note(
                "torch-edited", "warning", "torch's cpp_extension.py was edited.", "Reinstall torch.", str(script)
            )

    def _check_cache(self) -> None:
        environ, cuda = self.env.environ, self.env.torch_build[1]
        default = Path(environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
        key = f"py{self.env.version.replace('.', '')}_{'cpu' if cuda == 'none' else 'cu' + cuda.replace('.', '')}"
        root = Path(environ.get("TORCH_EXTENSIONS_DIR") or default / key)
        # From 2.14 torch holds a kernel lock on the file, and dsenv's environments take a leftover one over.
        harmless = (self.case.facts.version("torch") or Version("0")) >= Version("2.14") or "DSENV_PREFIX" in environ
        for lock in () if harmless else root.glob("*/lock"):
            idle = time.time() - max(path.stat().st_mtime for path in lock.parent.iterdir())
            if not _is_open(lock):  # here, that is: another node may still be building
                evidence = (
                    f"{lock} is held by no process here, and nothing beside it changed for {idle / 60:.0f} minutes"
                )
                self._observe("stale-build-lock", evidence, "error" if idle > _IDLE_SECONDS else "warning")
        torch = self.env.folder("torch")
        for recipe in root.glob("*/build.ninja"):
            used = re.search(r"(/\S+/torch)/include", recipe.read_text(errors="replace"))
            if used and torch and Path(used[1]).resolve() != torch.resolve():
                self._observe("stale-extension-cache", f"{recipe.parent} was built against {used[1]}", "warning")

    def _check_gxx(self) -> Path | None:
        """Return a small library that it built."""
        gxx = self.env.environ.get("CXX", "c++").split() or ["c++"]
        if not self.env.which(gxx[0]):
            self._observe("cxx-missing", f"{gxx[0]} is not on PATH")
            return None
        said = self._run(*gxx, "--version").stdout
        if "Free Software Foundation" in said:
            version = self._run(*gxx, "-dumpversion").stdout.strip()
            self.case.facts.state("gxx", version.partition(".")[0], f"g++ {version} at {self.env.which(gxx[0])}")
        (self.scratch / "library.cpp").write_text(_LIBRARY)
        built = self._try(
            "The C++ compiler",
            *gxx,
            "-shared",
            "-fPIC",
            "-isystem",
            self.env.include,
            "library.cpp",
            "-o",
            "library.so",
        )
        return self.scratch / "library.so" if built.ok else None

    def _cuda_home(self) -> Path | None:
        """In torch's order."""
        variable = next((name for name in ("CUDA_HOME", "CUDA_PATH") if self.env.environ.get(name)), None)
        on_path = self.env.which("nvcc")
        home = Path(self.env.environ[variable]) if variable else Path(on_path or "/usr/local/cuda/bin/nvcc").parents[1]
        if os.access(home / "bin/nvcc", os.X_OK):
            return home
        misplaced = variable and (
            not home.is_dir() or (home / "nvcc").exists() or (on_path and home != self.env.prefix)
        )
        evidence = (
            f"{variable}={home} holds no bin/nvcc" if variable else "CUDA_HOME is not set, and there is no nvcc on PATH"
        )
        self._observe(
            "cuda-home-wrong" if misplaced else "nvcc-missing", evidence, "error" if self.case.facts.gpus else "warning"
        )
        return None

    def _check_toolkit(self) -> None:
        facts = self.case.facts
        if not (home := self._cuda_home()):
            return
        if release := re.search(r"release (\d+\.\d+)", self._run(home / "bin/nvcc", "--version").stdout):
            facts.state("nvcc", release[1], f"nvcc {release[1]} at {home}/bin/nvcc")
        if not facts.gpus:
            self._note(
                "no-gpu",
                "note",
                "This machine has no GPU, so nothing was checked against one.",
                "Name the target with --gpu.",
            )
        (self.scratch / "kernel.cu").write_text(_KERNEL)
        (self.scratch / "headers.cpp").write_text(_HEADERS)
        host = ["-ccbin", self.env.environ["CC"]] if self.env.environ.get("CC") else []
        archs = [f"-gencode=arch=compute_{cc.major}{cc.minor},code=sm_{cc.major}{cc.minor}" for cc in facts.gpus]
        self._try("nvcc", home / "bin/nvcc", *host, *archs, "-std=c++17", "-c", "kernel.cu")
        gxx = self.env.environ.get("CXX", "c++").split() or ["c++"]
        if not self.env.which(gxx[0]):
            return
        folders = [home / "include", *filter(None, [self.env.environ.get("CUDA_INC_PATH")])]
        self._try(
            "Finding CUDA's headers",
            *gxx,
            *(f"-I{folder}" for folder in folders),
            "-E",
            "headers.cpp",
            "-o",
            os.devnull,
        )
        # From 0.20, cpu_adam no longer links cuRAND.
        curand = ["-lcurand"] if (facts.version("deepspeed") or Version("0")) < Version("0.20") else []
        lib = home / ("lib64" if (home / "lib64").exists() else "lib")
        self._try(
            "Linking CUDA's libraries",
            *gxx,
            "-shared",
            "-x",
            "c++",
            os.devnull,
            f"-L{lib}",
            "-lcudart",
            *curand,
            "-o",
            "linked.so",
        )

    def _check_imports(self, library: Path | None) -> None:
        python = (self.env.python, "-B")
        result = self._try("Importing torch", *python, LOOK, "torch", *filter(None, [library]), timeout=IMPORT_SECONDS)
        loaded = [Path(path) for path in answer_of(result).get("libraries", ())]
        for path in loaded:
            if "libstdc++" in path.name:
                self.case.facts.state("libstdc++", path.name, f"libstdc++ is loaded from {path}")
            own = [
                copy
                for entry in self.env.path
                for copy in Path(entry).glob(f"nvidia/*/lib/{path.name.partition('.so')[0]}.so*")
            ]
            if own and path.resolve() not in [copy.resolve() for copy in own]:
                self._observe("cuda-lib-shadowed", f"{path} is loaded in place of {own[0]}", "warning")
        if "deepspeed" not in self.env.packages:
            self._note("not-installed", "warning", f"{self.env.python} has no DeepSpeed.")
        elif result.ok:
            self._try("Importing DeepSpeed", *python, "-c", "import deepspeed", timeout=IMPORT_SECONDS)


def _differs_from_record(env: Installed, script: Path) -> bool:
    recorded = re.search(
        r"^torch/utils/cpp_extension\.py,sha256=([\w-]+)", env.packages["torch"].read_text("RECORD") or "", re.MULTILINE
    )
    return not matches_record(script, [recorded[1]]) if recorded else False


def _is_open(path: Path) -> bool:
    for descriptor in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            if os.readlink(descriptor) == str(path):
                return True
        except OSError:
            continue
    return False
