"""What the table knows of particular GPUs, and of the builds on the PyTorch index."""

import pytest

import dsenv
from dsenv.table.load import load_table
from tests.support.commands import write


def plan(gpu, *requirements, driver="535", platform=None, **request):
    return dsenv.plan(
        dsenv.target(gpu, driver=driver, platform=platform), dsenv.Request(requirements=requirements, **request)
    )


class TestCautions:
    @pytest.mark.parametrize(
        ("gpu", "pin", "torch", "library"),
        [
            ("4090", "torch==2.0.1", "2.0.1+cu118", "cuFFT"),
            ("L4", "torch<2.1", "2.0.1+cu118", "cuFFT"),
            ("NVIDIA H20-3e", "torch==2.4.1", "2.4.1+cu124", "cuBLAS"),
            ("h20", "torch==2.1.*", "2.1.2+cu118", "cuBLAS"),
        ],
    )
    def test_another_build_of_the_same_release_is_taken(self, gpu, pin, torch, library):
        planned = plan(gpu, pin)
        assert (planned.stack.torch, planned.stack.torch_index, planned.warnings) == (torch, "pytorch", ())
        assert library in planned.stack.reasons["torch"]

    def test_also_beside_other_packages(self, mirror):
        assert plan("4090", "torch==2.0.1", "plain").stack.torch == "2.0.1+cu118"

    @pytest.mark.parametrize(
        ("gpu", "pin", "index", "said"),
        [
            ("4090", "torch==2.0.1", "pypi", "cuFFT"),
            ("4090", "torch==1.13.1", "", "cuFFT"),
            ("h20", "torch==2.3.1+cu121", "", "--override nvidia-cublas-cu12==12.4.5.8"),
        ],
    )
    def test_a_build_that_must_stay_gets_a_warning(self, gpu, pin, index, said):
        planned = plan(gpu, pin, torch_index=index)
        assert planned.stack.torch_index == "pypi" and [said in warning for warning in planned.warnings] == [True]

    def test_other_gpus_and_a_cured_build_are_left_alone(self):
        cured = plan("h20", "torch==2.3.1", overrides=["nvidia_cublas_cu12==12.3.4.1"])
        for planned in (cured, plan("h100", "torch==2.3.1"), plan("h200", "torch==2.3.1")):
            assert (planned.stack.torch, planned.warnings) == ("2.3.1+cu121", ())
        assert plan("a100", "torch==2.0.1").stack.torch == "2.0.1+cu117"

    def test_one_h20_among_h100s_counts(self):
        assert plan(["h100", "h20"], "torch==2.4.1").stack.torch == "2.4.1+cu124"

    def test_a_caution_must_be_about_torch(self):
        overlay = write("site.toml", 'format = 1\n[caution.x]\nwhen = {gxx = "<9"}\nreason = "r"\nsource = "s"\n')
        with pytest.raises(dsenv.InputError, match="must name torch"):
            load_table(overlay)


@pytest.mark.parametrize(
    ("gpu", "platform", "torch"),
    [
        ("h100", "linux-64", "2.9.1+cu129"),
        ("h100", "linux-64", "2.10.0+cu129"),
        ("gh200", "linux-aarch64", "2.6.0+cu126"),
        ("a100", "linux-aarch64", "2.9.1+cu128"),
        ("gh200", "linux-aarch64", "2.10.0+cu129"),
    ],
)
def test_builds_that_the_pytorch_index_has(gpu, platform, torch):
    assert plan(gpu, f"torch=={torch}", driver="575", platform=platform).stack.torch == torch


def test_arms_first_cu128_has_no_code_for_an_a100():
    with pytest.raises(dsenv.NoFitError, match=r"machine code for 9\.0"):
        plan("a100", "torch==2.7.1+cu128", driver="575", platform="linux-aarch64")


@pytest.mark.parametrize("gpu", ["8.7", "Orin (nvgpu)", "Jetson AGX Xavier"])
def test_a_jetson_does_not_run_its_familys_code(gpu):
    with pytest.raises(dsenv.NoFitError) as refusal:
        plan(gpu, driver="540", platform="linux-aarch64")
    assert "Jetson" in refusal.value.hint


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *[(name, "8.9") for name in ("4090D", "RTX 4090 D", "L2", "NVIDIA RTX6000-Ada-48Q", "RTX 3050 A Laptop GPU")],
        *[(name, "8.0") for name in ("A100X", "GRID A100D-80C", "GRID A100DX-40C", "AX800", "NVIDIA PG506-232")],
        *[(name, "8.6") for name in ("A10M", "RTX A1000", "RTX 3050Ti Laptop GPU", "3050", "NVIDIA RTXA6000-48Q")],
        *[(name, "7.5") for name in ("GRID RTX6000P-4Q", "RTX 8000", "Quadro RTX 5000", "GRID T4-8Q")],
        ("GRID V100D-32Q", "7.0"),
        ("H100XM-80C", "9.0"),
        ("RTX 6000D", "12.0"),
        ("5090d", "12.0"),
        ("NVIDIA Thor", "11.0"),
        ("Tesla M4", "5.2"),
    ],
)
def test_names_of_gpus(name, capability):
    assert str(dsenv.target(name).gpus[0].capability) == capability


@pytest.mark.parametrize("name", ["RTX 6000", "rtx5000", "NVIDIA RTX 4000"])
def test_a_name_of_several_generations_is_not_guessed(name):
    with pytest.raises(dsenv.InputError, match=r"Quadro RTX \d000 \(7\.5\).*Ada \(8\.9\).*PRO"):
        dsenv.target(name)


@pytest.mark.parametrize(
    ("name", "maker"),
    [("mi300x", "AMD"), ("MI250", "AMD"), ("RX 7900 XTX", "AMD"), ("gaudi2", "Intel"), ("Apple M4", "Apple")],
)
def test_another_makers_accelerator_is_named_for_what_it_is(name, maker):
    with pytest.raises(dsenv.InputError, match=f"made by {maker}") as refusal:
        dsenv.target(name)
    assert "Did you mean" not in refusal.value.hint


@pytest.mark.parametrize(("platform", "system"), [("osx-arm64", "macOS"), ("win-64", "Windows")])
def test_another_system_is_named_for_what_it_is(platform, system):
    with pytest.raises(dsenv.InputError, match=f"is {system}.*not supported"):
        dsenv.target("a100", platform=platform)
