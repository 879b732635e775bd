"""Real compiled packages. Each is fetched first, and is then built and imported without a network."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import dsenv
from dsenv.context import Context
from dsenv.install.package_source import PackageSource, downloading, missing_files
from dsenv.lock.locate import downloaded_files
from dsenv.metadata.elf import gpu_code
from dsenv.table.load import load_table
from dsenv.util.progress import SILENT
from tests.support.commands import DSENV, cli, run, write

pytestmark = pytest.mark.compiled
A100 = ("--gpu", "a100", "--driver", "550.54.15")
H100 = ("--gpu", "h100", "--driver", "580.95.05")

# Run in a new network namespace: it brings loopback up, which training needs.
WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh22x", b"lo", 0x41))
os.execvp(sys.argv[1], sys.argv[1:])
"""
FIRST_FILES = """
import dataclasses, pathlib, dsenv
from dsenv.context import Context
from dsenv.install.build.keys import plan_build
from dsenv.install.generations.folder import Generations
from dsenv.install.package_source import PackageSource
from dsenv.install.build.source_builds import SourceBuilder
from dsenv.install.wheels import WheelInstaller
from dsenv.table.load import load_table
from dsenv.util.files import cache_dir

lock = dsenv.read_lock("env.lock")
[recipe] = [recipe for recipe in lock.recipes if recipe.with_environment]
others = tuple(file for file in lock.pypi if file.name != recipe.package)
dsenv.create(dataclasses.replace(lock, pypi=others, recipes=tuple({*lock.recipes} - {recipe})), smoke=False)
context, environment = Context(load_table()), Generations.at(".dsenv").current
source = PackageSource(context.downloads, pathlib.Path.cwd())
build = plan_build(recipe, lock, source)
SourceBuilder(context, lock, source, environment, WheelInstaller(environment, lock, source)).build(build, pathlib.Path("out").resolve(), first_files_only=True)
print(cache_dir() / "building" / build.key / "objects")
"""
TRITON_KERNEL = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def twice(values):
    tl.store(values, tl.load(values) * 2)

print(len(triton.compile(triton.compiler.ASTSource(twice, {"values": "*fp32"}), GPUTarget("cuda", 103, 32)).asm["cubin"]))
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DSENV_RELEASES_URL", "DSENV_TORCH_INDEX_URL"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    yield
    shutil.rmtree(tmp_path)


def solve(*arguments):
    cli("solve", *arguments, "--no-prebuilt", "-o", "env.lock")
    lock = dsenv.read_lock("env.lock")
    source = PackageSource(Context(load_table()).downloads, Path.cwd())
    with downloading(source, missing_files(source, downloaded_files(lock), SILENT), SILENT):
        return lock


def offline(*command, **options):
    return run("unshare", "--map-root-user", "--net", sys.executable, "-c", WITH_LOOPBACK, *command, **options)


def create(*arguments):
    """Return the steps by name, and what was said on the way."""
    result = offline(*DSENV, "create", "--json", *arguments)
    report = json.loads(result.stdout)
    print(*(f"{step['status']} {step['name']}: {step['detail']}" for step in report["steps"]), sep="\n")
    print(*report["not_proven"], sep="\n")
    return {step["name"]: step["detail"] for step in report["steps"] if step["status"] == "passed"}, result.stderr


def python(code, prefix=".dsenv"):
    return offline(Path(prefix, "bin/python").resolve(), "-c", code).stdout.strip()


def test_causal_conv1d_is_built_for_one_architecture_and_only_once():
    solve(*A100, "causal-conv1d")
    steps, said = create("-v")
    assert "causal-conv1d" in steps["your imports"] and "causal-conv1d" in steps["libraries"]
    assert "Building causal" in said and re.search(r"Compiling \d+ files of causal", said)
    shutil.rmtree(".dsenv")
    steps, said = create("-v", "-p", "second")
    assert "causal-conv1d" in steps["your imports"]
    assert not re.search("Building causal|Compiling (?!bytecode)", said), said
    assert steps["fused_adam for 8.0"].startswith("reused")
    with open(python("import torch, causal_conv1d_cuda as it; print(it.__file__)", "second"), "rb") as library:
        assert gpu_code(library).machine_code == {(8, 0)}


@pytest.mark.parametrize("release", ["2.8.3", "2.7.4.post1"])
@pytest.mark.parametrize("target", [A100, H100], ids=["a100", "h100"])
def test_the_first_files_of_flash_attn_compile(target, release):
    print(solve(*target, f"flash-attn=={release}").stack)
    objects = Path(offline(sys.executable, "-c", FIRST_FILES).stdout.strip())
    codes = []
    for path in objects.glob("*.o"):
        with path.open("rb") as stream:
            codes.append(set(gpu_code(stream).machine_code))
    assert sorted(codes, key=len) == [set(), {(8, 0) if target is A100 else (9, 0)}]


def test_torchcodec_decodes_and_mpi4py_starts_and_xformers_has_its_attention():
    solve(*A100, "torchcodec", "mpi4py", "xformers")
    steps, _ = create()
    assert steps["your imports"].endswith("mpi4py, torchcodec, xformers")
    offline(*DSENV, "run", "ffmpeg", "-f", "lavfi", "-i", "testsrc=duration=1:size=64x48", "-c:v", "mpeg4", "clip.mp4")
    assert python("from torchcodec.decoders import VideoDecoder as V; print(*V('clip.mp4')[0].shape)") == "3 48 64"
    size = "from mpi4py import MPI; print(MPI.COMM_WORLD.size, end='')"
    assert offline(*DSENV, "run", "mpiexec", "-n", "2", "python", "-c", size).stdout == "22"
    python("from xformers.ops import memory_efficient_attention")


def test_vllm_imports():
    solve(*A100, "--glibc", "2.31", "vllm")
    assert "vllm" in create()[0]["your imports"]


def test_av_is_compiled_against_condas_ffmpeg():
    solve(*A100, "av==11.0.0")
    assert "av" in create()[0]["your imports"]


def test_async_io_builds_on_a_deepspeed_that_links_the_driver():
    solve(*A100, "--ops", "async_io", "deepspeed==0.18.9")
    assert create()[0]["async_io for 8.0"].endswith("linked and loaded with a stub for the driver")


def test_triton_compiles_for_a_b300_only_with_the_toolkits_ptxas():
    solve("--gpu", "b300", "--driver", "580", "torch==2.9.1")
    offline(*DSENV, "create", "--no-smoke")
    command = (Path(".dsenv/bin/python").resolve(), write("kernel.py", TRITON_KERNEL))
    own = offline(*command, env={"DSENV_KEEP": "TRITON_PTXAS_PATH", "TRITON_CACHE_DIR": "own"}, status=1)
    assert "'sm_103a' is not defined" in own.stdout + own.stderr
    assert int(offline(*command, env={"TRITON_CACHE_DIR": "ours"}).stdout) > 0
