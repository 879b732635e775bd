"""Toolkits that conda-forge does not supply: a site's own in each layout, and nvidia's labels. And cuda-compat."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import dsenv
from tests.conftest import point_at
from tests.support import registry
from tests.support.commands import cli, stand_in_smi, write

pytestmark = pytest.mark.journey

# Where each layout has its headers and libraries, and a file of other software that lies among them.
LAYOUTS = {
    "nvidia": ("targets/x86_64-linux/include", "targets/x86_64-linux/lib", ""),
    "flat": ("include", "lib64", ""),
    "pypi": ("include", "lib", ""),
    "conda": ("targets/x86_64-linux/include", "lib", "conda-meta/history"),
    "debian": ("include", "lib/x86_64-linux-gnu", "include/stdio.h"),
}


def site_toolkit(home, layout):
    headers, libraries, other = LAYOUTS[layout]
    write(home / "bin/nvcc", registry.nvcc_script("12.2"), executable=True)
    write(home / headers / "crt/host_config.h", "#if __GNUC__ > 11\n#error\n")
    for name in (
        f"{headers}/cuda_runtime.h",
        f"{headers}/curand.h",
        f"{libraries}/stubs/libcuda.so",
        other or "README",
    ):
        write(home / name, "site")
    for name in ("libcurand.so.10", "libcublas.so.12", "libcuda.so.1", "libcurl.so.4", "libstdc++.so.6"):
        write(home / libraries / name, "site")
    return str(home)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sites_libraries_can_be_linked_and_loaded(layout, solve, create, tmp_path):
    home = site_toolkit(tmp_path / "cuda", layout)
    prefix = create(solve(cuda_home=home))
    for name in ("lib/libcurand.so.10", "dsenv/lib/libcurand.so", "dsenv/lib/libcuda.so", "dsenv/include/curand.h"):
        assert (prefix / name).read_text() == "site"
    assert "site-packages" in str((prefix / "lib/libcublas.so.12").resolve())  # torch's own comes first
    assert not any(
        (prefix / name).exists() for name in ("lib/libcuda.so.1", "lib/libcurl.so.4", "dsenv/include/stdio.h")
    )

    shown = Path(cli("run", "sh", "-c", "echo $CUDA_HOME").stdout.strip())
    assert "release 12.2" in subprocess.run([shown / "bin/nvcc", "--version"], capture_output=True, text=True).stdout
    if LAYOUTS[layout][2]:
        assert sorted(os.listdir(shown / "include")) == ["crt", "cuda_runtime.h", "curand.h"]
        assert not (shown / "lib64/libstdc++.so.6").exists()
    else:
        assert shown == Path(home)


@pytest.mark.parametrize(
    ("named", "meant"), [("usr/lib/cuda", "usr"), ("cuda/bin", "cuda"), ("site", "site/nvidia/cu13")]
)
def test_a_folder_near_the_toolkit_gets_a_hint(named, meant, solve, tmp_path):
    site_toolkit(tmp_path / meant, "flat")
    with pytest.raises(dsenv.InputError) as refusal:
        solve(cuda_home=str(tmp_path / named))
    assert refusal.value.hint.endswith(f"Did you mean {tmp_path / meant}?")


@pytest.mark.parametrize("name", ["libcusolver-dev", "cuda-cudart-dev", "cuda-cccl", "cuda-profiler-api", "cuda-nvcc"])
def test_a_label_that_lacks_a_package_is_an_error(name, solve, serve, registries, tmp_path, monkeypatch):
    root = tmp_path / "mirror"
    shutil.copytree(registries[0] / "conda", root / "conda")
    (root / "pypi").symlink_to(registries[0] / "pypi")
    listing = root / "conda/nvidia/label/cuda-11.8.0/linux-64/repodata.json"
    data = json.loads(listing.read_text())
    data["packages"] = {file: record for file, record in data["packages"].items() if record["name"] != name}
    listing.write_text(json.dumps(data))
    point_at(monkeypatch, serve(root).url)
    with pytest.raises(dsenv.NoFitError, match=f"cuda-11.8.0 has no {name} for linux-64"):
        solve("torch==1.13.1", "deepspeed==0.9.3", python="3.10")


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for libcuda needs a C compiler")
@pytest.mark.parametrize(("version", "status", "fits"), [(13000, 0, True), (12020, 0, False), (13000, 804, False)])
def test_cuda_compat_counts_where_it_works(version, status, fits, solve, create, host, monkeypatch):
    lock = solve(gpu="h100", driver="580")
    stand_in_smi(host / "bin", [("NVIDIA H100", "9.0")], "535.183.01")
    code = f"int cuInit(int f) {{ return {status}; }} int cuDriverGetVersion(int *v) {{ *v = {version}; return 0; }}"
    subprocess.run(["cc", "-shared", "-fPIC", write("cuda.c", code), "-o", "libcuda.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd())
    if fits:
        assert (create(lock) / "bin/nvcc").exists()
    else:
        with pytest.raises(dsenv.NoFitError, match=r"needs driver 580 or newer, not 535\.183"):
            create(lock)


def test_create_warns_of_a_gpu_that_solve_did_not_know(solve, host):
    dsenv.write_lock(solve("torch==2.3.1", gpu="h100"), "env.lock")
    stand_in_smi(host / "bin", [("NVIDIA H20", "9.0")], "535.183.01")
    assert "cuBLAS 12.1 of torch 2.3.1+cu121 crashes on NVIDIA H20" in cli("create", "--no-smoke").stderr
