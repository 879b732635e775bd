"""Examining an environment that cannot import torch. test_real_faults.py examines a real one."""

import sys

import pytest

import dsenv
from dsenv.doctor.live import imports
from tests.support.commands import cli, run, write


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
