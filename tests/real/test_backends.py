"""`-e .` with each common build backend, as its template writes a project, and a uv workspace."""

import re
import shutil
from pathlib import Path

import pytest
from uv import find_uv_bin

import dsenv
from tests.support.commands import cli, run, write

pytestmark = pytest.mark.real

OF_UV_INIT = ("setuptools", "hatch", "flit", "pdm", "poetry", "uv", "scikit", "maturin")
MESON = {
    "pyproject.toml": """[build-system]
build-backend = "mesonpy"
requires = ["meson-python"]
[project]
name = "with-meson"
version = "0.1.0"
""",
    "meson.build": """project('with-meson', 'c')
py = import('python').find_installation(pure: false)
py.extension_module('with_meson', 'module.c', install: true)
""",
    "module.c": """#include <Python.h>
static PyObject *hello(PyObject *self, PyObject *none) { return PyUnicode_FromString("Hello from with-meson!"); }
static PyMethodDef methods[] = {{"hello", hello, METH_NOARGS, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "with_meson", NULL, -1, methods};
PyMODINIT_FUNC PyInit_with_meson(void) { return PyModule_Create(&module); }
""",
}
# maturin's template takes pyo3 from crates.io. This module needs no crate.
RUST = '#[no_mangle]\npub extern "C" fn answer() -> i32 { 42 }\n'


def uv(*arguments, **options):
    run(find_uv_bin(), *arguments, "--offline", "--no-config", **options)


def write_projects():
    for backend in OF_UV_INIT:
        uv(
            "init",
            "--lib",
            "--build-backend",
            backend,
            "--no-workspace",
            "--vcs",
            "none",
            "--no-pin-python",
            f"with-{backend}",
        )
    for name, text in MESON.items():
        write(f"with-meson/{name}", text)
    cargo = Path("with-maturin/Cargo.toml")
    cargo.write_text(cargo.read_text().partition("[dependencies]")[0])
    write("with-maturin/src/lib.rs", RUST)
    settings = Path("with-maturin/pyproject.toml")
    settings.write_text(settings.read_text().replace("[tool.maturin]\n", '[tool.maturin]\nbindings = "pyo3"\n'))
    write("with-maturin/src/with_maturin/__init__.py", LOADS_RUST)

    uv("init", "--lib", "--vcs", "none", "--no-pin-python", "top")
    uv("init", "--lib", "--no-pin-python", "packages/member", cwd="top")
    uv("add", "--frozen", "member", cwd="top")


LOADS_RUST = """import ctypes, pathlib
def hello():
    [library] = pathlib.Path(__file__).parent.glob("_core*.so")
    return "Hello from with-maturin!" * (ctypes.CDLL(library).answer() == 42)
"""


def test_each_is_installed_and_follows_its_source(project, monkeypatch):
    (project / "backends").mkdir()
    monkeypatch.chdir(project / "backends")
    write_projects()
    folders = [*(f"with-{backend}" for backend in (*OF_UV_INIT, "meson")), "top"]
    cli("solve", "--gpu", "auto", *(word for folder in folders for word in ("-e", folder)), "-o", "env.lock")
    cli("create", "--no-smoke")
    assert dsenv.check() == []

    for source in (
        *Path().glob("**/src/*/__init__.py"),
        Path("with-meson/module.c"),
        Path("with-scikit/src/with_scikit/__init__.py"),
    ):
        source.write_text(
            source.read_text()
            .replace("Hello from", "Edited in")
            .replace("return hello_from_bin()", "return 'Edited in ' + hello_from_bin()[11:]")
        )
    names = [*folders, "member"]
    calls = "; ".join(f"print(__import__({re.sub('-', '_', name)!r}).hello())" for name in names)
    assert cli("run", "python", "-c", calls).stdout.splitlines() == [f"Edited in {name}!" for name in names]
    shutil.rmtree(".dsenv")
