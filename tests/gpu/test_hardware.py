"""The whole proof on a real GPU, and each of its checks failing there. `make test-gpu` runs this."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from dsenv.cluster.job import Job
from dsenv.cluster.launcher import as_one_command
from dsenv.cluster.network_faults import exchange
from dsenv.errors import SurroundingsError
from dsenv.proof.node import NodeFacts, faults_of
from dsenv.proof.ranks import run_on_ranks
from dsenv.util import process
from dsenv.util.threads import cores, in_parallel
from tests.gpu.borrowed import Borrowed

pytestmark = pytest.mark.gpu

ENGINE = "deepspeed.runtime.engine"
AUTO = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "gradient_clipping": "auto"}
OFFLOAD = {"device": "cpu", "pin_memory": True}
NVME = {"device": "nvme", "nvme_path": "/nowhere"}


def wrapping(method, call):
    """Return code that replaces a method by `call`, in which `real` is the method."""
    return f"{method} = (lambda real: lambda self, *a, **k: {call})({method})"


def half_rate(optimizer):
    return wrapping(f"{optimizer}.__init__", "real(self, *a, **{**k, 'lr': k['lr'] / 2})")


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    return Borrowed(tmp_path_factory.mktemp("borrowed"))


@pytest.fixture(scope="module")
def build(borrowed):
    build = borrowed.build(borrowed.proof(with_ranks=True))
    assert build.level() == "gpu", build.output
    return build


@pytest.fixture
def train(borrowed, build):
    """Return the outcome of each training run on the GPU whose name starts so."""

    def train(start="training", configs=None, **env):
        proof = borrowed.proof(configs, env)
        project = proof.of_project(proof.device_after(build))
        planned = [one for one in project.plan.checks() if one.check.name.startswith(start)]
        if not planned:
            pytest.skip(f"nothing is installed for {start}")
        return shown(in_parallel(project.run_training, planned, min(cores(), project.device.room_for)))

    return train


@pytest.fixture
def on_ranks(borrowed, build):
    """Return the outcomes of two ranks by NCCL. If there is one GPU, they share it."""

    def on_ranks(**env):
        proof = borrowed.proof(env=env | ({} if len(build.gpus) > 1 else {"SHARE_GPU": "1"}))
        return shown(run_on_ranks(proof.of_project(replace(proof.device_after(build), count=2)), ""))

    return on_ranks


def shown(outcomes):
    for outcome in outcomes:
        print(outcome.status, outcome.check.name, f"{outcome.seconds} s", outcome.detail, *outcome.gaps, sep=" | ")
    return outcomes


def assert_passed(outcomes, detail=""):
    for outcome in outcomes:
        assert outcome.status == "passed" and detail in outcome.detail, outcome.output[-5000:]


@contextmanager
def filled(gpu, mebibytes_left):
    script = f"""import torch
held = torch.empty(torch.cuda.mem_get_info()[0] - ({mebibytes_left} << 20), dtype=torch.uint8, device="cuda")
print(flush=True); input()"""
    command = ["env", f"CUDA_VISIBLE_DEVICES={gpu['id']}", sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        try:
            yield {"CUDA_VISIBLE_DEVICES": gpu["id"]}
        finally:
            holder.kill()


class ThisMachine:
    timeout = 60

    def run(self, node, script, seconds, compiles=False):
        return process.run(["sh", "-s"], stdin=as_one_command(script), timeout=seconds)


class TestHealthy:
    def test_the_whole_proof_passes(self, borrowed, build):
        report = borrowed.proof(with_ranks=True).run(build)
        print(report.stack, *report.steps, *report.not_proven, sep="\n")
        steps = {step.name: step.detail for step in report.steps}
        assert report.passed and report.level == "gpu", report.log.read_text()[-5000:]
        assert "7 configs" in steps["training with DeepSpeed"]
        has_one_gpu = len(build.gpus) == 1
        assert any(gap.startswith("NCCL: gloo stood in") for gap in report.not_proven) == has_one_gpu

    def test_auto_precision_is_half(self, train):
        config = AUTO | {"zero_optimization": {"stage": 2, "overlap_comm": True}, "optimizer": {"type": "AdamW"}}
        assert_passed(train(configs={"auto.json": config}), "16")

    def test_fp16_with_everything_offloaded(self, train):
        zero = {"stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD}
        assert_passed(train(configs={"zero3.json": {"fp16": {"enabled": True}, "zero_optimization": zero}}), "fp16")

    def test_two_ranks_by_nccl(self, on_ranks):
        connected, trained = on_ranks()
        assert_passed([connected], "by nccl")
        assert_passed([trained], "7 configs")

    def test_a_nodes_part_in_the_job_across_nodes(self, borrowed):
        """This machine plays both nodes."""
        job = Job(ThisMachine(), borrowed.environment.python, {"SHARE_GPU": "1", "PYTHONPATH": ""}, 0, "", "nccl", 60)
        facts = NodeFacts(**job.ask("a", "describe", {"SHARE_GPU": ""}, with_torch=True, gpus=8))
        print(facts, *faults_of(facts, "nccl"), sep="\n")
        assert facts.gpus["gpus"] and any("libnccl" in file for file in facts.libraries)
        job.facts = {"a": facts, "b": facts}
        assert exchange(job, ("a", "b"), {}) == ""
        assert "no socket interface found" in exchange(job, ("a", "b"), {"NCCL_SOCKET_IFNAME": "none0"})

    def test_a_pair_of_rtx_4090s_on_an_old_driver(self, train, tmp_path, monkeypatch):
        smi = tmp_path / "nvidia-smi"
        smi.write_text("""#!/bin/sh
