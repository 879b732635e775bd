"""Tiny stand-ins for compiled packages, with the real ones' names, versions and needs."""

import random
import zipfile
from pathlib import Path

import ninja

from tests.support.elf import library
from tests.support.packages import Index

NEW_ABI = "_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
OLD_ABI = "_ZN3c105ErrorC2ENS_14SourceLocationESs"
LINUX = "py3-none-manylinux_2_28_x86_64"

# torch's part in a build: it writes this build file, and runs the real ninja. The compilers are the package's scripts.
CPP_EXTENSION = {
    "torch/utils/__init__.py": "",
    "torch/utils/cpp_extension.py": f'''
import os, subprocess

RULES = """cxx = sh {{here}}/compiler.sh
cuda_post_cflags = -I{{here}} {{flags}}
rule compile
  command = $cxx $in $out
rule cuda_compile
  command = $cxx $in $out $cuda_post_cflags
"""

def _run_ninja_build(build_directory, verbose, error_prefix):
    env = dict(os.environ, LD_LIBRARY_PATH="")  # the tiny libstdc++ is no library
    subprocess.run([{str(Path(ninja.BIN_DIR, "ninja"))!r}, "-j", os.environ["MAX_JOBS"]], cwd=build_directory, env=env, check=True)

def build(sources, flags):
    here = os.getcwd()
    os.makedirs("build", exist_ok=True)
    with open("build/build.ninja", "w") as stream:
        stream.write(RULES.format(here=here, flags=flags))
        for name in sources:
            rule = "cuda_compile" if name.endswith(".cu") else "compile"
            stream.write(f"build {{here}}/build/{{name}}.o: {{rule}} {{here}}/csrc/{{name}}\\n")
    _run_ninja_build(f"{{here}}/build", True, "")
''',
}
# It notes each call in $COMPILED, and fails on the file that $BROKEN names.
COMPILER = """
name=$(basename "$1") out=$2
shift 2
echo "$name $*" >> "${COMPILED:-/dev/null}"
case "$1" in -I*) package=$(basename "${1#-I}") ;; esac
for broken in $BROKEN; do
    case "$broken" in "$name" | "$package/$name") echo "${FAILURE:-$name:1:1: error: no such thing}"; exit 1 ;; esac
done
[ "$name" != "$SLOW" ] || sleep 600
echo "$name" > "$out"
"""
SETUP = """
import os, urllib.request
import torch.utils.cpp_extension
BASE_WHEEL_URL = "https://releases.example.org/team/NAME/releases/download/{tag_name}/{wheel_name}"
FORCE_BUILD = os.getenv("TINY_FORCE_BUILD", "FALSE") == "TRUE"
SKIP_CUDA_BUILD = os.getenv("TINY_SKIP_CUDA_BUILD", "FALSE") == "TRUE"
FAST_MATH = os.environ.get("TINY_FAST_MATH")
ext_modules = dict(sources=["csrc/a.cu", "csrc/b.cu", "csrc/api.cpp", "csrc/c.cu"])
flags = "-std=c++17 --threads 4 -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90"
if not FORCE_BUILD or os.environ.get("TINY_DOWNLOAD"):
    urllib.request.urlretrieve(os.environ["TINY_DOWNLOAD"])
elif not SKIP_CUDA_BUILD:
    torch.utils.cpp_extension.build([name[5:] for name in ext_modules["sources"]], flags)
"""


def extension_files(name):
    sources = {f"csrc/{file}": "" for file in ("a.cu", "b.cu", "api.cpp", "c.cu")}
    return sources | {"setup.py": SETUP.replace("NAME", name), "compiler.sh": COMPILER}


def binary_wheel(folder, file, *needed, **options):
    """Write a wheel with one library. As in flash-attn's, its metadata lacks the local part of its name."""
    name, full_version, tag = file.removesuffix(".whl").split("-", 2)
    folder = Path(folder)
    files = {f"{name}/__init__.py": f"WHEEL = {file!r}", f"{name}/_C.so": library(*needed, **options)}
    index = Index(folder.parent / "pages", folder, "")
    return index.wheel(name, full_version.partition("+")[0], ["torch"], files, tag).rename(folder / file)


