"""Find g++ and nvcc as torch would, and try them with tiny real builds."""

from __future__ import annotations

import os
import re
from pathlib import Path

from packaging.version import Version

from dsenv.diagnose.live.trial import Trial
from dsenv.model.finding import Finding, Severity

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


def check_gxx(trial: Trial) -> Path | None:
    """Build a small library against Python.h, and return it if that worked."""
    gxx = _gxx_command(trial)
    program = trial.environment.which(gxx[0])
    if not program:
        trial.observe("cxx-missing", f"{gxx[0]} is not on PATH")
        return None
    if "Free Software Foundation" in trial.run(*gxx, "--version").stdout:
        version = trial.run(*gxx, "-dumpversion").stdout.strip()
        found = f"{version} at {program}"
        trial.facts.state("gxx", version.partition(".")[0], f"g++ {found}", shown=found)
    (trial.scratch / "library.cpp").write_text(_LIBRARY)
    options = ["-shared", "-fPIC", "-isystem", trial.environment.include]
    result = trial.attempt("The C++ compiler", *gxx, *options, "library.cpp", "-o", "library.so")
    return trial.scratch / "library.so" if result.ok else None


def check_toolkit(trial: Trial) -> None:
    """Compile a kernel for the GPUs, find CUDA's headers, and link its libraries."""
    home = _find_cuda_home(trial)
    if home is None:
        return
    _check_nvcc(trial, home / "bin/nvcc")
    gxx = _gxx_command(trial)
    if trial.environment.which(gxx[0]):
        _check_headers(trial, gxx, home)
        _check_libraries(trial, gxx, home)


def _gxx_command(trial: Trial) -> list[str]:
    return trial.environment.environ.get("CXX", "").split() or ["c++"]


def _find_cuda_home(trial: Trial) -> Path | None:
    """Look in torch's order: the variables, nvcc on PATH, and /usr/local/cuda."""
    environment = trial.environment
    variable = next((name for name in ("CUDA_HOME", "CUDA_PATH") if environment.environ.get(name)), None)
    on_path = environment.which("nvcc")
    if variable:
        home = Path(environment.environ[variable])
    else:
        home = Path(on_path or "/usr/local/cuda/bin/nvcc").parents[1]
    if os.access(home / "bin/nvcc", os.X_OK):
        return home
    severity: Severity = "error" if trial.facts.gpus else "warning"
    if not variable:
        trial.observe("nvcc-missing", "CUDA_HOME is not set, and there is no nvcc on PATH", severity)
        return None
    is_elsewhere = (home / "nvcc").exists() or (on_path and home != environment.prefix)
    code = "cuda-home-wrong" if is_elsewhere or not home.is_dir() else "nvcc-missing"
    trial.observe(code, f"{variable}={home} holds no bin/nvcc", severity)
    return None


def _check_nvcc(trial: Trial, nvcc: Path) -> None:
    if release := re.search(r"release (\d+\.\d+)", trial.run(nvcc, "--version").stdout):
        found = f"{release[1]} at {nvcc}"
        trial.facts.state("nvcc", release[1], f"nvcc {found}", shown=found)
    if not trial.facts.gpus:
        message = "This machine has no GPU, so nothing was checked against one."
        trial.evidence.observed.append(Finding("no-gpu", "note", message, "", "Name the target with --gpu."))
    options = []
    if host_compiler := trial.environment.environ.get("CC"):
        options += ["-ccbin", host_compiler]
    for major, minor in trial.facts.gpus:
        options.append(f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}")
    (trial.scratch / "kernel.cu").write_text(_KERNEL)
    trial.attempt("nvcc", nvcc, *options, "-std=c++17", "-c", "kernel.cu")


def _check_headers(trial: Trial, gxx: list[str], home: Path) -> None:
    options = [f"-I{home / 'include'}"]
    if extra := trial.environment.environ.get("CUDA_INC_PATH"):
        options.append(f"-I{extra}")
    (trial.scratch / "headers.cpp").write_text(_HEADERS)
    trial.attempt("Finding CUDA's headers", *gxx, *options, "-E", "headers.cpp", "-o", os.devnull)


def _check_libraries(trial: Trial, gxx: list[str], home: Path) -> None:
    folder = home / "lib64" if (home / "lib64").exists() else home / "lib"
    options = ["-shared", "-x", "c++", os.devnull, f"-L{folder}", "-lcudart"]
    if (trial.facts.version("deepspeed") or Version("0")) < Version("0.20"):  # later, cpu_adam does not link cuRAND
        options.append("-lcurand")
    trial.attempt("Linking CUDA's libraries", *gxx, *options, "-o", "linked.so")
