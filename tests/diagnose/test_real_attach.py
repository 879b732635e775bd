"""Real environments that pip and micromamba made: `attach` mends their toolchains, and the doctor finds real clashes."""

import hashlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from packaging.version import Version
from uv import find_uv_bin

import dsenv
from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site
from tests.support.commands import DSENV, run, stand_in_smi, write

pytestmark = pytest.mark.faults

# What a job does first. The GPU is a stand-in.
BUILD = """
import torch, deepspeed
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import FusedAdamBuilder
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.get_device_capability = lambda *_: (8, 0)
weights = torch.nn.Parameter(torch.ones(8))
weights.grad = torch.ones(8)
optimizer = DeepSpeedCPUAdam([weights])
optimizer.step()
print("built:", FusedAdamBuilder().load().multi_tensor_adam.__name__, weights[0].item() < 1)
"""
HIDE_CUDA = 'for folder in /usr/local/cuda*/; do [ ! -d "$folder" ] || mount -t tmpfs none "$folder"; done'
HIDE_GXX = "for file in /usr/bin/*[cg]++* /usr/bin/*gcc* /usr/bin/cc /usr/bin/as /usr/bin/ld; do mount --bind /dev/null $file; done"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("foreign")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DSENV_CACHE_DIR", str(root / "cache"))
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        monkeypatch.delenv("CUDA_HOME", raising=False)
        monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
        yield root
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def venv(root):
    run(sys.executable, "-m", "venv", root / "venv")
    pip(root / "venv", "torch==2.3.1", "deepspeed==0.14.5", "numpy<2")
    return root / "venv"


def pip(prefix, *requirements):
    run(prefix / "bin/python", "-m", "pip", "install", "--no-cache-dir", "--no-compile", *requirements)


def on_machine(folder, *steps, **variables):
    """Return the words that run a command with nothing activated, on a machine that `steps` have changed."""
    path = f"PATH={folder}/bin:/usr/bin:/bin"
    settings = [f"{name}={value}" for name, value in (variables | {"DS_ACCELERATOR": "cuda", "HOME": folder}).items()]
    return "unshare", "--mount", "sh", "-c", f'{"; ".join(steps)}; exec "$@"', "sh", "env", path, *settings


def every_byte(prefix):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        if path.is_dir():
            return ""
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha1").hexdigest()

    return {path: (path.lstat().st_mode, content(path)) for path in prefix.rglob("*")}


def mend(prefix, machine, folder, code):
    python, before = prefix / "bin/python", every_byte(prefix)
    stand_in_smi(folder / "bin", [("NVIDIA A100-SXM4-80GB", "8.0")], "560.35.03")
    job = (*machine, python, write(folder / "train.py", BUILD))
    assert "built:" not in run(*job, status=1).stdout
    findings = json.loads(run(*machine, *DSENV, "doctor", "--python", python, "--json", status=1).stdout)["findings"]
    assert code in [finding["code"] for finding in findings] and f"dsenv attach --python {python}" in findings[0]["fix"]

    report = json.loads(run(*machine, *DSENV, "attach", "--python", python, "--json").stdout)
    assert report["passed"] and report["level"] == "build"
    assert "built: multi_tensor_adam True" in run(*job).stdout
    run(*machine, *DSENV, "doctor", "--python", python)

    run(*machine, *DSENV, "detach", "--python", python)
    assert every_byte(prefix) == before


def test_a_venv_without_nvcc(venv, tmp_path):
    mend(venv, on_machine(tmp_path, HIDE_CUDA), tmp_path, "nvcc-missing")


def test_a_venv_with_an_nvcc_of_another_major_version(venv, tmp_path):
    toolkit = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
    run(find_uv_bin(), "pip", "install", "--no-cache", "-p", sys.executable, "--target", tmp_path / "site", toolkit)
    mend(venv, on_machine(tmp_path, "true", CUDA_HOME=tmp_path / "site/nvidia/cu13"), tmp_path, "nvcc-torch-mismatch")


def test_condas_pytorch_on_a_machine_without_gxx(root, tmp_path):
    install_from_conda_forge(DownloadCache(load_site()), "linux-64", ["micromamba"], Version("2.28"), root / "tools")
    create = ("create", "-y", "-r", root / "mamba", "-p", root / "conda", "--override-channels", "-c", "conda-forge")
    specs = ("python=3.11", "pip", "pytorch=2.5.1=cuda126_generic*", "cuda-version=12.6")
    run(root / "tools/bin/micromamba", *create, *specs, env={"CONDA_OVERRIDE_CUDA": "12.6"})
    shutil.rmtree(root / "mamba")
    pip(root / "conda", "--use-pep517", "deepspeed==0.15.4")
    mend(root / "conda", on_machine(tmp_path, HIDE_CUDA, HIDE_GXX), tmp_path, "cxx-missing")
    shutil.rmtree(root / "conda")


@pytest.fixture(scope="module")
def project(venv, root):
    """The venv with a healthy set of packages around it."""
    run("cp", "-al", venv, root / "project")
    healthy = (
        "transformers==4.44.2",
        "accelerate==0.33.0",
        "datasets==2.21.0",
        "pyarrow<21",
        "numpy<2",
        "rich",
        "tyro",
    )
    run(find_uv_bin(), "pip", "install", "-p", root / "project/bin/python", "--cache-dir", root / "uv", *healthy)
    return root / "project"


@pytest.mark.parametrize(
    ("installed", "imported", "culprit"),
    [
        ("peft==0.15.2 transformers==4.41.2", "import peft", "transformers"),
        ("datasets==2.14.6 pyarrow==21.0.0", "import datasets", "pyarrow"),
        ("tokenizers==0.15.2", "import transformers", "tokenizers"),
        ("trl==0.7.10", "from trl import SFTTrainer", "transformers"),
        ("trl==0.19.1", "from trl import SFTTrainer", "transformers"),  # no rule knows this one
    ],
)
def test_a_real_clash_is_found_live_and_from_its_log(installed, imported, culprit, project, root, tmp_path):
    run("cp", "-al", project, tmp_path / "venv")
    python, machine = tmp_path / "venv/bin/python", on_machine(tmp_path, HIDE_CUDA)[:-2]
    install = (find_uv_bin(), "pip", "install", "-p", python, "--cache-dir", root / "uv")
    run(*install, "--no-deps", *installed.split())
    failed = run(*machine, python, write(tmp_path / "train.py", f"import deepspeed\n{imported}\n"), status=1)
    log = write(tmp_path / "train.log", failed.stdout + failed.stderr)
    from_log = dsenv.doctor(log).findings[0]
    live = json.loads(run(*machine, *DSENV, "doctor", "--python", python, "--json", status=1).stdout)["findings"][0]
    print(failed.stderr[-600:], from_log, live, sep="\n")
    assert (from_log.code, from_log.severity) == (live["code"], live["severity"]) == ("package-clash", "error")
    assert culprit in from_log.message and culprit in live["message"]

    # The first advice mends it.
    run(*install, re.search(r"pip install '?([^'\s]+)", live["fix"])[1], "torch==2.3.1", "numpy<2")
    assert (
        from_log.evidence.partition(": ")[2][:60]
        not in run(*machine, python, Path(tmp_path / "train.py"), status=None).stderr
    )
    shutil.rmtree(tmp_path / "venv")
