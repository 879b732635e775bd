"""One real environment from the real registries, made on a hostile host, and real faults in it."""

import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.version import Version

import dsenv
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site
from dsenv.metadata.releases import ReleaseReader
from dsenv.proof.checks.probe import Task
from dsenv.proof.ops.build import OpsBuild
from dsenv.proof.runner import LocalRunner
from dsenv.util.progress import SILENT
from tests.support.commands import DSENV, cli, cli_json, run, write
from tests.support.packages import sha256

pytestmark = pytest.mark.real


@contextmanager
def nvcc_replaced(project, script=None):
    nvcc = project / ".dsenv/bin/nvcc"
    kept = nvcc.rename(nvcc.with_name("nvcc-kept"))
    try:
        if script:
            write(nvcc, script, executable=True)
        yield
    finally:
        kept.replace(nvcc)


def failure(*arguments):
    report = cli_json("verify", *arguments, status=1)
    assert (report["passed"], report["level"]) == (False, "none")
    assert report["error"] in Path(report["log"]).read_text() and "ds_opt_adam" not in report["error"]
    return report["findings"][0]["code"], report["error"]


def test_the_proof_passes_and_says_what_it_did_not_prove(project):
    report = json.loads((project / "report.json").read_text())
    steps = {step["name"]: step for step in report["steps"]}
    assert (report["passed"], report["level"], report["stack"]["evidence"]) == (True, "build", "built")
    assert "sm_89" in steps["fused_adam for 8.9"]["detail"] and "sm_86" in steps["torch code for 8.9"]["detail"]
    assert steps["cpu_adam steps"]["status"] == "passed" and steps["gpu"]["status"] == "skipped"
    assert steps["cpu_adam for 8.9"]["detail"] == "compiled, linked and loaded"
    assert "running on a GPU" in report["not_proven"][0]


def test_the_proof_leaves_nothing_in_shared_memory(project):
    start, end = ((project / name).stat().st_mtime for name in ("env.lock", "report.json"))
    left = [path for path in Path("/dev/shm").glob("deepspeed*") if start < path.stat().st_mtime < end]
    assert start < end and not left


@pytest.mark.faults
@pytest.mark.parametrize(("size", "status"), [("64m", "passed"), ("8m", "skipped")])
def test_the_shared_memory_of_a_container_is_not_blamed_on_the_packages(project, size, status):
    script = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && "$@"'
    said = run("unshare", "--mount", "sh", "-c", script, "sh", *DSENV, "create", "-p", project / size, "--json")
    shutil.rmtree(project / size)
    steps = {step["name"]: step for step in json.loads(said.stdout)["steps"]}
    assert steps["training with DeepSpeed"]["status"] == status


def test_the_lock_is_short_and_the_toolchain_lean(project):
    assert len((project / "env.lock").read_text().splitlines()) < 250
    assert not [
        file.name for file in dsenv.read_lock("env.lock").conda if file.name.startswith(("libcublas", "libcus"))
    ]


def test_an_extension_that_needs_torch_was_built_with_the_environments_toolchain(project):
    said = run(project / ".dsenv/bin/python", "-c", "import torch, tiny_cuda; print(tiny_cuda.built_with())")
    stack = dsenv.read_lock("env.lock").stack
    assert said.stdout.strip() == f"nvcc {stack.cuda}, g++ {stack.gxx}, torch {stack.torch.partition('+')[0]}"


FIRST_STEP = """
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
weights = torch.nn.Parameter(torch.ones(8))
weights.grad = torch.ones(8)
optimizer = DeepSpeedCPUAdam([weights])
optimizer.step()
print("loaded", optimizer.ds_opt_adam.__file__)
"""


def test_what_is_proven_is_what_the_job_runs(project):
    """A job loads the proof's library, and that is byte for byte what DeepSpeed builds when left alone."""

    def first_step(**env):
        said = run(project / ".dsenv/bin/python", "-c", FIRST_STEP, env=env).stdout
        return Path(re.search(r"(?m)^loaded (.+)", said)[1])

    def compiled():
        return {path.name: sha256(path) for path in (library, *library.parent.glob("*.o"))}

    [library] = (project / ".dsenv/dsenv").resolve().glob("extensions/*/cpu_adam/*.so")
    proven, written = compiled(), library.stat().st_mtime_ns
    assert first_step() == library and library.stat().st_mtime_ns == written

    shutil.rmtree(library.parent)
    assert first_step() == library and compiled() == proven
    assert not (library.parent / ".ninja_log").exists()  # linked from the kept objects

    shutil.rmtree(library.parent)
    assert first_step(DSENV_REUSE_OPS="0") == library and compiled() == proven
    assert (library.parent / ".ninja_log").exists()  # compiled by DeepSpeed's own build file


def test_a_cuda_library_that_ctypes_finds_also_loads_without_torch(project):
    script = "import ctypes.util; ctypes.CDLL(ctypes.util.find_library('nvrtc')).nvrtcVersion"
    run(project / ".dsenv/bin/python", "-c", script)


