"""The attributes, JSON keys, error codes and exit statuses that programs rely on. None may be taken away."""

import sys
from dataclasses import replace

import pytest

import dsenv
from tests.support.commands import ROOT, SAMPLES, cli, cli_json, run, stand_in_smi, write
from tests.support.registry import PYTHON

FAILED_LOG = ROOT / "tests/cases/founding-2-nvcc110-ampere/input.txt"


def test_no_submodule_hides_a_public_name():
    code = """
import importlib, inspect, pkgutil, dsenv
for module in pkgutil.iter_modules(dsenv.__path__):
    if module.name != "__main__":
        importlib.import_module(f"dsenv.{module.name}")
print(*(name for name in dsenv.__all__ if inspect.ismodule(getattr(dsenv, name))))
"""
    assert run(sys.executable, "-c", code).stdout.split() == []


def test_the_errors_keep_their_family_and_exit_statuses():
    kinds = (dsenv.NoFitError, dsenv.InputError, dsenv.SurroundingsError)
    assert [kind.exit_status for kind in kinds] == [1, 2, 3]
    assert all(issubclass(kind, dsenv.DsenvError) for kind in kinds)


@pytest.fixture
def hostfile(host):
    """A cluster of one node with an RTX 4090, which is this machine."""
    stand_in_smi(host / "bin", [("NVIDIA GeForce RTX 4090", "8.9")], "535.183.01")
    write(host / "bin/ssh", "#!/bin/sh\nexec sh -s\n", executable=True)
    return write("hostfile", "node-1 slots=1\n")


def lacking(thing, attributes):
    return [name for name in attributes.split() if not hasattr(thing, name)]


def test_what_the_functions_return_keeps_its_attributes(solve, create, hostfile):
    sample = dsenv.read_lock(SAMPLES / "format-1.lock")
    machine = sample.target.machines[0]
    diagnosis = dsenv.doctor(FAILED_LOG)
    create(solve())
    cluster = dsenv.Cluster(hostfile=hostfile)
    survey, verified = dsenv.survey(cluster), dsenv.verify_cluster(cluster)
    dsenv.write_lock(replace(sample, inputs_digest="0" * 64), "stale.lock")
    expected = [
        (machine.gpus[0], "name capability count mig"),
        (machine.gpus[0].capability, "major minor runs_on"),
        (machine.driver, "text wsl branch version"),
        (sample.conda[0], "channel subdir file sha256 name version build source"),
        (sample.pypi[0], "index file sha256 name version is_wheel source"),
        (sample.direct[0], "name version git ref commit url path sha256 subdirectory editable source is_wheel"),
        (sample.recipes[0], "package tools with_environment"),
        (dsenv.check("stale.lock")[0], "code message"),
        (diagnosis, "findings known remedy environment has_error to_json"),
        (diagnosis.findings[0], "code severity message evidence fix"),
        (diagnosis.remedy, "target request stack changes command"),
        (survey, "nodes machines unreached"),
        (survey.nodes[0], "name machine cpu"),
        (verified, "packages kinds unreached failed passed to_json"),
        (verified.kinds[0], "machine cpu node report"),
        (verified.packages, "name status detail seconds"),
    ]
    assert [lacking(thing, attributes) for thing, attributes in expected] == [[]] * len(expected)
    report = verified.kinds[0].report
    words = (report.level, report.steps[0].status, diagnosis.findings[0].severity, sample.stack.evidence)
    assert [f"{word}" for word in words] == list(words) == ["none", "failed", "error", "derived"]


def assert_has(data, keys):
    assert set(keys.split()) <= data.keys()


STACK = (
    "python torch torch_index cuda cuda_label cuda_channel gxx deepspeed constraints evidence min_driver torch_archs "
    "arch_list ops reasons"
)
MACHINE = "platform glibc driver gpus"
REPORT = "passed level not_proven steps error findings log prefix stack kept_previous added repeated"
STEP = "name status detail seconds"


