"""`attach` and `detach`, on a venv with a tiny torch. Nothing here compiles: test_real_attach.py does that."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import dsenv
from dsenv.util.files import MARKER, text_digest
from dsenv.util.yaml_text import parse_yaml
from tests.support.commands import cli, cli_json, run, write

pytestmark = pytest.mark.journey

A100 = ("--gpu", "a100", "--driver", "535")


class Venv:
    def __init__(self, prefix):
        run(sys.executable, "-m", "venv", "--without-pip", prefix)
        self.prefix, self.python = prefix, prefix / "bin/python"
        self.packages = next(prefix.glob("lib/*/site-packages"))
        self.has("2.3.1+cu121", "0.14.5")

    def has(self, torch, deepspeed):
        cuda = torch.partition("+cu")[2]
        write(
            self.packages / "torch/version.py",
            f"__version__ = '{torch}'\ncuda = {(cuda and f'{cuda[:-1]}.{cuda[-1]}') or None!r}\n",
        )
        for name in ("torch/__init__.py", "torch/utils/__init__.py", "torch/utils/cpp_extension.py"):
            write(self.packages / name, "")
        write(self.packages / "deepspeed.dist-info/METADATA", f"Name: deepspeed\nVersion: {deepspeed}\n")

    def attach(self, *options, **checks):
        return cli("attach", "--python", self.python, "--no-smoke", *(options or A100), **checks)

    def sees(self, code):
        return run(self.python, "-B", "-c", f"import os, shutil, sys; print({code})").stdout.strip()

    def toolchains(self):
        return list(self.prefix.glob("dsenv-toolchain/*"))

    def files(self):
        return {path: path.is_file() and path.read_bytes() for path in self.prefix.rglob("*")}


@pytest.fixture
def venv(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return Venv(tmp_path / "venv")


def test_its_own_python_gets_the_toolchain_and_detach_leaves_no_trace(venv, monkeypatch):
    before = venv.files()
    monkeypatch.setenv("CUDA_HOME", "/wrong")
    venv.attach()
    (toolchain,) = venv.toolchains()
    added = {path for path in venv.files().keys() - before.keys() if "dsenv-toolchain" not in path.parts}
    assert [path.suffix for path in added] == [".pth"]
    assert venv.sees("os.environ['CUDA_HOME'], os.environ['TORCH_CUDA_ARCH_LIST']") == f"{toolchain} 8.0"
    assert "release 12.1" in venv.sees("os.popen('nvcc --version').read()")
    assert (
        venv.sees("os.environ.get('PYTHONNOUSERSITE'), os.environ['LD_LIBRARY_PATH']")
        == f"None {os.environ['LD_LIBRARY_PATH']}"
    )
    lock = parse_yaml((toolchain / "toolchain.lock").read_text(), "", "")
    assert (lock["torch"].text(), lock["cuda"].text(), lock["gxx"].text()) == ("2.3.1+cu121", "12.1", "11")

    assert cli_json("detach", "--python", venv.python) == {"removed": str(toolchain)}
    assert venv.files() == before and venv.sees("os.environ['CUDA_HOME']") == "/wrong"
    assert "Nothing is attached" in cli("detach", "--python", venv.python).stdout


def test_builds_find_the_headers_that_condas_torch_leaves_to_other_packages(venv):
    for header in ("include/pybind11/pybind11.h", "include/fmt/core.h", "include/cuda.h"):
        write(venv.prefix / header, "the environment's")
    write(venv.packages / "torch/include/fmt/core.h", "torch's")
    venv.attach()
    first = Path(venv.sees("os.environ['CPATH']").split(":")[0])
    assert (first / "pybind11/pybind11.h").read_text() == "the environment's"
    assert not (first / "fmt").exists() and not (first / "cuda.h").exists()


def test_a_toolchain_for_another_torch_is_not_used_until_it_is_attached_again(venv, mirror):
    venv.attach()
    mirror.log.clear()
    first = venv.toolchains()
    venv.attach()
    assert venv.toolchains() == first and not mirror.downloads()
    venv.has("2.6.0+cu124", "0.16.9")
    stale = run(venv.python, "-B", "-c", "import os, torch.utils.cpp_extension; print(os.environ.get('CUDAHOSTCXX'))")
    assert stale.stdout == "None\n" and "Run `dsenv attach` again" in stale.stderr
    venv.attach()
    assert "release 12.4" in venv.sees("os.popen('nvcc --version').read()")
    assert len(venv.toolchains()) == 1 and venv.toolchains() != first


def test_a_torch_for_another_cuda_under_the_same_number_is_another_torch(venv):
    write(venv.packages / "torch/version.py", "__version__ = '2.5.1'\ncuda = '12.4'\n")
    venv.attach()
    assert venv.sees("'CUDAHOSTCXX' in os.environ") == "True"
    write(venv.packages / "torch/version.py", "__version__ = '2.5.1'\ncuda = '11.8'\n")
    assert venv.sees("'CUDAHOSTCXX' in os.environ") == "False"


def test_two_environments_share_a_folder_with_one_that_dsenv_made(venv, create, tmp_path):
    other, tools = Venv(tmp_path / "other"), tmp_path / "tools"
    other.has("2.6.0+cu124", "0.16.9")
    write(tools / "a" / MARKER, (create() / MARKER).read_text())
    for one in (venv, other):
        one.attach(*A100, "-p", tools)
    assert "release 12.1" in venv.sees("os.popen('nvcc --version').read()")
    dsenv.detach(venv.python)
    assert "release 12.4" in other.sees("os.popen('nvcc --version').read()")
    dsenv.detach(other.python)
    assert os.listdir(tools) == ["a"] and os.listdir(tools / "a") == [MARKER]


def test_a_copy_of_an_environment_leaves_the_originals_toolchain_alone(venv, tmp_path):
    copy = Venv(tmp_path / "copy")
    before = copy.files()
    venv.attach()
    for added in (*venv.packages.glob("*.pth"), venv.prefix / "dsenv-toolchain"):
        run("cp", "-a", added, copy.prefix / added.relative_to(venv.prefix))
    assert copy.sees("'CUDAHOSTCXX' in os.environ") == "False"
    copy.attach()
    assert copy.sees("os.environ['CUDA_HOME']").startswith(str(copy.prefix))
    dsenv.detach(copy.python)
    assert copy.files() == before and "release 12.1" in venv.sees("os.popen('nvcc --version').read()")


def test_site_packages_that_python_sees_under_two_names(venv):
    (venv.prefix / "lib-again").symlink_to("lib")
    write(venv.packages / "again.pth", str(venv.packages).replace("/venv/lib/", "/venv/lib-again/"))
    before = venv.files()
    venv.attach()
    dsenv.detach(venv.python)
    assert venv.files() == before


def test_a_hook_of_the_first_format_is_found_and_removed(venv):
    before, key = venv.files(), text_digest(str(venv.prefix))[:8]
    sample = (Path(__file__).parents[1] / "samples/attached-1.pth").read_text()
    write(
        venv.packages / f"0-dsenv-attached-{key}.pth",
        sample.replace("/opt/venv", str(venv.prefix)).replace("0a1b2c3d", key),
    )
    toolchain = write(venv.prefix / f"dsenv-toolchain/toolchain-{key}-a" / MARKER, "{}").parent
    assert dsenv.detach(venv.python) == toolchain and venv.files() == before


def test_a_failed_proof_leaves_what_was_there(venv):
    before = venv.files()
    report = cli_json("attach", "--python", venv.python, *A100, status=1)
    assert report["error"] and not report["passed"] and venv.files() == before
    venv.attach()
    before = venv.files()
    cli("attach", "--python", venv.python, "--gpu", "4090", "--driver", "535", status=1)
    assert venv.files() == before


@pytest.mark.parametrize(
    ("torch", "deepspeed", "gpu", "driver", "change"),
    [
        ("2.3.1+cu121", "0.16.9", "5090", "570", "Install torch 2.7"),
        ("2.8.0+cu128", "0.16.3", "5090", "570", "Install DeepSpeed 0.16.4"),
        ("2.4.1+cu121", "0.13.1", "a100", "535", "Install DeepSpeed 0.14.4"),
        ("2.5.1+cpu", "0.15.4", "a100", "535", "Install torch 2.5.1+cu124"),
        ("1.13.1+cu117", "0.7.3", "4090", "535", "Install DeepSpeed 0.7.4"),
    ],
)
def test_packages_that_no_toolchain_mends_are_named(torch, deepspeed, gpu, driver, change, venv, mirror):
    venv.has(torch, deepspeed)
    before = venv.files()
    with pytest.raises(dsenv.NoFitError, match="Nothing was changed") as refusal:
        dsenv.attach(venv.python, dsenv.target(gpu, driver=driver))
    assert change in refusal.value.hint and venv.files() == before and not mirror.log


def test_a_toolchain_elsewhere_and_one_that_was_deleted_by_hand(venv, tmp_path):
    before = venv.files()
    write(tmp_path / "tools/notes.txt", "mine")
    venv.attach(*A100, "-p", tmp_path / "tools")
    (toolchain,) = tmp_path.glob("tools/toolchain-*")
    assert venv.sees("os.environ['CUDA_HOME']") == str(toolchain)
    shutil.rmtree(toolchain)
    assert run(venv.python, "-B", "-c", "pass").stderr == ""
    dsenv.detach(venv.python)
    assert venv.files() == before and os.listdir(tmp_path / "tools") == ["notes.txt"]


def test_what_is_no_patient(venv, create):
    assert "has a toolchain already" in cli("attach", "--python", create() / "bin/python", *A100, status=2).stderr
    write(venv.packages / "torch/__init__.py", "raise ImportError('libfoo.so: broken')")
    assert "libfoo.so: broken" in venv.attach(status=1).stderr
    shutil.rmtree(venv.packages / "deepspeed.dist-info")
    assert "has no deepspeed" in venv.attach(status=2).stderr
    assert not Path(venv.prefix, "dsenv-toolchain").exists()
