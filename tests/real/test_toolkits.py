"""Real toolkits as sites have them, through --cuda-home. The matrix has NVIDIA's own layout."""

import json
import shutil
import sys

import pytest
from packaging.version import Version
from uv import find_uv_bin

from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site
from tests.support.commands import DSENV, hide_real_gpu, run
from tools import cuda11

pytestmark = [pytest.mark.toolkits, pytest.mark.registries]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    hide_real_gpu(monkeypatch, tmp_path / "host")
    yield
    shutil.rmtree(tmp_path)


def prove(home, driver, *requirements, within=()):
    """Solve around the toolkit, and build cpu_adam and fused_adam with it."""
    solve = ("solve", "--gpu", "a100", "--driver", driver, "--cuda-home", home, "-o", "env.lock", *requirements)
    run(*within, *DSENV, *solve)
    report = json.loads(run(*within, *DSENV, "create", "--json").stdout)
    assert report["passed"] and report["level"] == "build" and report["stack"]["cuda_channel"] == "site"
    return report["stack"]["cuda"]


def test_debians_layout(tmp_path):
    """Its files are laid over /usr and /etc for these commands alone. This torch brings no cuRAND."""
    root = cuda11.debian_root(tmp_path)
    mounts = " && ".join(f"mount -t overlay -o lowerdir={root}/{top}:/{top} overlay /{top}" for top in ("usr", "etc"))
    within = ("unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh")
    assert prove("/usr", "525", "torch==1.13.1", "deepspeed==0.9.3", within=within) == "11.8"


def test_condas_layout(tmp_path):
    """The toolkit lies in an environment that has a Python and a g++ of its own."""
    specs = ["cuda-nvcc 12.1.*", "cuda-version 12.1.*", "cuda-cudart-dev", "cuda-profiler-api", "python 3.9.*"]
    install_from_conda_forge(DownloadCache(load_site()), "linux-64", specs, Version("2.28"), tmp_path / "cuda")
    assert prove(tmp_path / "cuda", "535", "torch==2.3.1") == "12.1"


def test_the_layout_of_pypis_wheels(tmp_path):
    toolkit = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
    run(find_uv_bin(), "pip", "install", "--no-cache", "-p", sys.executable, "--target", "site", toolkit)
    assert prove(tmp_path / "site/nvidia/cu13", "580", "torch==2.13.*") == "13.0"
