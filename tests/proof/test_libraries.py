"""After installing, each library's needs are met, and extensions have code for each target GPU."""

import pytest

import dsenv
from tests.support.elf import library
from tests.support.packages import Index


@pytest.fixture
def prove(solve, ops_pass, tmp_path):
    def prove(libraries, **request):
        files = {"fast/__init__.py": ""} | {f"fast/{name}": content for name, content in libraries.items()}
        wheel = Index(tmp_path / "pages", tmp_path / "wheels", "").wheel("fast", "1", files=files)
        report = dsenv.create(solve(str(wheel), **{"skip_imports": ["deepspeed"]} | request))
        [step] = [step for step in report.steps if step.name.startswith("libraries")]
        return step, [gap for gap in report.not_proven if gap.startswith("a part of")]

    return prove


def test_needs_are_met_by_other_wheels_the_system_and_the_driver(prove):
    libraries = {
        "_C.so": library("libcublas.so.12", "libc.so.6", "libcuda.so.1", archs=["80", "90"]),
        "core_4.so": library("libavutil.so.1"),
        "core_5.so": library("libc.so.6"),
        "plugin.so": library("libmpi.so.40", "libcudart.so.12"),
    }
    step, gaps = prove(libraries)
    assert (step.status, gaps) == ("passed", []) and step.detail.endswith("code for each target GPU in fast")


@pytest.mark.parametrize(
    ("libraries", "words"),
    [
        ({"_C.so": library("libcudart.so.12"), "other.so": library()}, "fast/_C.so needs libcudart.so.12"),
        ({"_C.so": library("libmissing.so.1")}, "needs libmissing.so.1"),
        ({"_C.so": library(archs=["70", "90", "90+PTX"])}, "no machine code for RTX 4090 (8.9), only for 7.0, 9.0"),
    ],
)
def test_a_package_that_cannot_work_fails(prove, libraries, words):
    step, _ = prove(libraries)
    assert (step.name, step.status) == ("libraries of fast", "failed") and words in step.detail


def test_what_may_never_be_loaded_is_not_proven(prove):
    step, gaps = prove({"_C.so": library(archs=["75+PTX"]), "extra.so": library("libmissing.so.1")})
    assert step.status == "passed" and "libmissing.so.1" in gaps[0] and "must compile its PTX" in gaps[1]


def test_a_skipped_package_is_not_judged(prove):
    step, _ = prove({"_C.so": library("libmissing.so.1")}, skip_imports=["fast", "deepspeed"])
    assert step.status == "passed"
