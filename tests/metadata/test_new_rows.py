"""Reading rows for releases that the table lacks, when solving and in `make refresh`."""

import sys

import pytest

from dsenv.util.files import data_file
from tests.conftest import point_at
from tests.support.commands import ROOT, cli_json, run, write
from tests.support.packages import Channel, Index
from tests.support.registry import nvcc_script
from tools.upkeep.refresh import MARK


@pytest.fixture
def future(tmp_path, serve, monkeypatch, table):
    """Registries with a torch, a DeepSpeed and an nvcc that the table has never seen."""
    root = tmp_path / "future"
    index = Index(root / "pypi/simple", root / "pypi/files", "/pypi/files")
    torch = {
        "padding": bytes(8 << 20),
        "torch/version.py": "cuda: str = '13.9'\n",
        "torch/lib/libtorch_python.so": b"\0sm_90\0sm_80 sm_90 sm_130 compute_130\0",
        "torch/utils/cpp_extension.py": "def flags():\n    supported_arches = ['8.0', '9.0', '9.0a', '13.0']\n",
    }
    for python in ("312", "313"):
        index.wheel("torch", "3.0.0", files=torch, tag=f"cp{python}-cp{python}-manylinux_2_28_x86_64", day="2027-03-01")
    index.wheel("torch", "3.0.0", files=torch, tag="cp314-cp314t-manylinux_2_28_x86_64")
    deepspeed = {
        "setup.py": "raise SystemExit('executed')\ninstall_requires.append('nvidia-ml-py')",
        "requirements/requirements.txt": "torch >= 3\nnumpy\n",
        "op_builder/builder.py": "cuda_minor_mismatch_ok = {13: ['13.8', '13.9']}\ndef cxx_args():\n    return ['-std=c++23']\n",
    }
    index.sdist("deepspeed", "1.0.0", files=deepspeed, day="2027-03-02")
    channel = Channel(root / "conda/conda-forge")
    header = "#if __GNUC__ > 17\n#error -- unsupported GNU version\n"
    for version in ("13.9", *(str(toolkit) for toolkit in table.toolkits if toolkit.conda_forge)):
        files = {
            "bin/nvcc": nvcc_script(version, "sm_80 sm_90 sm_130"),
            "targets/x86_64-linux/include/crt/host_config.h": header,
        }
        channel.add("cuda-nvcc-impl", f"{version}.1", files)
    channel.add("cuda-nvcc-impl", "14.0.1", depends=["not-published-yet"])
    channel.publish()
    server = serve(root)
    point_at(monkeypatch, server.url)
    return server


def test_a_pinned_release_newer_than_the_table_is_derived_with_a_warning(future):
    plan = cli_json("plan", "--gpu", "13.0", "--driver", "620", "torch==3.0.0", "deepspeed>=1")
    assert (plan["torch"], plan["cuda"], plan["deepspeed"], plan["evidence"]) == (
        "3.0.0+cu139",
        "13.9",
        "1.0.0",
        "derived",
    )
    assert sum("is not in dsenv's table" in warning for warning in plan["warnings"]) == 3
    assert sum(sent for _, _, sent in future.asked("torch-3.0.0")) < 2 << 20


def test_refresh_reads_rows_from_the_artifacts(future):
    path = write("compat.toml", data_file("compat.toml").read_text())
    before = path.read_text()
    refresh = (
        "env",
        f"PYTHONPATH={ROOT}",
        sys.executable,
        "-m",
        "tools.upkeep",
        "refresh",
        "--table",
        path,
        "--only-new",
    )
    diff = run(*refresh, "--check", status=1).stdout
    assert path.read_text() == before
    assert [line for line in diff.splitlines() if line.startswith('+"')] == [
        '+"13.9" = { targets = "8.0 9.0 13.0", gxx = "17" }',
        '+"3.0.0" = { cuda = "13.9", archs = "8.0 9.0 13.0", jit-archs = "8.0 9.0 13.0", python = "3.12 3.13", '
        'glibc = "2.28", released = "2027-03-01" }',
        '+"1.0.0" = { requires = "numpy nvidia-ml-py torch>=3", mixes = ["13.8 13.9"], std = "23", released = "2027-03-02" }',
    ]
    run(*refresh)
    assert path.read_text().partition(MARK)[0] == before.partition(MARK)[0]
    assert run(*refresh, "--check").stdout == ""
