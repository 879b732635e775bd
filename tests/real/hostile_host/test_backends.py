"""`-e .` with each common build backend, as its template writes a project, and a uv workspace."""

import shutil
from pathlib import Path

import pytest
from uv import find_uv_bin

import dsenv
from tests.support.commands import cli, run, write

pytestmark = pytest.mark.real

OF_UV_INIT = ("setuptools", "hatch", "flit", "pdm", "poetry", "uv", "scikit")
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
# maturin's template for a program. The one for a module takes pyo3 from crates.io.
MATURIN = {
    "pyproject.toml": """[build-system]
requires = ["maturin>=1.0,<2.0"]
build-backend = "maturin"
[project]
name = "with-maturin"
dynamic = ["version"]
[tool.maturin]
bindings = "bin"
""",
    "Cargo.toml": '[package]\nname = "with-maturin"\nversion = "0.1.0"\nedition = "2021"\n',
    "src/main.rs": 'fn main() { println!("Hello from with-maturin!"); }\n',
}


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
    for backend, files in (("meson", MESON), ("maturin", MATURIN)):
        for name, text in files.items():
            write(f"with-{backend}/{name}", text)
    uv("init", "--lib", "--vcs", "none", "--no-pin-python", "top")
    uv("init", "--lib", "--no-pin-python", "packages/member", cwd="top")
    uv("add", "--frozen", "member", cwd="top")


def test_each_is_installed_and_follows_its_source(project, monkeypatch):
    (project / "backends").mkdir()
    monkeypatch.chdir(project / "backends")
    write_projects()
    folders = [*(f"with-{backend}" for backend in (*OF_UV_INIT, "meson")), "top"]
    cli("solve", "--gpu", "auto", *(f"--editable={folder}" for folder in (*folders, "with-maturin")), "-o", "env.lock")
    cli("create", "--no-smoke")
    assert dsenv.check() == []

    assert cli("run", "with-maturin").stdout == "Hello from with-maturin!\n"

    for source in Path().glob("**/src/*/__init__.py"):
        source.write_text(
            f"{source.read_text()}\n_hello = hello\nhello = lambda: _hello().replace('Hello', 'Edited')\n"
        )
    write("with-meson/module.c", MESON["module.c"].replace("Hello", "Edited"))
    names = [*folders, "member"]
    calls = "; ".join(f"print(__import__({name.replace('-', '_')!r}).hello())" for name in names)
    assert cli("run", "python", "-c", calls).stdout.splitlines() == [f"Edited from {name}!" for name in names]
    shutil.rmtree(".dsenv")
