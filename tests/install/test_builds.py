"""Source builds: the real ninja runs the build file, and a script stands in for the compilers."""

import os
import re
import shutil
import signal
import stat
import time
from io import BytesIO
from pathlib import Path

import pytest

import dsenv
from dsenv.install.build import variables as build_variables
from dsenv.install.build.cache import BuildCache
from dsenv.install.build.relocate import relocate
from dsenv.install.records import altered_files, wheel_files
from dsenv.install.toolkit.build_settings import toolchain_digest
from dsenv.metadata.elf import dynamic_segment
from dsenv.runtime.source_build import for_archs
from dsenv.util.progress import SILENT
from tests.support.commands import cli, run, start, write
from tests.support.compiled import binary_wheel, members

pytestmark = pytest.mark.journey

ALL = ["a.cu", "api.cpp", "b.cu", "c.cu"]


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Return the compilers' calls since the last time."""
    log = tmp_path / "compiled"
    monkeypatch.setenv("COMPILED", str(log))
    monkeypatch.setenv("MAX_JOBS", "1")

    def calls(whole=False):
        lines = log.read_text().splitlines() if log.exists() else []
        log.write_text("")
        return lines if whole else [line.split()[0] for line in lines]

    return calls


@pytest.fixture
def lock(solve):
    def lock(*more, **options):
        dsenv.write_lock(solve("flash-attn", *more, no_prebuilt=True, **options), "env.lock")

    lock()
    return lock


def create(*arguments, **options):
    return cli("create", "--no-smoke", "-v", *arguments, **options).stderr


@pytest.fixture
def other_machine(tmp_path):
    def move():
        shutil.rmtree(tmp_path / "cache")
        shutil.rmtree(".dsenv")

    return move


def test_it_is_compiled_once_and_only_for_the_target(lock, compiled):
    said = create(env={"TINY_SKIP_CUDA_BUILD": "TRUE"})
    calls = compiled(whole=True)
    assert sorted(call.split()[0] for call in calls) == ALL and "Compiling 4 files" in said
    assert all(call.endswith("--threads 1 -gencode arch=compute_80,code=sm_80") for call in calls if ".cu" in call)
    assert "Building" not in create("-p", "second") and not compiled()
    run("second/bin/python", "-c", "import flash_attn")

    lock("plain")  # which the build does not use
    create()
    assert not compiled()


@pytest.mark.parametrize("change", ["gpu", "torch", "own variable", "flags"])
def test_whatever_affects_the_wheel_builds_it_anew(lock, compiled, monkeypatch, change):
    create()
    compiled()
    if change == "gpu":
        lock(gpu="h100")
    elif change == "torch":
        lock("torch==2.9.1")
    else:
        monkeypatch.setenv("CXXFLAGS" if change == "flags" else "TINY_FAST_MATH", "1")
    create("-p", "second")
    assert sorted(compiled()) == ALL


def test_its_setup_py_cannot_download(lock, serve):
    host = serve()
    said = create(env={"TINY_DOWNLOAD": f"{host.url}/pypi/simple/plain/", "no_proxy": "127.0.0.1"}, status=1)
    assert "flash-attn could not be built" in said and not host.log


@pytest.mark.parametrize("broken", ["api.cpp", "a.cu b.cu c.cu"])
def test_a_fault_in_either_language_shows_in_the_first_two_files(lock, compiled, broken):
    assert ":1:1: error: no such thing" in create(env={"BROKEN": broken}, status=1)
    assert len(compiled()) <= 2


def test_a_later_package_is_tried_before_the_first_is_built(lock, compiled):
    lock("causal-conv1d")
    said = create(env={"BROKEN": "flash_attn-2.8.3.post2/a.cu"}, status=1)
    assert "flash-attn could not be built" in said and not [call for call in compiled(True) if "causal" in call]
    create()
    assert compiled().count("b.cu") == 2


def test_a_compiler_that_is_killed_is_put_down_to_memory(lock, compiled):
    failure = "g++: fatal error: Killed signal terminated program cc1plus"
    assert "lower MAX_JOBS" in create(env={"BROKEN": "api.cpp", "FAILURE": failure}, status=1)


def test_an_interrupted_build_resumes_even_at_another_prefix(lock, compiled, tmp_path):
    creating = start("create", "--no-smoke", env={**os.environ, "SLOW": "c.cu"})
    deadline = time.monotonic() + 60
    while not ((tmp_path / "compiled").exists() and "c.cu" in (tmp_path / "compiled").read_text()):
        assert time.monotonic() < deadline and creating.poll() is None
        time.sleep(0.05)
    creating.send_signal(signal.SIGINT)
    assert creating.wait(30) == 130
    finished = compiled()[:-1]
    said = create("-p", "second")
    assert finished and sorted(finished + compiled()) == ALL and f"({len(finished)} were compiled earlier)" in said
    assert not list(tmp_path.glob("cache/building/*/objects"))


