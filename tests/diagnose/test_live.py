"""Examining an environment that cannot import torch. test_real_faults.py examines a real one."""

import sys

import pytest

import dsenv
from dsenv.diagnose.live import imports
from tests.support.commands import cli, run, write
from tests.support.elf import library


@pytest.fixture
def venv(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    write(packages / "torch/version.py", "__version__ = '2.1.2+cpu'\ncuda = None\n")
    return tmp_path / "venv/bin/python", packages


@pytest.mark.parametrize(
    ("code", "said"), [("import os; os.abort()", "signal 6"), ("import time; time.sleep(600)", "no result in time")]
)
def test_an_import_that_crashes_or_hangs_is_survived(venv, host, monkeypatch, code, said):
    python, packages = venv
    write(packages / "torch/__init__.py", code)
    for name in ("ninja", "c++"):
        write(host / "bin" / name, "#!/bin/sh\n", executable=True)
    monkeypatch.setattr(imports, "IMPORT_SECONDS", 3)
    before = sorted(python.parents[1].rglob("*"))
    diagnosis = dsenv.doctor(python=python)
    assert diagnosis.findings[0].message == "Importing torch fails." and said in diagnosis.findings[0].evidence
    assert diagnosis.known["torch"] == "2.1.2+cpu" and sorted(python.parents[1].rglob("*")) == before


def test_something_that_is_no_python():
    assert "error[bad-python]" in cli("doctor", "--python", "/bin/true", status=2).stderr


def install(packages, name, version, code="", requires=()):
    write(packages / name / "__init__.py", code)
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    write(packages / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n{needs}")
    write(packages / f"{name}-{version}.dist-info/RECORD", f"{name}/__init__.py,,\n{name}/_C.so,,\n")


@pytest.fixture
def working(venv, host):
    python, packages = venv
    for name in ("torch/__init__.py", "torch/utils/__init__.py", "torch/utils/cpp_extension.py"):
        write(packages / name, "")
    write(host / "bin/ninja", "#!/bin/sh\n", executable=True)
    install(packages, "deepspeed", "0.14.5")
    install(packages, "helper", "1.0")
    return python, packages


def of_packages(python):
    return [
        finding for finding in dsenv.doctor(python=python).findings if finding.code.startswith(("package", "wheel"))
    ]


def test_a_package_that_does_not_import_is_named_with_what_it_declares(working):
    python, packages = working
    assert of_packages(python) == []
    install(packages, "trainer", "2.0", "from helper import new_name", ["torch", "helper>=1.5"])
    before = sorted(python.parents[1].rglob("*"))
    [finding] = of_packages(python)
    assert finding.severity == "error" and finding.message.startswith(
        "trainer 2.0 uses helper.new_name, which helper 1.0"
    )
    assert finding.fix.startswith("pip install 'helper>=1.5'") and sorted(python.parents[1].rglob("*")) == before


def test_a_package_that_has_no_part_in_training_is_only_a_warning(working):
    python, packages = working
    install(packages, "plotter", "1.0", "import no_such_module")
    assert [(finding.code, finding.severity) for finding in of_packages(python)] == [("package-missing", "warning")]


def test_a_library_for_another_cuda_is_found_without_loading_it(working):
    python, packages = working
    install(packages, "kernels", "1.0", requires=["torch"])
    (packages / "kernels/_C.so").write_bytes(library("libcudart.so.99"))
    [finding] = of_packages(python)
    assert (finding.code, finding.severity) == (
        "wheel-for-other-cuda",
        "error",
    ) and "libcudart.so.99" in finding.message