case "$1" in *count,name) printf '2, RTX 4090\\n2, RTX 4090\\n' ;; *) printf '535.183.01\\n535.183.01\\n' ;; esac""")
        smi.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        [outcome] = train("training with accelerate")
        assert_passed([outcome])
        assert "RTX 4000" in outcome.output

    def test_inside_another_job(self, train):
        job = {
            "PMI_FD": "9",
            "RANK": "3",
            "WORLD_SIZE": "8",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "SLURM_NTASKS": "8",
        }
        assert_passed(train("training with Trainer", **job))


class TestNvme:
    def test_it_swaps(self, tmp_path):
        if subprocess.run(["g++", "-E", "-xc++", "-include", "libaio.h", "/dev/null"], capture_output=True).returncode:
            pytest.skip("this machine has no libaio.h")
        borrowed = Borrowed(tmp_path, ops=("cpu_adam", "fused_adam", "async_io"))
        zero = {"stage": 3, "offload_optimizer": NVME, "offload_param": NVME}
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # else Trainer saves twice, which NVMe refuses
        proof = borrowed.proof({"nvme.json": AUTO | {"zero_optimization": zero}})
        project = proof.of_project(proof.device_after(borrowed.build(proof)))
        outcomes = shown(in_parallel(project.run_training, list(project.plan.checks()), cores()))
        assert_passed(outcomes, "NVMe")
        assert not [why for outcome in outcomes for _, why in outcome.gaps if "swapped nothing" in why]


class TestFailing:
    def test_each_step_of_the_proof(self, borrowed, build):
        def bad_flag(op):
            flags = f"real(self, *a) + ['--planted'] * (self.name == '{op}' and '-O3' in a[0])"
            return "deepspeed.ops.op_builder.builder:" + wrapping("OpBuilder.strip_empty_entries", flags)

        plants = {
            "import": "deepspeed:raise ImportError('planted')",
            "fused_adam": bad_flag("fused_adam"),
            "cpu_adam": bad_flag("cpu_adam"),
            "cpu_adam steps": "deepspeed.ops.adam.cpu_adam:" + half_rate("DeepSpeedCPUAdam"),
            "fused_adam steps": "deepspeed.ops.adam.fused_adam:" + half_rate("FusedAdam"),
            "ZeRO offload step": f"{ENGINE}:" + wrapping("DeepSpeedEngine.backward", "real(self, -a[0])"),
        }

        def failed_step(plant):
            proof = borrowed.proof(env={"PLANT": plant})
            failing = borrowed.build(replace(proof, runner=apart(proof.runner)))
            [step] = [step for step in failing.steps.values() if step.status == "failed"]
            print(step)
            return step.name

        def apart(runner):  # so that a spoilt build does not displace the good one
            folder = {"DSENV_KEEP": "TORCH_EXTENSIONS_DIR", "TORCH_EXTENSIONS_DIR": str(runner.scratch / "ops")}
            return replace(runner, env=runner.env | folder)

        assert in_parallel(failed_step, list(plants.values()), max(cores() // 2, 1)) == list(plants)

    def test_each_framework_with_a_wrong_gradient(self, train):
        doubled = wrapping("DeepSpeedEngine.backward", "real(self, a[0] * 2, *a[1:], **k)")
        for outcome in train(PLANT=f"{ENGINE}:{doubled}"):
            assert outcome.blame and outcome.blame.is_wrong_result, outcome.output[-5000:]

    @pytest.mark.parametrize(("method", "work"), [("save", "saving a"), ("load", "resuming from a")])
    def test_saving_and_resuming(self, train, method, work):
        plant = f"def {method}_checkpoint(*a, **k): 1 / 0\nDeepSpeedEngine.{method}_checkpoint = {method}_checkpoint"
        [outcome] = train("training with Trainer", PLANT=f"{ENGINE}:{plant}")
        assert outcome.blame.sentence.startswith(f"Training runs, but {work} checkpoint fails")

    def test_a_rank_that_crashes(self, train):
        plant = wrapping("DeepSpeedEngine.step", "__import__('ctypes').string_at(0)")
        [outcome] = train("training with DeepSpeed", PLANT=f"{ENGINE}:{plant}")
        assert outcome.detail == "a rank crashed: Segmentation fault"

    def test_nccl_on_a_wrong_interface(self, on_ranks):
        [outcome] = on_ranks(NCCL_SOCKET_IFNAME="none0")
        assert "They can with NCCL_SOCKET_IFNAME=lo" in outcome.blame.sentence

    def test_ranks_that_do_not_average(self, on_ranks):
        plant = wrapping("DeepSpeedEngine.backward", "real(self, a[0] * (1 - self.global_rank), *a[1:], **k)")
        connected, trained = on_ranks(PLANT=f"{ENGINE}:{plant}")
        assert connected.status == "passed" and trained.blame.is_wrong_result


class TestSurroundings:
    def test_cuda_cannot_start(self, borrowed, tmp_path, monkeypatch):
        with pytest.raises(SurroundingsError, match="CUDA_VISIBLE_DEVICES=99 names no GPU"):
            borrowed.build(borrowed.proof(env={"CUDA_VISIBLE_DEVICES": "99"}))
        (tmp_path / "libcuda.so.1").symlink_to(borrowed.environment.own / "lib/libcuda.so")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
        with pytest.raises(SurroundingsError, match="the toolkit's stub"):
            borrowed.build(borrowed.proof())

    def test_a_full_gpu_is_named_and_one_with_little_room_will_do(self, borrowed, build, train):
        with filled(build.gpus[0], 300) as only_it, pytest.raises(SurroundingsError, match=r"has only \d+ MiB free"):
            borrowed.build(borrowed.proof(env=only_it))
        with filled(build.gpus[0], 2600) as only_it:
            assert borrowed.build(borrowed.proof(env=only_it)).level() == "gpu"
            assert_passed(train("training with Trainer", **only_it))
