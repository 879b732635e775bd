"""Cause real faults in a real environment that has none of dsenv's settings, and ask the doctor, live and from the log."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from packaging.version import Version
from uv import find_uv_bin

import dsenv
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site
from dsenv.metadata.releases import ReleaseReader
from tests.support.commands import cli_json, run, write

pytestmark = pytest.mark.faults

# The first lines of a training script. The GPU is a stand-in.
TRAIN = """
import torch, deepspeed
from deepspeed.ops.adam import DeepSpeedCPUAdam
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.get_device_capability = lambda *_: (8, 0)
DeepSpeedCPUAdam([torch.nn.Parameter(torch.zeros(1))])
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults") / "env"
    lock = dsenv.solve(
        dsenv.target("a100", driver="535"), dsenv.Request(requirements=["torch==2.1.2", "deepspeed==0.12.6"])
    )
    dsenv.create(lock, root, smoke=False, ignore_gpu=True)
    for own in (".dsenv-state", "lib/python3.11/site-packages/0-dsenv.pth"):
        (root / own).unlink()
    yield root
    shutil.rmtree(root)


class Patient:
    """Set up by hand, as its user would, and healthy until a fault is caused."""

    def __init__(self, prefix, scratch, undo):
        self.prefix, self.scratch, self.undo = prefix, scratch, undo
        self.packages = prefix / "lib/python3.11/site-packages"
        self.train = [prefix / "bin/python", "-u", write(scratch / "train.py", TRAIN)]
        self.env = {
            "PATH": f"{prefix}/bin:/usr/bin:/bin",
            "CUDA_HOME": str(prefix),
            "CPATH": f"{prefix}/dsenv/include",
            "LIBRARY_PATH": f"{prefix}/dsenv/lib",
            "TORCH_EXTENSIONS_DIR": str(scratch / "torch_extensions"),
        }

    def hide(self, path):
        self.undo.callback(path.rename(self.scratch / path.name).replace, path)
        return self.scratch / path.name

    def install(self, requirement):
        run(
            find_uv_bin(),
            "pip",
            "install",
            "-p",
            self.prefix / "bin/python",
            "--no-deps",
            "--target",
            self.scratch / "newer",
            requirement,
        )
        self.env["PYTHONPATH"] = str(self.scratch / "newer")

    def log(self, hangs_at=None):
        """Everything that training prints until it fails, or until it has hung at a line for a while."""
        path = self.scratch / "train.log"
        with (
            path.open("w") as log,
            subprocess.Popen(self.train, env=os.environ | self.env, stdout=log, stderr=log) as child,
        ):
            while hangs_at and child.poll() is None and hangs_at not in path.read_text():
                time.sleep(0.2)
            if hangs_at:
                time.sleep(5)
                child.kill()
        assert child.returncode, path.read_text()
        return path

    def doctor(self, *options, status=1):
        return cli_json("doctor", "--python", self.prefix / "bin/python", *options, env=self.env, status=status)[
            "findings"
        ]


@pytest.fixture
def patient(prefix, tmp_path):
    with ExitStack() as undo:
        yield Patient(prefix, tmp_path, undo)


def no_ninja(patient):
    patient.hide(patient.prefix / "bin/ninja")
    patient.env["PATH"] = str(patient.prefix / "bin")


def another_nvcc(patient):
    ReleaseReader(DownloadCache(load_site())).install_nvcc(Version("12.4"), patient.scratch / "cuda")
    patient.env["CUDA_HOME"] = str(patient.scratch / "cuda")


def edited_torch(patient):
    script = patient.packages / "torch/utils/cpp_extension.py"
    write(
        script,
        patient.hide(script).read_text().replace("command = ['ninja', '-v']", "command = ['ninja', '--version']"),
    )


def killed_build(patient):
    lock = Path(patient.env["TORCH_EXTENSIONS_DIR"], "cpu_adam/lock")
    with subprocess.Popen(patient.train, env=os.environ | patient.env | {"MAX_JOBS": "1", "CXX": "false"}) as child:
        while not lock.exists() and child.poll() is None:
            time.sleep(0.001)
        child.kill()
    for path in lock.parent.iterdir():  # the next morning
        os.utime(path, (time.time() - 36000,) * 2)


FAULTS = {
    "nvcc-torch-mismatch": another_nvcc,
    "numpy-2": lambda patient: patient.install("numpy==2.1.3"),
    "setuptools-too-new": lambda patient: patient.install("setuptools==70.0.0"),
    "ninja-missing": no_ninja,
    "nvcc-missing": lambda patient: patient.hide(patient.prefix / "bin/nvcc"),
    "cuda-home-wrong": lambda patient: patient.env.update(CUDA_HOME=f":{patient.prefix}"),
    "cxx-missing": lambda patient: patient.env.update(CXX="g++-99"),
    "cuda-headers-missing": lambda patient: patient.env.update(CPATH=""),
    "build-skipped": edited_torch,
    "stale-build-lock": killed_build,
    "deepspeed-too-old-for-torch": lambda patient: patient.install("deepspeed==0.8.1"),
}
TWINS = {"nvcc-torch-mismatch": "a100", "numpy-2": "none", "setuptools-too-new": "none"}


def test_a_healthy_environment_gets_no_error(patient):
    assert patient.doctor("--gpu", "a100", status=0) == []


@pytest.mark.parametrize("code", FAULTS)
def test_it_is_diagnosed_live_and_from_the_log(patient, code):
    FAULTS[code](patient)
    assert patient.doctor("--gpu", "a100")[0]["code"] == code
    log = patient.log("extensions root" if code == "stale-build-lock" else None)
    assert cli_json("doctor", log, status=1)["findings"][0]["code"] == code, log.read_text()


@pytest.mark.parametrize("code", TWINS)
def test_the_twin_builds(patient, code):
    FAULTS[code](patient)
    patient.doctor("--gpu", TWINS[code], "--lock", patient.scratch / "env.lock")
    patient.undo.callback(shutil.rmtree, patient.scratch / "twin", ignore_errors=True)
    report = dsenv.create(patient.scratch / "env.lock", patient.scratch / "twin", ignore_gpu=True)
    assert report.passed and (report.stack.torch, report.stack.deepspeed) == ("2.1.2+cu121", "0.12.6")
