"""A stack of the kind that dsenv was started for, through nvidia's label, with a real nvcc 11.8 repacked on loopback."""

import shutil

import pytest

import dsenv
from tests.support.commands import cli, cli_json, hide_real_gpu, write
from tests.support.server import Server
from tools import cuda11

pytestmark = [pytest.mark.toolkits, pytest.mark.registries]


def test_torch_1_13_builds_its_ops_for_an_rtx_4090_from_the_label(tmp_path, monkeypatch):
    cuda11.write_label(cuda11.toolkit(tmp_path / "debian"), tmp_path / "channels" / cuda11.LABEL)
    shutil.rmtree(tmp_path / "debian")
    server = Server(tmp_path / "channels")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("DSENV_CHANNEL_URL", f"nvidia={server.url}/nvidia")
    for name in ("nvcc", "gcc", "g++"):
        write(hide_real_gpu(monkeypatch, tmp_path / "host") / name, "#!/bin/sh\nexit 1\n", executable=True)
    try:
        stack = ("--python", "3.10", "torch==1.13.1", "deepspeed==0.9.3")
        write("env.lock", cli("solve", "--gpu", "rtx 4090", "--driver", "525", *stack).stdout)
        lock = dsenv.read_lock("env.lock")
        assert (lock.stack.cuda_channel, lock.stack.gxx, lock.stack.evidence) == (cuda11.LABEL, "11", "derived")
        assert {"cuda-nvcc", "libcurand-dev"} <= {file.name for file in lock.conda if file.channel == cuda11.LABEL}
        report = cli_json("create")
        assert report["passed"] and report["level"] == "build"
        passed = " ".join(step["name"] for step in report["steps"] if step["status"] == "passed")
        assert "cpu_adam" in passed and "fused_adam" in passed
        assert "release 11.8, V11.8.89" in cli("run", "nvcc", "--version").stdout
        assert cli("check", "--online").returncode == 0
    finally:
        server.close()
        for heavy in ("cache", ".dsenv", "channels"):
            shutil.rmtree(tmp_path / heavy, ignore_errors=True)
