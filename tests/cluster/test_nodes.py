"""Detecting, solving for and testing a cluster's nodes, through real Slurm and through real sshd."""

import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

import dsenv
from tests.support.commands import DSENV, cli, cli_json, run, start, write
from tests.support.daemons import PARTITIONS, wait_until
from tests.support.registry import PYTHON

pytestmark = pytest.mark.cluster


@pytest.fixture(params=["slurm", "ssh"])
def nodes_of(request, sandbox):
    """The options that name a partition's nodes."""
    if request.param == "slurm":
        request.getfixturevalue("slurm")
        return lambda partition: ["--slurm", partition]

    def options(partition):
        hostfile = write("hostfile", "".join(f"{name} slots=1\n" for name in PARTITIONS[partition].split(",")))
        return ["--hostfile", hostfile, "--launcher-args", f"-F {request.getfixturevalue('ssh_config')}"]

    return options


def jobs():
    return run("squeue", "--noheader", "--format=%j %T").stdout.splitlines()


def test_one_lock_fits_every_node_that_answers(nodes_of, mirror):
    detected = cli("detect", *nodes_of("gpu"))
    assert re.search(r"Left out down: .*(down \(repair\)|Connection refused)", detected.stderr)
    machines = dsenv.target(machines=[write("cluster.toml", detected.stdout)]).machines
    assert [(one.nodes, str(one.gpus[0].capability), str(one.driver)) for one in machines] == [
        (("a100-1", "a100-2"), "8.0", "535.183.01"),
        (("rtx-1", "rtx-2"), "8.9", "550.54.15"),
    ]
    direct = cli("solve", *nodes_of("gpu")).stdout
    assert direct == cli("solve", "--machine", "cluster.toml").stdout and "rtx-1" not in direct
    assert dsenv.read_lock(write("env.lock", direct)).stack.arch_list == ("8.0", "8.9")
    assert "unfit: k80 (Tesla K80" in cli("check", *nodes_of("mixed"), status=1).stdout


def test_the_two_nodes_that_cannot_share_a_stack_are_named(nodes_of):
    said = cli("solve", *nodes_of("mixed"), status=1).stderr
    assert re.search(
        r"(k80 \(Tesla K80.* and b200 \(NVIDIA B200|b200 \(NVIDIA B200.* and k80 \(Tesla K80).* cannot share a stack",
        said,
    )
    assert "a100-1" not in said and "rtx-1" not in said
    cli("plan", *nodes_of("mixed"), "--nodelist", "a100-1,b200")


def test_a_node_that_hangs_holds_up_no_other(nodes_of):
    began = time.monotonic()
    profile = cli_json("detect", *nodes_of("sick"), "--node-timeout", "6")
    assert time.monotonic() - began < 30
    assert [machine["nodes"] for machine in profile["machines"]] == [["a100-1"]]
    assert (
        profile["unreached"].keys() == {"hung", "down"} and profile["unreached"]["hung"] == "it did not answer in 6 s"
    )
    assert "error[no-nodes]" in cli("detect", *nodes_of("sick"), "--nodelist", "down", status=3).stderr


def test_verify_runs_once_on_each_kind_of_node(nodes_of, solve, create):
    create(solve(gpu=["a100", "4090"]))
    report = cli_json("verify", *nodes_of("gpu"), status=1)
    assert [(kind["nodes"], kind["tested"]) for kind in report["kinds"]] == [
        (["a100-1"], "a100-1"),
        (["a100-2"], "a100-2"),  # another CPU
        (["rtx-1", "rtx-2"], "rtx-1"),
    ]
    # Nothing in the tiny registries compiles, so each node comes back with the same real error.
    assert all("has no attribute 'cuda'" in kind["report"]["error"] for kind in report["kinds"])
    assert "capability 8.9" in Path(report["kinds"][2]["report"]["log"]).read_text()
    table = cli("verify", *nodes_of("mixed"), status=1).stdout
    assert re.search(r"failed +none +k80 +k80 +Tesla K80", table) and "The lock does not fit k80: " in table


def test_a_node_that_is_lost_in_the_proof_gives_way_to_its_like(nodes_of, solve, create):
    dies = "import os\nif 'rtx-1' in os.environ['DSENV_SYSTEM_ROOT']: os.kill(os.getppid(), 9); os._exit(1)"
    write(create(solve()) / f"lib/python{PYTHON}/site-packages/sitecustomize.py", dies)
    report = cli_json("verify", *nodes_of("rtx"), "--nodelist", "rtx-1,rtx-2", status=1)
    assert report["kinds"][0]["tested"] == "rtx-2" and "lost during the proof" in report["unreached"]["rtx-1"]
    assert not cli_json("verify", *nodes_of("rtx"), "--nodelist", "rtx-1", status=3)["passed"]


class TestSlurm:
    @pytest.fixture
    def busy(self, slurm):
        with subprocess.Popen(["srun", "-prtx", "-wrtx-1", "--exclusive", "-Jtraining", "sleep", "120"]) as job:
            wait_until(lambda: "training RUNNING" in jobs(), "the job")
            yield
            job.terminate()
        wait_until(lambda: not jobs(), "an empty queue")

    def test_a_busy_node_is_left_out_and_no_job_stays_queued(self, busy):
        profile = cli_json("detect", "--slurm", "rtx", "--node-timeout", "6")
        assert profile["unreached"] == {"rtx-1": "it was busy with other jobs for 6 s"}
        wait_until(lambda: jobs() == ["training RUNNING"], "dsenv's jobs to go", 10)

    def test_ctrl_c_cancels_the_jobs(self, busy):
        with start("detect", "--slurm", "rtx") as child:
            wait_until(lambda: "dsenv PENDING" in jobs(), "dsenv's job")
            child.send_signal(signal.SIGINT)
            assert child.wait(20) == 130
        wait_until(lambda: jobs() == ["training RUNNING"], "dsenv's jobs to go", 10)

    def test_inside_an_allocation_its_own_nodes_answer_too(self, slurm):
        allocation = ("salloc", "-prtx", "-wrtx-1", "--exclusive", "--gres=gpu:1")
        said = run(*allocation, *DSENV, "detect", "--slurm", "rtx", "--node-timeout", "20")
        assert all(name in said.stdout for name in ("rtx-1", "rtx-2", "b200")), said.stderr

    def test_slurms_own_refusals_are_passed_on(self, slurm):
        assert "The partitions are: gpu, rtx" in cli("detect", "--slurm", "gpus", status=2).stderr
        said = cli("detect", "--slurm", "rtx", "--launcher-args", "--constraint=nvlink", status=3).stderr
        assert "Invalid feature specification" in said
