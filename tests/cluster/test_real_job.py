"""From a login node to a running job: a real environment, carried over an air gap into real Slurm."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import SAMPLES, cli, cli_json, hide_real_gpu, run, write
from tests.support.daemons import free_ports, wait_until

pytestmark = [pytest.mark.job, pytest.mark.registries]

STEP = """
import json, os, torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
weights = torch.nn.Parameter(torch.ones(8))
weights.grad = torch.ones(8)
DeepSpeedCPUAdam([weights]).step()
os.write(1, f"\\nseen: {json.dumps([weights[0].item(), os.environ['CXX'], os.environ['TORCH_EXTENSIONS_DIR']])}\\n".encode())
"""


def seen(result):
    return [json.loads(line) for line in re.findall(r"(?m)^seen: (.*)", result.stdout)]


@pytest.fixture(scope="module")
def site(slurm, tmp_path_factory):
    """Solved and packed with a network. Created with no network, no cache, and no program but the shell's own."""
    root = tmp_path_factory.mktemp("site")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(root)
        hide_real_gpu(monkeypatch, root / "host")
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("DSENV_CACHE_DIR", str(root / "online"))
        try:
            write("cluster.toml", cli("detect", "--slurm", "rtx", "--nodelist", "rtx-[1-2]").stdout)
            cli("solve", "--machine", "cluster.toml", "-o", "env.lock")
            cli("pack", "-o", "env.bundle")
            shutil.rmtree(root / "online")
            monkeypatch.setenv("DSENV_CACHE_DIR", str(root / "cache"))
            for name in ("python", "python3", "uv", "gcc", "g++", "nvcc", "ninja", "git"):
                write(
                    root / "bare" / name,
                    f"#!/bin/sh\necho error: the host {name} was used >&2\nexit 1\n",
                    executable=True,
                )
            script = "tar -xOf env.bundle dsenv.tar | tar -x && dsenv-bundled/dsenv create --from env.bundle --json"
            bare = [
                "env",
                "-i",
                f"PATH={root}/bare:/usr/bin:/bin",
                f"HOME={root}/home",
                f"DSENV_CACHE_DIR={root}/cache",
                "MAX_JOBS=4",  # room for both ops at once, whatever this machine has
            ]
            write("report.json", run("unshare", "--net", *bare, "sh", "-c", script).stdout)
            os.remove("env.bundle")
            write("step.py", STEP)
            yield root
        finally:
            shutil.rmtree(root)


def test_the_bundle_installs_and_builds_with_no_network(site):
    report = json.loads(Path("report.json").read_text())
    steps = {step["name"]: step["detail"] for step in report["steps"]}
    assert (report["passed"], report["level"]) == (True, "build")
    assert steps["fused_adam for 8.9"] == "compiled for sm_89, linked and loaded"
    assert steps["cpu_adam for 8.9"] == "compiled, linked and loaded"  # by DeepSpeed's own recipe
    # `unshare --net` takes even the loopback interface away.
    assert "training under DeepSpeed: a job needs the loopback interface" in "\n".join(report["not_proven"])


def test_verify_builds_on_the_nodes_and_prints_a_table(site):
    table = run("dsenv-bundled/dsenv", "verify", "--slurm", "rtx", status=1).stdout
    assert re.search(r"passed +build +rtx-1 +rtx-1, rtx-2 +NVIDIA GeForce RTX 4090 \(8.9\) on driver 550", table)
    assert re.search(r"failed +none +b200 ", table) and "The lock does not fit b200" in table


def test_a_node_whose_gpu_torch_cannot_use_fails(site):
    device = write(Path(os.environ["SLURM_CONF"]).with_name("rtx-2") / "root/dev/nvidiactl", "")
    try:
        report = cli_json("verify", "--slurm", "rtx", "--nodelist", "rtx-2", status=1)
    finally:
        device.unlink()
    assert [(step["name"], step["status"]) for step in report["kinds"][0]["report"]["steps"]] == [("gpu", "failed")]


def test_two_ranks_train_through_slurm(site):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0]), "GLOO_SOCKET_IFNAME": "lo"}
    job = (
        "srun",
        "-prtx",
        "-wrtx-[1-2]",
        "-N2",
        "-n2",
        "--gres=gpu:1",
        site / ".dsenv/bin/python",
        SAMPLES / "zero_job.py",
    )
    first, second = seen(run(*job, env=rendezvous | {"CXX": "false", "CUDA_HOME": "/nowhere"}, timeout=600))
    assert {first["node"], second["node"]} == {"rtx-1", "rtx-2"} and first["weights"] == second["weights"]
    for rank in (first, second):
        assert (rank["ranks"], rank["optimizer"]) == (2, "DeepSpeedCPUAdam") and rank["losses"][-1] < rank["losses"][
            0
        ] / 2
        assert rank["environ"]["CUDA_HOME"] == f"{site}/.dsenv/.generations/00001"
    assert first["losses"] != second["losses"]
    assert len(os.listdir(".dsenv/dsenv/extensions")) == 2  # the login node's CPU, and theirs


def test_the_deepspeed_launcher_passes_the_settings_on_and_nothing_is_compiled(site):
    def objects():
        return {path: path.stat().st_mtime_ns for path in site.glob(".dsenv/dsenv/extensions/*/*/*.o")}

    before = objects()
    launcher = (".dsenv/bin/deepspeed", "--num_accelerators=1", f"--master_port={free_ports(1)[0]}")
    [(weight, compiler, _)] = seen(
        run(*launcher, "step.py", env={"CXX": "false", "DSENV_SYSTEM_ROOT": ""}, timeout=300)
    )
    assert weight < 1 and compiler.startswith(f"{site}/.dsenv/.generations/00001/bin/") and before == objects() != {}


def test_eight_ranks_start_at_once_in_a_read_only_environment_after_a_killed_build(site):
    read_only = ["unshare", "--mount", "sh", "-c", 'mount --bind -o ro .dsenv .dsenv && exec "$@"', "sh"]
    env = {"DSENV_SYSTEM_ROOT": ""}
    command = [*read_only, site / ".dsenv/bin/python", "step.py"]
    with subprocess.Popen(command, env=os.environ | env | {"DSENV_REUSE_OPS": "0"}, start_new_session=True) as build:
        wait_until(lambda: list(site.glob("cache/extensions/*/*/cpu_adam/.ninja_log")), "the compilers", 120)
        run("pkill", "-KILL", "--session", build.pid)
    assert build.returncode == -signal.SIGKILL and list(site.glob("cache/extensions/*/*/cpu_adam/lock"))

    torchrun = (
        ".dsenv/bin/torchrun",
        "--nproc-per-node=8",
        "--master-addr=127.0.0.1",
        f"--master-port={free_ports(1)[0]}",
    )
    result = run(*read_only, *torchrun, "step.py", env=env | {"CXX": "false"}, timeout=600)
    assert len(seen(result)) == 8 and result.stderr.count("takes it over") == 1
    assert all(weight < 1 and folder.startswith(f"{site}/cache/extensions/") for weight, _, folder in seen(result))
