import pynvml
import pytest

import dsenv
from dsenv.machine import readers
from dsenv.model.machine import Capability, Driver, Gpu
from dsenv.model.profile import dump_profile, read_profile
from tests.support.commands import SAMPLES, cli, cli_json, stand_in_smi, write


def gpus():
    return [(gpu.name, str(gpu.capability), gpu.count, gpu.mig) for gpu in dsenv.detect().gpus]


def test_nvml_comes_first(host, monkeypatch):
    stand_in_smi(host / "bin", [("Tesla T4", "7.5")], "535.54.03")

    def mig_mode(handle):
        if handle:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [1, 1]

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.95.05",
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": ["NVIDIA H100 80GB HBM3", "NVIDIA L4"].__getitem__,
        "nvmlDeviceGetCudaComputeCapability": [(9, 0), (8, 9)].__getitem__,
        "nvmlDeviceGetMigMode": mig_mode,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    assert gpus() == [("NVIDIA H100 80GB HBM3", "9.0", 1, True), ("NVIDIA L4", "8.9", 1, False)]
    assert dsenv.detect().driver == Driver("580.95.05")


def test_several_mixed_and_mig_gpus_between_warnings(host):
    a100 = ("NVIDIA A100-SXM4-80GB", "8.0", "Disabled")
    rows = [a100, a100, (*a100[:2], "Enabled"), ("Tesla V100-SXM2-16GB", "7.0")]
    stand_in_smi(host / "bin", rows, "550.54.15", before="WARNING: infoROM is corrupted at gpu 0000:00:04.0\n")
    assert gpus() == [(a100[0], "8.0", 2, False), (a100[0], "8.0", 1, True), ("Tesla V100-SXM2-16GB", "7.0", 1, False)]


def test_a_driver_without_compute_cap_is_answered_by_name(host):
    stand_in_smi(host / "bin", [("Tesla K80", "")], "470.256.02", unknown_fields=["compute_cap"])
    assert gpus() == [("Tesla K80", "3.7", 1, False)]
    stand_in_smi(host / "bin", [("Mystery 9", "")], "470.256.02", unknown_fields=["compute_cap"])
    with pytest.raises(dsenv.InputError, match="Mystery 9"):
        dsenv.detect()


@pytest.mark.parametrize(
    "line",
    [
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.144.03  Wed Nov 30 06:39:21 UTC 2024",
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.144.03  Release Build  (builder)",
    ],
)
def test_the_drivers_files_come_last(host, line):
    write(host / "root/proc/driver/nvidia/version", f"{line}\nGCC version:  gcc version 12.2.0\n")
    write(host / "root/proc/driver/nvidia/gpus/0000:01:00.0/information", "Model: \t\t NVIDIA RTX A6000\nIRQ: 1\n")
    assert gpus() == [("NVIDIA RTX A6000", "8.6", 1, False)]
    assert dsenv.detect().driver == Driver("550.144.03")


def test_wsl_has_its_own_nvidia_smi_and_driver_floors(host, monkeypatch):
    monkeypatch.setenv("PATH", str(host / "nowhere"))
    write(host / "root/proc/sys/kernel/osrelease", "5.15.153.1-microsoft-standard-WSL2\n")
    stand_in_smi(host / "root/usr/lib/wsl/lib", [("NVIDIA GeForce RTX 3080", "8.6")], "527.56")
    assert dsenv.detect().driver == Driver("527.56", wsl=True)
    assert dsenv.plan(dsenv.detect()).stack.cuda.startswith("11.")
    assert dsenv.plan(dsenv.target("8.6", driver="527.56")).stack.cuda.startswith("12.")


def test_a_mismatch_is_reported_as_that(host, monkeypatch):
    said = "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 550.144"
    write(host / "bin/nvidia-smi", f"#!/bin/sh\necho '{said}'\nexit 18\n", executable=True)
    write(host / "root/sys/module/nvidia/version", "535.183.01\n")
    error = cli_json("plan", status=3)["error"]
    assert error["code"] == "driver-library-mismatch"
    assert "535.183.01" in error["message"] and "550.144" in error["message"] and "reboot" in error["hint"]
    assert cli_json("plan", "--gpu", "a100")["machines"][0]["driver"] == "535"

    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    stand_in_smi(host / "bin", [("Tesla T4", "7.5")], "535.54.03")
    with pytest.raises(dsenv.SurroundingsError, match="mismatch"):
        dsenv.detect()


