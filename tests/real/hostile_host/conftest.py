import shutil

import pytest

from tests.support.commands import SAMPLES, cli, hide_real_gpu, stand_in_smi, write


@pytest.fixture(scope="package")
def project(tmp_path_factory):
    """A folder in which the two main commands were run, for a stand-in RTX 4090 on driver 535."""
    root = tmp_path_factory.mktemp("real") / "café"
    root.mkdir()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(root)
        tools = hide_real_gpu(monkeypatch, root / "host")
        stand_in_smi(tools, [("NVIDIA GeForce RTX 4090", "8.9")], "535.183.01")
        # Whatever of the host's is used, fails.
        for name in ("cc", "c++", "gcc", "g++", "nvcc", "as", "ld", "ninja", "conda", "micromamba"):
            write(tools / name, f"#!/bin/sh\necho error: the host {name} was used >&2\nexit 1\n", executable=True)
        for name in ("libnvJitLink.so.12", "libcublas.so.12", "libcudart.so.12", "libstdc++.so.6"):
            write(root / "host/lib" / name, "not a library")
        write(root / "host/cuda/include/cuda_runtime.h", "#error the host's CUDA was used")
        write(
            root / "host/user/lib/python3.12/site-packages/torch/__init__.py",
            "raise SystemExit('the user site was used')",
        )
        hostile = {
            "CUDA_HOME": root / "host/cuda",
            "CPATH": root / "host/cuda/include",
            "CXX": tools / "c++",
            "CC": tools / "cc",
            "TORCH_CUDA_ARCH_LIST": "10.1",
            "PYTHONUSERBASE": root / "host/user",
            "DS_BUILD_OPS": "1",
            "DSENV_CACHE_DIR": root / "cache",
        }
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        for name, value in hostile.items():
            monkeypatch.setenv(name, str(value))
        shutil.copytree(SAMPLES / "cuda-extension", "extension")
        try:
            write("env.lock", cli("solve", "--gpu", "auto", "./extension").stdout)
            write("report.json", cli("create", "--json", env={"MAX_JOBS": "3"}).stdout)  # as on two cores
            yield root
        finally:
            shutil.rmtree(root)
