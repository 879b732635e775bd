"""Reading what hostfiles, sinfo and nodes say. test_nodes.py runs the real programs."""

import pytest

import dsenv
from dsenv.cluster.slurm import parse_sinfo
from dsenv.cluster.ssh import parse_hostfile
from dsenv.cluster.survey import SCRIPT, parse_answer, why_no_answer
from dsenv.model.profile import read_profile
from dsenv.util import process
from tests.support.commands import SAMPLES, cli, run, stand_in_smi, write


def test_a_hostfile():
    assert parse_hostfile("# c\n a-1 slots=8 \n\nme@b.example.org\tslots = 2 # d\nc\na-1 slots=8", "f") == [
        "a-1",
        "me@b.example.org",
        "c",
    ]


@pytest.mark.parametrize("line", ["-oProxyCommand=id slots=1", "a;id slots=1", "$(id)", "a slots=many", "a b"])
def test_a_host_cannot_be_an_option_or_a_command(line):
    assert "hostfile:2: " in cli("detect", "--hostfile", write("hostfile", f"a slots=1\n{line}\n"), status=2).stderr


@pytest.mark.parametrize(
    ("line", "gres", "problem"),
    [
        ("n|mixed|64|515000|gpu:a100:4(S:0-1),shard:a100:32(S:0,1)|none", ("gpu:a100:1",), ""),
        ("n|allocated+|64|515000|gpu:8|none", ("gpu:1",), ""),
        ("n|idle|64|515000|gpu:1g.10gb:7(S:0),gpu:v100:1,mps:100|none", ("gpu:1g.10gb:1", "gpu:v100:1"), ""),
        ("n|idle|64|515000|(null)|none", (), ""),
        ("n|idle*|64|515000|gpu:0|none", (), "Slurm lists it as not responding"),
        ("n|drained|64|515000|(null)|bad GPU | ticket", (), "Slurm lists it as drained (bad GPU | ticket)"),
        ("n|idle~|64|515000|(null)|none", (), "Slurm lists it as powered down"),
    ],
)
def test_sinfo(line, gres, problem):
    node = parse_sinfo(f"sinfo: a warning\n{line}\n")["n"]
    assert (node.gres, node.problem) == (gres, problem)


@pytest.mark.parametrize("kind", ["smi", "old smi", "files", "wsl", "none"])
def test_a_node_is_detected_as_this_machine_would_be(host, table, kind):
    if kind == "files":
        write(
            host / "root/proc/driver/nvidia/version",
            "NVRM version: Kernel Module  535.183.01  Sun\nGCC version: 12.2.0",
        )
        for slot in "12":
            write(host / f"root/proc/driver/nvidia/gpus/{slot}/information", "Model: \t Tesla T4\nIRQ: 1\n")
    elif kind != "none":
        unknown = ["compute_cap", "mig.mode.current"] if kind == "old smi" else []
        stand_in_smi(host / "bin", [("Tesla T4", "7.5"), ("NVIDIA A100", "8.0", "Enabled")], "535.183.01", unknown)
    if kind == "wsl":
        write(host / "root/dev/dxg", "")
        write(host / "root/proc/sys/kernel/osrelease", "5.15-microsoft-standard-WSL2")
    machine = parse_answer("n", "Welcome!" + run("sh", "-c", SCRIPT).stdout, table).machine
    assert machine == dsenv.detect() and bool(machine.gpus) == (kind != "none")


def test_a_broken_driver_is_told_from_a_node_without_one(host, table):
    write(host / "bin/nvidia-smi", "#!/bin/sh\necho NVIDIA-SMI has failed\nexit 9\n", executable=True)
    assert parse_answer("n", run("sh", "-c", SCRIPT).stdout, table).smi_said == "nvidia-smi: NVIDIA-SMI has failed"
    assert not parse_answer("n", run("sh", "-c", SCRIPT.replace("nvidia-smi", "no-smi")).stdout, table).smi_said


def test_a_job_that_waited_and_then_failed_was_not_just_busy():
    said = "srun: job 7 queued and waiting for resources\nsrun: job 7 has been allocated resources\n"
    said += "slurmstepd: error: *** STEP 7.0 CANCELLED DUE TO TIME LIMIT ***\n"
    assert "TIME LIMIT" in why_no_answer(process.ProcessResult(143, "", said), 120)


def test_a_cluster_profile_of_format_1_opens_whole():
    gpu, cpu = read_profile(SAMPLES / "cluster-1.toml")
    assert (gpu.nodes, gpu.gpus[0].count, cpu.nodes, cpu.gpus) == (("gpu01", "gpu02"), 4, ("cpu01",), ())
    assert str(dsenv.plan(dsenv.target(machines=[SAMPLES / "cluster-1.toml"])).stack).startswith("torch 2.6")


def test_a_refusal_names_a_node_only_if_the_node_is_the_cause():
    def refusal(*requirements):
        with pytest.raises(dsenv.NoFitError) as caught:
            dsenv.plan(dsenv.target(machines=[SAMPLES / "cluster-1.toml"]), dsenv.Request(requirements=requirements))
        return caught.value.message

    assert refusal("torch==2.10.*", "deepspeed").startswith("Nothing fits cpu01 (no GPU")
    assert "gpu01" not in refusal("torch==2.6.*", "deepspeed==0.6.5")