def add_to(index):
    def binary(name, version, *needed, requires=(), tag=LINUX, **options):
        module = name.replace("-", "_")
        files = {f"{module}/__init__.py": "", f"{module}/_C.so": library(*needed, **options)}
        return index.wheel(name, version, requires, files, tag)

    for version in ("1.0.9", "2.3.6", "2.6.3", "2.7.4.post1", "2.8.3", "2.8.3.post2"):
        index.sdist("flash-attn", version, ["torch", "einops"], extension_files("flash-attention"))
    for version in ("1.4.0", "1.6.1", "1.7.0"):
        index.sdist("causal-conv1d", version, ["torch"], extension_files("causal-conv1d"))
    index.wheel("rl-trainer", "1.0", ["flash-attn==2.8.3"])
    index.wheel("new-engine", "1.0", ["torch==2.8.0"])
    index.wheel("new-engine", "2.0", ["torch==2.10.0"])

    index.wheel("transformer-engine", "2.9.0", ["transformer-engine-torch==2.9.0; extra == 'pytorch'"])
    index.sdist("transformer-engine-torch", "2.9.0", ["transformer-engine-cu13==2.9.0"], extension_files("te"))
    for name in ("onnx", "onnxscript"):
        index.wheel(name, "1.0")
    for major in (12, 13):
        binary(f"transformer-engine-cu{major}", "2.9.0")
        binary(f"cupy-cuda{major}x", "14.0")
        binary(f"both-cu{major}", "1.0")
    index.wheel("both", "1.0", ["both-cu12", "both-cu13"])
    index.wheel("tensors", "1.0")
    index.wheel("tensors", "2.0", ["cupy-cuda13x"])

    for version in ("0.7.0", "0.10.0"):
        binary("torchcodec", version, "libtorch.so")
    binary("torchcodec", "1.0.0", "libtorch.so", "libcudart.so.13")
    binary("gpu-ops", "1.0", "libtorch.so", "libcudart.so.12")
    binary("gpu-ops", "2.0", "libtorch.so", "libcudart.so.13")
    binary("gpu-ops", "3.0", "libtorch.so", "libcudart.so.13", padding=random.Random(0).randbytes(16 << 20))
    binary("gpu-old-abi", "1.0", "libc10.so", symbols=[OLD_ABI])
    binary("unaudited", "1.0", symbols=["GLIBC_2.14", "GLIBC_2.32"], tag="py3-none-linux_x86_64")
    binary("portable", "1.0", symbols=["GLIBC_2.34"], tag="py3-none-any")
    index.wheel(
        "with-ops", "1.0", ["gpu-ops==2.0"], {"with_ops/_C.so": library("libtorch.so", "libcudart.so.13")}, LINUX
    )
    binary("xformers", "0.0.35", "libtorch.so", "libcudart.so.12", requires=["torch>=2.10"])
    index.wheel("xformers", "0.0.36", ["torch>=2.10", "mslk"])
    index.wheel("mslk", "0.0.0", files={})
    index.wheel("apex", "0.9.10")
    index.wheel("only-modern", "1.0", tag="py3-none-manylinux_2_34_x86_64")
    for name, path in (
        ("nvidia-nccl-cu11", "nvidia/nccl/lib/libnccl.so.2"),
        ("nvidia-nccl-cu12", "nvidia/nccl/lib/libnccl.so.2"),
        ("opencv-python", "cv2/cv2.abi3.so"),
        ("opencv-python-headless", "cv2/cv2.abi3.so"),
    ):
        index.wheel(name, "2.0", files={path: library(symbols=[name])}, tag=LINUX)

    index.sdist("av", "11.0.0", files={"setup.py": "ext_modules = []", "av/codec.c": ""})
    binary("av", "14.0.0")
    index.wheel("maturin", "1.0")
    with_rust = '[build-system]\nrequires = ["maturin", "tinybuild"]\nbuild-backend = "tinybuild"\n'
    index.sdist("llguidance", "1.7.0", files={"pyproject.toml": with_rust, "src/lib.rs": ""})
    binary("llguidance", "1.7.0", tag="py3-none-manylinux_2_31_x86_64")
    binary("llguidance", "1.3.0")
    index.wheel("vllm", "0.21.0", ["llguidance<1.4"], tag=LINUX)
    index.wheel("vllm", "0.35.0", ["llguidance>=1.7"], tag=LINUX)
    index.wheel("vllm", "0.19.1", tag="py3-none-manylinux_2_31_x86_64")
    index.sdist("vllm", "0.19.1", files={"setup.py": "import torch\next_modules = []", "csrc/attention.cu": ""})

    for version, tools in (("2.1.0", {"ptxas": "12.1"}), ("3.5.0", {"ptxas": "12.8"})):
        files = {f"triton/backends/nvidia/bin/{name}": _ptxas(cuda) for name, cuda in tools.items()}
        index.wheel("triton", version, files=files | {"triton/__init__.py": ""})
    files = {"triton/backends/nvidia/bin/ptxas": _ptxas("12.8"), "triton/__init__.py": ""}
    index.wheel("triton", "3.7.0", files=files | {"triton/backends/nvidia/bin/ptxas-blackwell": _ptxas("13.1")})


def _ptxas(cuda):
    known = "sm_80 sm_89 sm_90 sm_100 sm_120" + (" sm_103" if cuda > "12.8" else "")
    return f'#!/bin/sh\n[ "$1" = --version ] && echo "release {cuda}, V{cuda}.1" || echo {known}\n'


def members(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
