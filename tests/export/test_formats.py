"""Exports. Those marked `peers` are judged by the tools that read them."""

import json
import sys
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.version import Version
from uv import find_uv_bin

import dsenv
from dsenv.exporters import FORMATS
from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site
from tests.conftest import point_at
from tests.support import registry
from tests.support.commands import SAMPLES, cli, commit_all, run, write
from tests.support.packages import source_tree

INSTALLED = (
    "import importlib.metadata as m, json; print(json.dumps({d.name.lower(): d.version for d in m.distributions()}))"
)


def installed(python):
    return json.loads(run(python, "-c", INSTALLED).stdout)


def pins(lock):
    return {package.name: package.version for package in lock.python_packages}


def exported(lock, name, file):
    return write(file, dsenv.export(lock, name))


def test_every_format_is_written(solve):
    dsenv.write_lock(solve("plain"), "env.lock")
    for name in FORMATS:
        cli("export", "--format", name, "-o", name)
        assert (
            "env.lock" if name in ("dockerfile", "apptainer") else "gxx" if name == "explicit" else "plain"
        ) in Path(name).read_text()


def test_a_conda_lock_is_taken_as_input(solve):
    lock = solve("plain==1.0", "torch==2.8.0", conda=["hmmer"])
    again = solve(files=[str(exported(lock, "conda-lock", "conda-lock.yml"))], python="")
    assert (again.pypi, again.conda) == (lock.pypi, lock.conda)


@pytest.mark.parametrize(("name", "file"), [("pylock", "pylock.toml"), ("requirements", "requirements.txt")])
def test_uv_installs_it_with_hashes_required(solve, mirror, name, file):
    lock = solve("plain==1.0")
    run(find_uv_bin(), "venv", "--no-config", "-p", sys.executable, "venv")
    install = (find_uv_bin(), "pip", "install", "--no-config", "-p", "venv", "--no-deps", "--require-hashes")
    run(*install, "--default-index", f"{mirror.url}/pypi/simple", "-r", exported(lock, name, file))
    assert installed("venv/bin/python") == pins(lock)


def test_what_is_not_from_pypi_keeps_its_address(solve):
    lock = solve("torch==2.7.1+cu118", python="3.10")
    assert "/torch-files/torch-2.7.1%2Bcu118-cp310" in dsenv.export(lock, "requirements")


def test_a_path_cannot_become_recipe_syntax():
    lock = dsenv.read_lock(SAMPLES / "format-1.lock")
    write("libs/kernels/setup.py", "")
    commit_all()
    assert "COPY libs/kernels/setup.py /opt/project/libs/kernels/" in dsenv.export(lock, "dockerfile")
    for path in ("a $(id)", "../../etc"):
        with pytest.raises(dsenv.NoFitError, match="cannot be copied"):
            dsenv.export(replace(lock, direct=(replace(lock.direct[1], path=path),)), "apptainer")


def test_a_path_cannot_become_an_option_for_pip():
    lock = dsenv.read_lock(SAMPLES / "format-1.lock")
    lock = replace(lock, pypi=(), direct=(replace(lock.direct[1], path="a --index-url https://example.org"),))
    for name in ("requirements", "environment"):
        with pytest.raises(dsenv.NoFitError, match="as options"):
            dsenv.export(lock, name)


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    """The other tools, from the real registries. Set up before the sandbox hides those."""
    root, site = tmp_path_factory.mktemp("peers"), load_site()
    run(find_uv_bin(), "venv", "-p", sys.executable, root / "venv")
    run(find_uv_bin(), "pip", "install", "-p", root / "venv", "conda-lock==4.0.3", "spython", "dockerfile")
    install_from_conda_forge(DownloadCache(site), "linux-64", ["micromamba"], Version("2.28"), root / "conda")
    return {path.name: path for path in (*root.glob("conda/bin/*"), *root.glob("venv/bin/*"))}


