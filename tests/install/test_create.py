"""From a lock to an environment, and using it."""

import os
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import dsenv
from dsenv.install import disk_space, records
from dsenv.install.environment import Environment
from dsenv.install.verify import compare_with_lock
from tests.support.commands import SAMPLES, cli, stand_in_smi, write
from tests.support.packages import Index
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey


def test_exactly_the_lock_is_installed(solve, create):
    lock = solve("plain==1.0")
    prefix = create(lock)
    installed = {path.stem for path in prefix.glob(f"lib/python{PYTHON}/site-packages/*.dist-info")}
    assert installed == {f"{file.name.replace('-', '_')}-{file.version}" for file in lock.pypi}
    assert {path.stem for path in prefix.glob("conda-meta/*.json")} == {
        file.file.removesuffix(".tar.bz2") for file in lock.conda
    }
    assert sorted(os.listdir()) == [".dsenv"]


def test_headers_come_from_the_toolkit_first_then_from_torchs_wheels(create):
    own = create() / "dsenv"
    origins = {name: (own / "include" / name).read_text() for name in ("cuda_runtime.h", "curand.h", "cusparse.h")}
    assert origins == {"cuda_runtime.h": "toolkit", "curand.h": "toolkit", "cusparse.h": "wheel"}
    assert (own / "lib/libcublas.so").resolve().name == "libcublas.so.12"
    assert (own.parent / "lib/libcublas.so.12").samefile(own / "lib/libcublas.so")


@pytest.mark.skipif(PYTHON > "3.13", reason="torch 2.7 has no wheel for this Python")
def test_a_label_and_the_pytorch_index_install(solve, create):
    prefix = create(solve("torch==2.7.1+cu118"))
    assert (prefix / "dsenv/include/cublas.h").read_text() == (prefix / "dsenv/lib/libcurand.so").read_text() == "label"
    assert cli("run", "python", "-c", "import torch; print(torch.__version__)").stdout == "2.7.1+cu118\n"
    assert "release 11.8" in cli("run", "nvcc", "--version").stdout


class TestRefusals:
    def test_a_folder_that_dsenv_did_not_make(self, solve, create, mirror):
        lock, thesis = solve(), write("mine/thesis.tex", "years")
        mirror.log.clear()
        with pytest.raises(dsenv.InputError, match="dsenv did not make it"):
            create(lock, "mine")
        assert os.listdir("mine") == ["thesis.tex"] and thesis.read_text() == "years" and not mirror.log

    def test_a_path_that_compilers_would_split(self, create):
        with pytest.raises(dsenv.InputError, match="holds ' '"):
            create(prefix="my env")

    def test_a_gpu_that_the_lock_does_not_fit(self, solve, create, host, mirror):
        lock = solve(gpu="h100", driver="580")
        stand_in_smi(host / "bin", [("NVIDIA H100", "9.0")], "535.183.01")
        mirror.log.clear()
        with pytest.raises(dsenv.NoFitError, match="needs driver 580"):
            create(lock)
        assert not mirror.log
        assert Environment(create(lock, ignore_gpu=True)).is_installed

    def test_a_newer_glibc(self, solve, create):
        with pytest.raises(dsenv.NoFitError, match=r"need glibc 2\.99"):
            create(replace(solve(), min_glibc="2.99"))

    def test_too_little_space(self, tmp_path):
        free = shutil.disk_usage(tmp_path).free
        disk_space.check_space([(tmp_path / "a", free * 0.6)])
        with pytest.raises(dsenv.SurroundingsError, match="GB are needed"):
            disk_space.check_space([(tmp_path / "a", free * 0.6), (tmp_path / "b", free * 0.6)])


def test_verify_notices_drift(solve, create):
    packages = create(solve("plain", "other")) / f"lib/python{PYTHON}/site-packages"
    (packages / "plain-2.0.dist-info").rename(packages / "plain-3.0.dist-info")
    (packages / "other/__init__.py").unlink()
    (packages / "extra-1.0.dist-info").mkdir()
    report = dsenv.verify()
    assert (
        report.steps[0].detail == "plain is 3.0, and the lock has 2.0; other: other/__init__.py was edited or removed"
    )
    assert report.added == ("extra 1.0",)


def test_verify_notices_a_purged_compiler_or_script_and_create_repairs_it(solve, create):
    lock = solve("tool")
    prefix = create(lock)
    for name in ("bin/nvcc", "bin/tool", "share/gxx"):
        (prefix / name).unlink()
    write(prefix / "share/gxx", "edited")
    detail = dsenv.verify().steps[0].detail
    assert all(f"{name} was edited or removed" in detail for name in ("bin/nvcc", "bin/tool", "share/gxx"))
    create(lock)
    assert dsenv.verify().steps[0].detail == "as locked"


def test_files_that_a_wheel_misrecords_are_no_drift(solve, create):
    name = "sloppy-1.0-py3-none-any.whl"
    Index(Path("pages"), Path("files"), "").wheel("sloppy", "1.0", files={"sloppy.py": "old", "libsloppy.so": "old"})
    with zipfile.ZipFile(f"files/{name}") as recorded, zipfile.ZipFile(name, "w") as patched:
        for path in recorded.namelist():
            patched.writestr(path, recorded.read(path) if "/" in path else "new")
    prefix = Environment(create(solve(f"./{name}")))
    assert prefix.misrecorded.read_text().split() == ["libsloppy.so", "sloppy.py"]
    assert dsenv.verify().steps[0].detail == "as locked"


def test_a_second_claim_without_a_hash_does_not_hide_an_edit():
    write("a-1.dist-info/RECORD", f"shared.py,sha256={'0' * 64},1\n")
    write("b-1.dist-info/RECORD", "shared.py,,\n")
    write("shared.py", "edited")
    assert list(records.altered_files(Path(), records.wheel_files(Path()))) == ["shared.py"]


def test_an_environment_of_format_1_opens():
    shutil.copytree(SAMPLES / "environment-1", ".dsenv")
    assert cli("run", "sh", "-c", "echo $SAMPLE").stdout == "activated\n"
    write(".dsenv/.dsenv-state", '{"format": 3}')
    assert "Upgrade dsenv" in cli("run", "true", status=2).stderr


def test_an_environment_that_holds_merged_ops_is_made_anew(solve, create):
    """The first release wrote fewer settings, and a module that compiled cpu_adam's two files as one."""
    lock = solve("plain")
    environment = Environment(create(lock))
    lines = environment.settings.read_text().splitlines(keepends=True)
    environment.settings.write_text("".join(line for line in lines if not line.startswith(("prefix=", "runtime="))))
    module = write(environment.site_packages(PYTHON) / "_dsenv_thrift.py", "")
    merged = write(environment.kept_ops / "key/cpu_adam.o", "")
    assert "the ops that jobs load" in compare_with_lock(environment, dsenv.Progress()).not_proven[0]
    environment = Environment(create(lock))
    assert not list(environment.prefix.rglob(module.name)) and not list(environment.prefix.rglob(merged.name))
    assert compare_with_lock(environment, dsenv.Progress()).not_proven == ()