class TestJson:
    def test_detect(self, hostfile):
        profile = cli_json("detect")
        assert_has(profile, f"format {MACHINE}")
        assert_has(profile["gpus"][0], "name capability")
        cluster = cli_json("detect", "--hostfile", hostfile)
        assert_has(cluster, "format machines unreached")
        assert_has(cluster["machines"][0], f"nodes {MACHINE}")

    def test_plan(self):
        plan = cli_json("plan", "--gpu", "h100")
        assert_has(plan, f"{STACK} machines assumptions not_newer warnings")
        assert_has(plan["machines"][0], MACHINE)
        assert_has(plan["reasons"], "torch deepspeed cuda gxx python")

    def test_create_and_verify(self, solve, hostfile):
        dsenv.write_lock(solve(), "env.lock")
        for command in ("create", "verify"):
            report = cli_json(command, status=1)
            assert_has(report, REPORT)
            assert_has(report["stack"], STACK)
            assert all(step.keys() == set(STEP.split()) for step in report["steps"])
        cluster = cli_json("verify", "--hostfile", hostfile, status=1)
        assert_has(cluster, "passed packages unreached kinds")
        assert_has(cluster["packages"], STEP)
        assert_has(cluster["kinds"][0], "nodes machine cpu tested report")
        assert_has(cluster["kinds"][0]["report"], REPORT)

    def test_check_and_diff(self):
        checked = cli_json("check", SAMPLES / "format-1.lock", status=1)
        assert_has(checked, "ok problems")
        assert_has(checked["problems"][0], "code message")
        difference = cli_json("diff", SAMPLES / "format-1.lock", ROOT / "envs/h100-580.lock")
        assert_has(difference, "changed headlines sections")
        assert list(difference["sections"])[:6] == ["stack", "machines", "inputs", "pypi", "conda", "build tools"]
        assert_has(difference["sections"]["pypi"][0], "name old new")

    def test_doctor(self):
        diagnosis = cli_json("doctor", FAILED_LOG, status=1)
        assert_has(diagnosis, "findings known solve")
        assert_has(diagnosis["findings"][0], "code severity message evidence fix")

    def test_pack_and_cache(self, solve):
        dsenv.write_lock(solve(), "env.lock")
        assert_has(cli_json("pack", "-o", "env.bundle", "--no-dsenv"), "bundle bytes sha256")
        cache = cli_json("cache")
        assert_has(cache, "path parts")
        for parts in (cache["parts"], cli_json("cache", "prune")["removed"]):
            assert_has(parts, "downloads unpacked built indexes logs")
            assert_has(parts["downloads"], "entries bytes shared")

    def test_an_error(self):
        assert_has(cli_json("plan", status=2)["error"], "code message hint")


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        (["plan", "--gpu", "5090", "torch==2.4.*"], 1, "no-stack"),
        (["solve", "--gpu", "a100", "--python", PYTHON, "no-such-package"], 1, "pypi-conflict"),
        (["solve", "--gpu", "a100", "--conda", "no-such-package"], 1, "conda-conflict"),
        (["plan", "--no-such-flag"], 2, "usage"),
        (["plan"], 2, "no-gpu"),
        (["plan", "--gpu", "h1000"], 2, "unknown-gpu"),
        (["plan", "--gpu", "h100", "torch=2"], 2, "bad-requirement"),
        (["plan", "--gpu", "h100", "-r", "garbage"], 2, "bad-input"),
        (["plan", "--table", "garbage"], 2, "bad-table"),
        (["plan", "--machine", "garbage"], 2, "bad-machine"),
        (["check", "garbage"], 2, "bad-lock"),
        (["check", "newer.lock"], 2, "newer-format"),
        (["check", "nowhere.lock"], 2, "file-not-found"),
        (["create", "--from", "garbage"], 2, "bad-bundle"),
        (["create", SAMPLES / "format-1.lock", "-p", "."], 2, "prefix-not-empty"),
        (["detect", "--hostfile", "garbage"], 2, "bad-hostfile"),
        (["run", "true"], 2, "no-environment"),
        (["export", ROOT / "envs/h100-580.lock", "-f", "pylock", "--offline"], 3, "offline"),
        (["solve", "--gpu", "a100", "--index-url", "http://127.0.0.1:9/simple"], 3, "network"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_keeps_its_code_and_exit_status(mirror, arguments, status, code):
    write("garbage", "not = a file ! of any kind\n")
    write("newer.lock", "format: 99\n")
    assert f"error[{code}]" in cli(*arguments, status=status).stderr