def test_a_hung_nvidia_smi_is_given_up_on(host, monkeypatch):
    write(host / "bin/nvidia-smi", "#!/bin/sh\nsleep 600\n", executable=True)
    monkeypatch.setattr(readers, "SMI_SECONDS", 0.2)
    with pytest.raises(dsenv.InputError, match="no answer in time"):
        dsenv.target()


def test_no_gpu_is_an_error_that_shows_how_to_name_one():
    result = cli("solve", "--gpu", "auto", status=2)
    assert result.stdout == ""
    assert "error[no-gpu]" in result.stderr and "--gpu h100 --driver" in result.stderr


def test_a_profile_stands_for_its_machine(host):
    stand_in_smi(host / "bin", [("NVIDIA GeForce RTX 4090", "8.9")], "535.183.01")
    write("gpu.toml", cli("detect").stdout)
    assert read_profile("gpu.toml") == [dsenv.detect()]
    assert cli_json("plan", "--machine", "gpu.toml") == cli_json("plan")


def test_the_profile_of_format_1_opens():
    [machine] = read_profile(SAMPLES / "machine-1.toml")
    assert machine.driver == Driver("550.54.15") and str(machine.glibc) == "2.31"
    assert machine.gpus == (Gpu("NVIDIA A100-SXM4-80GB", Capability(8, 0), 8, True), Gpu("Tesla T4", Capability(7, 5)))
    assert read_profile(write("again.toml", dump_profile([machine]))) == [machine]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"2.31"', "2.31", "glibc: must be a string"),
        ('"7.5"', '"seven"', r"gpus\[1\].capability"),
        ("driver =", "drivr =", "drivr: is not a known key"),
        ("format = 1", "format = 2", "has format 2"),
    ],
)
def test_a_bad_profile_names_the_key(old, new, said):
    with pytest.raises(dsenv.InputError, match=said):
        read_profile(write("gpu.toml", (SAMPLES / "machine-1.toml").read_text().replace(old, new)))


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *(
            (name, "8.9")
            for name in ("RTX 4090", "rtx4090", "4090", "8.9", "sm_89", "89", "NVIDIA L40S", "rtx-4070-ti")
        ),
        ("NVIDIA RTX 6000 Ada Generation", "8.9"),
        ("Quadro RTX 6000", "7.5"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "12.0"),
        ("a6000", "8.6"),
        ("A10", "8.6"),
        ("NVIDIA A100-PCIE-40GB", "8.0"),
        ("GeForce GTX TITAN X", "5.2"),
        ("TITAN X (Pascal)", "6.1"),
        ("980", "5.2"),
        ("sm_90a", "9.0"),
        ("sm_120", "12.0"),
    ],
)
def test_ways_to_name_a_gpu(name, capability):
    assert str(dsenv.target(name).gpus[0].capability) == capability


@pytest.mark.parametrize(("gpu", "branch"), [("h100", "535"), ("k80", "470"), ("5090", "570"), ("b300", "580")])
def test_the_assumed_driver_runs_the_gpu_and_is_stated(gpu, branch):
    target = dsenv.target(gpu)
    assert target.machines[0].driver.text == branch
    assert f"Assuming driver branch {branch}" in target.assumptions[0]


def test_a_named_gpu_takes_the_detected_driver_if_that_runs_it(host):
    stand_in_smi(host / "bin", [("Tesla T4", "7.5")], "550.54.15")
    assert [machine.driver.text for machine in dsenv.target(["h100", "b200"]).machines] == ["550.54.15", "570"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--gpu", "h1000"], "Did you mean H100"),
        (["--gpu", "h100", "--driver", "12.4"], "not a driver version"),
        (["--gpu", "h100", "--glibc", "new"], "not a glibc version"),
        (["--gpu", "h100", "--platform", "win-64"], "linux-64"),
        (["--gpu", "h100", "--gpu", "none"], "cannot be combined"),
        (["--gpu", "h100", "torch=2.4"], "Write =="),
        (["--gpu", "h100", "--ops", "cpu_adm"], "cpu_adam"),
        (["--machine", "nowhere.toml"], "nowhere.toml"),
        (["--no-such-flag"], "--no-such-flag"),
    ],
)
def test_bad_usage_exits_with_2(arguments, said):
    assert said in cli("plan", *arguments, status=2).stderr
