"""The build settings that an environment applies to itself."""

import json

import pytest

from tests.support.commands import DSENV, run, write
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"


class TestSettings:
    @pytest.fixture
    def hostile(self, tmp_path):
        write(tmp_path / "cuda/include/cuda_runtime.h", "")
        (tmp_path / "mpi").mkdir()
        return {
            "CUDA_HOME": f"{tmp_path}/cuda",
            "CXX": "clang++",
            "TORCH_CUDA_ARCH_LIST": "10.1",
            "TORCH_EXTENSIONS_DIR": "/shared",
            "NVCC_PREPEND_FLAGS": "-ccbin=icpc",
            "CPATH": f"{tmp_path}/cuda/include:{tmp_path}/mpi",
            "LD_LIBRARY_PATH": f"{tmp_path}/cuda/lib64",
        }

    @pytest.mark.parametrize(
        "way",
        [
            [*DSENV, "run", "--", "/usr/bin/env", "-0"],
            ["sh", "-c", ". .dsenv/bin/activate && exec /usr/bin/env -0"],
            ["bash", "-euc", "source .dsenv/etc/conda/activate.d/zz-dsenv.sh && exec /usr/bin/env -0"],
            [".dsenv/bin/python", "-c", "import os; os.execv('/usr/bin/env', ['env', '-0'])"],
        ],
        ids=["run", "source", "conda", "python"],
    )
    def test_they_win_over_the_hosts(self, create, hostile, tmp_path, way):
        prefix = create()
        if "bash" in way:  # conda's shell follows the current generation
            prefix = prefix.parents[1]
        found = dict(entry.split("=", 1) for entry in run(*way, env=hostile).stdout.split("\0") if entry)
        assert found["CUDA_HOME"] == str(prefix) and found["PATH"].startswith(f"{prefix}/bin:")
        assert found["CXX"] == f"{prefix}/bin/x86_64-conda-linux-gnu-g++"
        assert found["TORCH_CUDA_ARCH_LIST"] == "8.9" and "NVCC_PREPEND_FLAGS" not in found
        assert found["TORCH_EXTENSIONS_DIR"].startswith(f"{prefix}/dsenv/extensions/")
        assert found["CPATH"].endswith(f"{prefix}/include:{tmp_path}/mpi")
        assert found["LD_LIBRARY_PATH"].endswith(f"nvidia/cusparse/lib:{tmp_path}/cuda/lib64")

    def test_python_restarts_so_that_the_loader_sees_them(self, create, hostile):
        prefix = create()
        code = "import sys; print(open('/proc/self/environ').read().count('nvidia/cublas/lib'), sys.argv[1:], input())"
        assert (
            run(prefix / "bin/python", "-c", code, "a b", "", env=hostile, input="kept\n").stdout
            == "1 ['a b', ''] kept\n"
        )

    def test_without_a_gpu_torch_is_told_of_no_toolkit(self, solve, create, hostile):
        prefix = create(solve(gpu="none"))
        write(
            prefix / f"lib/python{PYTHON}/site-packages/torch/utils/cpp_extension.py", "CUDA_HOME = '/usr/local/cuda'"
        )
        code = "import torch.utils.cpp_extension as module; print(module.CUDA_HOME)"
        assert run(prefix / "bin/python", "-c", code, env=hostile).stdout == "None\n"

    def test_dsenv_keep_leaves_a_variable_alone(self, create, hostile):
        found = json.loads(
            run(create() / "bin/python", "-c", SHOW, env=hostile | {"DSENV_KEEP": "CXX,LD_LIBRARY_PATH"}).stdout
        )
        assert (found["CXX"], found["LD_LIBRARY_PATH"], found["TORCH_CUDA_ARCH_LIST"]) == (
            "clang++",
            hostile["LD_LIBRARY_PATH"],
            "8.9",
        )

    def test_deactivate_takes_everything_back(self, solve, create, hostile):
        create(solve(conda=["hmmer"]))
        script = "env | sort; echo =====; . .dsenv/bin/activate; echo $HMMER; deactivate; echo =====; env | sort"
        before, during, after = run("sh", "-c", script, env=hostile).stdout.split("=====\n")
        assert during == "on\n" and before == after

    def test_each_kind_of_node_has_its_own_extensions_cache(self, create, host):
        prefix, caches = create(), []
        for flags, device in (("avx2", "0x2330"), ("avx2", "0x2330"), ("avx2 avx512f", "0x2330"), ("avx2", "0x20b2")):
            write(host / "root/proc/cpuinfo", f"cpu MHz : {len(caches)}\nflags : {flags}\n")
            write(host / "root/sys/bus/pci/drivers/nvidia/0000:01:00.0/device", device)
            caches.append(json.loads(run(prefix / "bin/python", "-c", SHOW).stdout)["TORCH_EXTENSIONS_DIR"])
        assert caches[0] == caches[1] and len(set(caches)) == 3
        with_mpi = json.loads(run(prefix / "bin/python", "-c", SHOW, env={"CPATH": "/opt/mpi/include"}).stdout)
        in_a_child = json.loads(run(prefix / "bin/python", "-c", SHOW, env=with_mpi).stdout)
        assert with_mpi["TORCH_EXTENSIONS_DIR"] == in_a_child["TORCH_EXTENSIONS_DIR"] not in caches