class TestTeam:
    @pytest.fixture
    def team(self, tmp_path, monkeypatch):
        folder = tmp_path / "team"
        folder.mkdir()
        folder.chmod(0o2775)
        monkeypatch.setenv("DSENV_BUILD_CACHE", str(folder))
        return folder

    def test_one_machine_compiles_for_all(self, lock, compiled, team, other_machine):
        create(umask=0o077)
        assert compiled()
        modes = {stat.S_IMODE(path.stat().st_mode) for path in team.rglob("*")}
        assert modes == {0o2775, 0o644}
        other_machine()
        assert f"Taking flash-attn as it was built for {team}" in create() and not compiled()

    def test_what_was_built_before_is_shared_too(self, lock, team):
        create(env={"DSENV_BUILD_CACHE": ""})
        create("-p", "second")
        assert list(team.glob("built/*/*/flash_attn-*.whl"))

    def test_a_damaged_wheel_is_built_anew(self, lock, compiled, team, other_machine):
        create()
        next(team.glob("built/*/*/flash_attn-*.whl")).write_text("damaged")
        compiled()
        other_machine()
        create()
        assert sorted(compiled()) == ALL

    def test_the_ops_travel_too(self, lock, team, other_machine):
        toolchain = toolchain_digest(dsenv.read_lock("env.lock"))
        BuildCache(SILENT).keep_ops(toolchain, {"key/hash-cpu_adam.o": write("cpu_adam.o", "object")})
        create()
        other_machine()
        create()
        assert Path(".dsenv/dsenv/ops/key/hash-cpu_adam.o").read_text() == "object"

    def test_a_folder_that_is_not_there_is_named_before_anything_is_installed(self, lock):
        assert "no-such" in create(env={"DSENV_BUILD_CACHE": "no-such"}, status=2) and not Path(".dsenv").exists()


def test_a_bundle_carries_what_was_built_and_leaves_no_trace_in_the_cache(lock, compiled, other_machine, tmp_path):
    pack = ("pack", "--built", "--no-dsenv", "-o", "env.bundle")
    assert "Run `dsenv create`" in cli(*pack, status=1).stderr and not Path("env.bundle").exists()
    create()
    toolchain = toolchain_digest(dsenv.read_lock("env.lock"))
    BuildCache(SILENT).keep_ops(toolchain, {"key/hash-cpu_adam.o": write("cpu_adam.o", "object")})
    cli(*pack)
    compiled()
    other_machine()
    create("--from", "env.bundle")
    run(".dsenv/bin/python", "-c", "import flash_attn")
    assert not compiled() and Path(".dsenv/dsenv/ops/key/hash-cpu_adam.o").exists()
    assert not list(tmp_path.glob("cache/built/*")) and not list(tmp_path.glob("cache/ops/*"))


@pytest.mark.parametrize(("cores", "free", "jobs"), [(64, 20, 4), (2, 20, 2), (64, 1, 1)])
def test_as_many_compilers_run_as_memory_allows(monkeypatch, cores, free, jobs):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(build_variables, "cores", lambda: cores)
    monkeypatch.setattr(build_variables, "usable_memory", lambda: 500 << 30)
    monkeypatch.setattr(build_variables, "_available_memory", lambda: free << 30)
    assert build_variables.compilers_at_once(5) == jobs


@pytest.mark.parametrize(
    ("offered", "archs", "kept"),
    [
        ("75 80 87 90", ["8.9"], "80"),
        ("80 86 90 90a 100", ["8.9", "9.0"], "86 90 90a"),
        ("53 62 70 80", ["7.5"], "70"),
        ("90a 100a", ["8.0"], "90a 100a"),  # code for other GPUs is the package's own business
        ("100a 120", ["10.3"], "100a 120"),
    ],
)
def test_which_architectures_stay(offered, archs, kept):
    flags = "".join(f" -gencode arch=compute_{arch},code=sm_{arch}" for arch in offered.split())
    assert re.findall(r"sm_(\w+)", for_archs(f"flags ={flags} -O3", archs)) == kept.split()


def test_a_built_wheel_does_not_load_from_where_it_was_built(tmp_path):
    prefix = "/home/user/project/.dsenv"
    runpath = f"{prefix}/lib:/opt/site/lib:{prefix}/lib/python3.12/site-packages/torch/lib"
    wheel = binary_wheel("wheels", "fast-1-py3-none-linux_x86_64.whl", "libc10.so", runpath=runpath)
    relocate(wheel, [Path(prefix)], "3.12")
    tags = dynamic_segment(BytesIO(members(wheel)["fast/_C.so"])).iter_tags("DT_RPATH")
    assert [tag.rpath for tag in tags] == ["$ORIGIN/../../..:/opt/site/lib:$ORIGIN/../torch/lib"]
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    assert not altered_files(tmp_path / "site", wheel_files(tmp_path / "site"))


def test_a_path_too_short_to_rewrite_falls_back_on_pythons():
    wheel = binary_wheel("wheels", "fast-1-py3-none-linux_x86_64.whl", runpath="/opt/e/lib")
    relocate(wheel, [Path("/opt/e")], "3.12")
    assert next(dynamic_segment(BytesIO(members(wheel)["fast/_C.so"])).iter_tags("DT_RPATH")).rpath == "$ORIGIN"


@pytest.mark.parametrize(
    ("gpu", "driver", "packages", "replaced"),
    [
        ("a100", "470", ("torch==2.0.1", "triton==2.1.0"), ["TRITON_PTXAS_PATH"]),
        ("b300", "580", ("torch==2.9.1", "triton==3.5.0"), ["TRITON_PTXAS_PATH"]),
        ("b200", "570", ("triton==3.7.0",), ["TRITON_PTXAS_BLACKWELL_PATH"]),
        ("a100", "550", ("triton==3.7.0",), []),
    ],
)
def test_triton_gets_a_ptxas_that_fits_driver_and_gpu(solve, gpu, driver, packages, replaced):
    table = write("table.toml", 'format = 1\n[rule.torch-python-3-11]\nneeds = { python = "<4" }\n')
    request = dsenv.Request(requirements=packages, python=solve().stack.python)
    dsenv.create(dsenv.solve(dsenv.target(gpu, driver=driver), request, table=table), smoke=False, table=table)
    variables = cli("run", "env").stdout
    assert re.findall(rf"(?m)^(TRITON\w+)={Path.cwd()}/.dsenv/\S+/bin/ptxas$", variables) == replaced