def test_the_zero_step_of_the_gpu_level_runs_on_the_cpu(project, tmp_path):
    task = Task(ops={"cpu_adam": "CPUAdamBuilder"}, reuse=True, zero=True)
    smoke = OpsBuild(project / ".dsenv/bin/python", task, LocalRunner(tmp_path), SILENT)
    smoke.probe("ZeRO", task)
    assert smoke.status("ZeRO offload step") == "passed", smoke.output


def details(*arguments):
    report = cli_json("create", *arguments)
    return report["repeated"], {step["name"]: step["detail"] for step in report["steps"]}


def test_another_environment_reuses_the_ops_and_still_checks_them(project):
    lock = dsenv.read_lock("env.lock")
    recipes = tuple(recipe for recipe in lock.recipes if recipe.package == "deepspeed")
    plain = replace(lock, direct=(), recipes=recipes, request=dsenv.Request())
    dsenv.write_lock(plain, "plain.lock")
    repeated, steps = details("plain.lock", "-p", "other")
    assert not repeated and steps["fused_adam for 8.9"] == "reused an earlier build for sm_89, linked and loaded"
    assert steps["cpu_adam for 8.9"].startswith("reused") and "match torch.optim.AdamW" in steps["cpu_adam steps"]
    library = next(project.glob("other/dsenv/extensions/*/cpu_adam/*.so")).read_bytes()
    assert (
        b"/other/.generations/00001/lib\0" in library and b"/.dsenv/.generations/00001/lib\0" not in library
    )  # its search path
    assert details("plain.lock", "-p", "other") == (True, steps)

    header = project / f"other/lib/python{lock.stack.python}/site-packages/deepspeed/ops/csrc/includes/cpu_adam.h"
    header.unlink()
    header.write_text("#include <a-header-that-was-edited.h>\n")
    load = "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
    assert "a-header-that-was-edited.h" in run("other/bin/python", "-c", load, status=1).stderr


def trained_with(report, framework):
    """The settings with which that framework's run of ds.json has passed."""
    passed = {step["name"]: step["detail"] for step in report["steps"] if step["status"] == "passed"}
    return passed[f"training with {framework} and ds.json"].split(";")[0]


@pytest.mark.faults
def test_a_project_is_steered_proven_and_repaired(project, monkeypatch):
    """Lightning 1.9 needs a setuptools that a rule knows of. No rule knows that Flask 2.0 needs Werkzeug 2."""
    write("app/requirements.txt", "pytorch-lightning==1.9.5\ntransformers\naccelerate\npeft\nflask==2.0.3\n")
    write("app/ds.json", '{"train_batch_size": 512, "zero_optimization": {"stage": 1}, "bf16": {"enabled": true}}')
    monkeypatch.chdir("app")
    cli("solve", "-r", "requirements.txt", "--ds-config", "ds.json", "-o", "env.lock")
    assert "setuptools<82" in dsenv.read_lock("env.lock").stack.constraints

    report = cli_json("create", status=1)
    assert [step["name"] for step in report["steps"] if step["status"] == "failed"] == ["import flask"]
    assert re.fullmatch(r"flask 2.0.3 and werkzeug 3\S+ are at odds.", report["findings"][0]["message"])

    repair = cli_json("fix")
    assert [added["requirement"] for added in repair["added"]] == ["werkzeug<3"]
    # The pin has brought partners of its own time, which can run DeepSpeed only on a GPU.
    frameworks = ("accelerate", "Trainer", "peft or trl")
    assert trained_with(repair["report"], "DeepSpeed").startswith("ZeRO-1 with bf16")
    assert {trained_with(repair["report"], framework) for framework in frameworks} == {"no DeepSpeed"}
    assert any("accelerate 0.18.0 can do that only on a GPU" in gap for gap in repair["report"]["not_proven"])

    report = cli_json("add", "transformers>=4.50", "accelerate>=1.4", "peft>=0.15")["report"]
    assert all(trained_with(report, framework).startswith("ZeRO-1") for framework in frameworks)
    assert "ds.json's bf16 with accelerate, which is tried only on a GPU" in report["not_proven"]
    cli("run", "python", "-c", "import flask, pytorch_lightning")
    shutil.rmtree(".dsenv")


def test_it_fails_without_nvcc(project):
    with nvcc_replaced(project):
        code, error = failure()
    assert code == "nvcc-missing" and "nvcc" in error


def test_it_fails_with_an_nvcc_of_another_major_version(project):
    ReleaseReader(DownloadCache(load_site())).install_nvcc(Version("13.0"), project / "cuda-13")
    with nvcc_replaced(project, f'#!/bin/sh\nexec {project}/cuda-13/bin/nvcc "$@"\n'):
        code, error = failure()
    assert code == "nvcc-torch-mismatch" and "CUDA version 13.0 does not match" in error


def test_it_fails_for_a_target_that_nvcc_cannot_compile_for(project):
    code, error = failure("--gpu", "b300")
    assert code == "nvcc-too-old-for-gpu" and "Unsupported gpu architecture 'compute_103'" in error