@pytest.mark.peers
class TestPeers:
    @pytest.fixture
    def lock(self, peers, solve, serve, tmp_path, monkeypatch):
        """From registries whose conda pip is the real one, as these tools run it."""
        pip, packages = distribution("pip"), f"lib/python{registry.PYTHON}/site-packages"
        files = {
            f"{packages}/{file}": file.read_binary()
            for file in pip.files
            if file.parts[0] == "pip" and file.suffix != ".pyc"
        }
        registry.conda_forge(
            tmp_path / "own/conda/conda-forge", files | {"bin/pip": '#!/bin/sh\nexec "${0%pip}python" -m pip "$@"\n'}
        )
        registry.pypi(tmp_path / "own/pypi")
        url = serve(tmp_path / "own").url
        point_at(monkeypatch, url)
        settings = {
            "PIP_INDEX_URL": f"{url}/pypi/simple",
            "PIP_CONFIG_FILE": "/dev/null",
            "MAMBA_CHANNEL_ALIAS": f"{url}/conda",
        }
        for name, value in (settings | {"MAMBA_ROOT_PREFIX": str(tmp_path / "mamba")}).items():
            monkeypatch.setenv(name, value)
        return solve("plain==1.0")

    def assert_is(self, lock, prefix):
        assert installed(prefix / "bin/python") == pins(lock)
        assert {file.file.removesuffix(".tar.bz2") for file in lock.conda} <= {
            path.stem for path in prefix.glob("conda-meta/*.json")
        }

    def test_conda_lock_installs_it(self, peers, lock, tmp_path):
        file = exported(lock, "conda-lock", "conda-lock.yml")
        run(peers["conda-lock"], "install", "--conda", peers["micromamba"], "-p", tmp_path / "env", file)
        self.assert_is(lock, tmp_path / "env")

    @pytest.mark.parametrize(("name", "file"), [("conda-lock", "conda-lock.yml"), ("environment", "environment.yml")])
    def test_micromamba_installs_it(self, peers, lock, tmp_path, name, file):
        text = dsenv.export(lock, name)
        if name == "environment":  # pip would follow the stand-in DeepSpeed's false metadata
            text = text.replace("  - deepspeed==", "  # deepspeed==")
            lock = replace(lock, pypi=tuple(file for file in lock.pypi if file.name != "deepspeed"))
        run(peers["micromamba"], "create", "-y", "-p", tmp_path / "env", "-f", write(file, text))
        self.assert_is(lock, tmp_path / "env")

    def test_micromamba_installs_the_explicit_file(self, peers, lock, tmp_path):
        run(
            peers["micromamba"],
            "create",
            "-y",
            "-p",
            tmp_path / "env",
            "-f",
            exported(lock, "explicit", "explicit.txt"),
        )
        assert f"release {lock.stack.cuda}" in run(tmp_path / "env/bin/nvcc", "--version").stdout

    def test_micromamba_activates_a_dsenv_environment(self, peers, lock, create):
        prefix = create(lock).parents[1]
        script = f'eval "$({peers["micromamba"]} shell hook -s bash)"; micromamba activate {prefix}; echo $CUDA_HOME; '
        said = run("bash", "-c", script + "micromamba deactivate; echo $CUDA_HOME", env={"CUDA_HOME": "/other"})
        assert said.stdout.split() == [str(prefix), "/other"]

    def test_the_container_recipes_pass_a_parser(self, peers):
        lock = dsenv.read_lock(SAMPLES / "format-1.lock")
        write("libs/kernels/pyproject.toml", '[project]\nname = "kernels"\nversion = "1"\n')
        commit_all()
        exported(lock, "dockerfile", "Dockerfile")
        parse = "import dockerfile; print(*(command.cmd for command in dockerfile.parse_file('Dockerfile')))"
        assert run(peers["python"], "-c", parse).stdout.upper() == (
            "FROM COPY FROM ARG ARG ARG COPY RUN COPY RUN COPY RUN ENV WORKDIR ENTRYPOINT CMD\n"
        )
        parse = "from spython.main.parse.parsers import SingularityParser as Parser\n"
        parse += "print(Parser('env.def').recipe['spython-base'].json())"
        exported(lock, "apptainer", "env.def")
        said = run(peers["python"], "-c", parse).stdout
        assert "python:3.12-slim" in said and "dsenv create /opt/project/env.lock" in said and "libs/kernels" in said


def test_a_pylocks_paths_start_in_its_own_folder(solve):
    for name, text in source_tree("live", "1.0").items():
        write(f"libs/live/{name}", text)
    dsenv.write_lock(solve(editables=["libs/live"]), "env.lock")
    Path("out").mkdir()
    for place, path in (("pylock.toml", "libs/live"), ("out/pylock.toml", "../libs/live")):
        cli("export", "-f", "pylock", "-o", place)
        assert f'path = "{path}"' in Path(place).read_text()
