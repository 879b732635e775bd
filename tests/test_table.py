"""The table: its own soundness, overlays, rows read from artifacts, and the recorded builds."""

import sys

import pytest

import dsenv
from dsenv.table.load import load_table, read_data
from dsenv.util.files import data_file
from tests.conftest import point_at
from tests.support.commands import ROOT, cli_json, run, write
from tests.support.packages import Channel, Index
from tests.support.registry import nvcc_script
from tools.upkeep.matrix import read_entries
from tools.upkeep.page import builds_page
from tools.upkeep.refresh import MARK


def test_every_rule_has_a_reason_and_a_source(table):
    assert all(row.reason and row.source for row in (*table.rules, *table.caps, *table.defects))
    assert all(op in table.ops for rule in table.rules for op in rule.ops)


def test_every_model_name_finds_itself(table):
    assert all(table.find_gpu(gpu.name) == gpu for gpu in table.models())


def test_the_recorded_builds_agree_with_todays_table(table):
    builds, entries = read_data(data_file("builds.toml")), list(read_entries(data_file("matrix.toml"), table))
    assert [entry.name for entry in entries if not entry.agrees(builds.get(entry.kind, {}).get(entry.name, {}))] == []
    assert (ROOT / "docs/builds.md").read_text() == builds_page(builds)


def test_the_solver_refuses_each_forbidden_stack(table):
    for entry in read_entries(data_file("matrix.toml"), table):
        if entry.kind == "forbidden" and any(rule.name == entry.name for rule in table.rules):
            with pytest.raises(dsenv.NoFitError):
                dsenv.plan(entry.problem.target, entry.problem.request)


def test_an_overlay_adds_and_changes_rows():
    overlay = """format = 1
        gpu.Hopper.models."9.0" = ["Site Special"]
        [rule.site-policy]
        when = { torch = ">=2.9" }
        reason = "this site has not approved torch {torch}"
        source = "our wiki"
    """
    plan = cli_json("plan", "--gpu", "site special", "--table", write("site.toml", overlay))
    assert plan["torch"] == "2.8.0+cu128" and "has not approved torch 2.9.0" in plan["not_newer"][0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('toolkit."12.8".label = 3', 'toolkit."12.8".label: must be a string'),
        ('torch.linux-64."2.99.0" = { cuda = "13.2", glibc = "2.28" }', 'torch.linux-64."2.99.0".python: is missing'),
        ('torch.linux-64."2.10.0".archs = "8.x"', "archs: '8.x' is not a compute capability"),
        ('rule.torch-needs-gxx9.needs = { gcc = ">=9" }', "rule.torch-needs-gxx9.needs.gcc: 'gcc' is not one of"),
        ('rule.torch-needs-gxx9.when.torch = "2.1"', "rule.torch-needs-gxx9.when.torch: Invalid specifier"),
        ('rule.torch-needs-gxx9.reason = "{torch.__class__}"', "cannot be filled in"),
        ("rules = {}", "rules: is not a known key"),
        ("[rule", "is not valid TOML"),
    ],
)
def test_a_malformed_table_names_the_key(text, said):
    with pytest.raises(dsenv.InputError, match=said):
        load_table(write("site.toml", f"format = 1\n{text}\n"))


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
