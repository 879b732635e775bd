"""A package never changes its source silently."""

import re
import shutil
from pathlib import Path

import pytest

import dsenv
from tests.support.commands import cli, write
from tests.support.packages import Index
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

SOLVE = ("solve", "--gpu", "a100", "--python", PYTHON, "-o", "env.lock")


def source(lock, name="in-house"):
    return next((one.source, one.version) for one in (*lock.python_packages, *lock.conda) if one.name == name)


@pytest.fixture
def private(mirror, serve, monkeypatch):
    """A server with the index `corp`, which the site's settings name."""
    server = serve()
    monkeypatch.setenv("UV_INDEX", f"corp={server.url}/private/simple")
    return server


@pytest.mark.parametrize("what", ["no address", "404"])
def test_a_private_package_is_never_replaced_by_its_namesake(private, monkeypatch, solve, what):
    dsenv.write_lock(solve("in-house"), "env.lock")
    before = Path("env.lock").read_text()
    if what == "404":
        private.always["/private/"] = 404
    else:
        monkeypatch.delenv("UV_INDEX")
    said = cli("solve", "-o", "env.lock", "--upgrade", status=1).stderr
    assert "error[source-changed]" in said and "in-house is locked from corp, and would now come from pypi" in said
    assert Path("env.lock").read_text() == before
    said = cli("solve", "-o", "env.lock", *re.search(r"--change-source [\w-]+", said)[0].split()).stderr
    assert "! in-house now comes from pypi, and not from corp" in said


def test_a_pin_stays_although_its_index_is_no_longer_searched(mirror, solve):
    site = dsenv.Site(indexes={"corp": f"{mirror.url}/private/simple"})
    lock = solve("only-here", indexes=["corp"], site=site)
    again = solve("only-here", "other", keep=lock, site=site)
    assert source(again) == ("corp", "1.0") and source(again, "other") == ("pypi", "1.0")


def test_a_lost_index_is_named_where_pypi_has_no_namesake_and_forgotten_with_its_packages(private, solve, monkeypatch):
    lock = solve("only-here")
    monkeypatch.delenv("UV_INDEX")
    with pytest.raises(dsenv.NoFitError, match="only-here is locked from corp") as refusal:
        solve("only-here", keep=lock)
    assert refusal.value.code == "source-changed"
    assert {file.index for file in solve("plain", keep=lock).pypi} == {"pypi"}


def test_the_namesakes_setup_py_is_not_run(private, solve, registries, serve, monkeypatch, tmp_path):
    lock = solve("in-house")
    monkeypatch.delenv("UV_INDEX")
    shutil.copytree(registries[0] / "pypi", tmp_path / "pypi")
    shutil.rmtree(tmp_path / "pypi/simple/in-house")
    backend = f"open({str(tmp_path / 'ran')!r}, 'w')"
    files = {"own.py": backend, "setup.py": "setup(install_requires=f())"}
    files["pyproject.toml"] = '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n'
    Index(tmp_path / "pypi/simple", tmp_path / "pypi/files", "/pypi/files").sdist("in-house", "9.0", files=files)
    monkeypatch.setenv("DSENV_INDEX_URL", f"{serve(tmp_path).url}/pypi/simple")
    with pytest.raises(dsenv.NoFitError, match="in-house is locked from corp"):
        solve("in-house", keep=lock)
    assert not (tmp_path / "ran").exists()


def test_a_private_package_that_the_sites_main_index_served(mirror, solve, registries, serve, tmp_path):
    shutil.copytree(registries[0] / "pypi", tmp_path / "pypi")
    shutil.rmtree(tmp_path / "pypi/simple/in-house")
    Index(tmp_path / "pypi/simple", tmp_path / "pypi/files", "/pypi/files").wheel("in-house", "1.0")
    lock = solve("in-house", site=dsenv.Site(index_url=f"{serve(tmp_path).url}/pypi/simple"))
    with pytest.raises(dsenv.NoFitError, match=r"in_house-1\.0-py3-none-any\.whl"):
        solve("in-house", keep=lock)


def test_a_conda_package_stays_with_its_channel_unless_the_spec_names_another(solve):
    lock = solve(conda=["kalign"], channels=["bioconda"])
    with pytest.raises(dsenv.NoFitError, match="kalign is locked from bioconda, and would now come from mine"):
        solve(conda=["kalign"], channels=["mine"], keep=lock)
    assert source(solve(conda=["mine::kalign"], keep=lock), "kalign") == ("mine", "9.0")


def project_with(marker, url, style):
    if style == "uv":
        return f"""[project]
name = "p"
dependencies = ["in-house"]
[tool.uv.sources]
in-house = {{ index = "corp", marker = "{marker}" }}
[[tool.uv.index]]
name = "corp"
url = "{url}"
explicit = true
"""
    return f"""[tool.poetry.dependencies]
in-house = [{{ version = "*", source = "corp", markers = "{marker}" }}, {{ version = "*", markers = "os_name == 'posix'" }}]
[[tool.poetry.source]]
name = "corp"
url = "{url}"
priority = "explicit"
"""


@pytest.mark.parametrize("style", ["uv", "poetry"])
@pytest.mark.parametrize(
    ("marker", "python", "index"),
    [("python_version < '3.12'", "3.11", "corp"), ("python_version >= '3.12'", "3.11", "pypi")],
)
def test_a_sources_marker_is_judged_for_the_chosen_python(mirror, solve, style, marker, python, index):
    write("pyproject.toml", project_with(marker, f"{mirror.url}/private/simple", style))
    lock = solve(files=["pyproject.toml"], python=python)
    assert source(lock)[0] == index and dsenv.check(lock) == []


def test_it_is_judged_for_the_python_that_the_packages_lead_to(mirror, solve):
    write("pyproject.toml", project_with("python_version < '3.11'", f"{mirror.url}/private/simple", "uv"))
    wheel = f"old-binary @ {mirror.url}/pypi/files/old_binary-1.0-cp310-cp310-manylinux2014_x86_64.whl"
    lock = solve(wheel, files=["pyproject.toml"], python="")
    assert (lock.stack.python, source(lock)) == ("3.10", ("corp", "1.0"))


def test_of_two_addresses_the_one_for_the_target_is_locked(mirror, solve):
    url = f"{mirror.url}/pypi/files/plain-%s-py3-none-any.whl"
    lock = solve(f"plain @ {url % '1.0'} ; python_version < '3.8'", f"plain @ {url % '2.0'} ; python_version >= '3.8'")
    assert source(lock, "plain") == (url % "2.0", "2.0")


@pytest.mark.parametrize("damage", [("inputs:\n", "inputs:\n  note: mine\n"), ("end: true\n", "")])
def test_a_lock_that_cannot_be_read_is_not_overwritten(solve, damage):
    dsenv.write_lock(solve("plain"), "env.lock")
    damaged = write("env.lock", Path("env.lock").read_text().replace(*damage)).read_text()
    assert "not overwritten" in cli(*SOLVE, status=2).stderr
    assert Path("env.lock").read_text() == damaged


@pytest.mark.parametrize(("python", "file", "has_backport"), [("3.10.2", "3.10.2", True), ("3.10", "3.10.5", False)])
def test_a_patch_release_of_python_is_meant(solve, python, file, has_backport):
    lock = solve("backported", python=python)
    assert source(lock, "python")[1] == file and dsenv.check(lock) == []
    assert any(one.name == "plain" for one in lock.pypi) == has_backport


def test_a_patch_release_that_conda_lacks_is_refused(solve):
    with pytest.raises(dsenv.NoFitError, match=r"3\.10\.3"):
        solve(python="3.10.3")


class TestSeveralEnvironments:
    MANIFEST = """
[project]
name = "p"
version = "1"
[dependency-groups]
a = ["plain"{more}]
b = ["in-house"]
[tool.dsenv]
gpu = ["a100"]
python = "{python}"
[tool.dsenv.environments]
one = {{ group = ["a"] }}
{second}
"""

    def manifest(self, more="", second='two = { group = ["b"], index = ["corp"] }'):
        write("pyproject.toml", self.MANIFEST.format(more=more, python=PYTHON, second=second))

    @pytest.fixture
    def address(self, mirror):
        self.manifest()
        address = ("--index", f"corp={mirror.url}/private/simple")
        cli("solve", *address)
        assert cli("check").returncode == 0 and dsenv.read_lock("env.lock", env="one").request.indexes == ()
        shutil.copy("env.lock", "old.lock")
        return address

    def test_one_that_gains_a_package_takes_the_others_source(self, address):
        self.manifest(more=', "in-house"')
        assert "in-house is locked from corp" in cli("solve", "--env", "one", status=1).stderr
        cli("solve", *address)
        assert source(dsenv.read_lock("env.lock", env="one")) == ("corp", "1.0")

    def test_a_renamed_one_keeps_its_sources_and_a_move_has_a_headline(self, address):
        self.manifest(second='train = { group = ["b"] }')
        assert "error[source-changed]" in cli("solve", status=1).stderr
        cli("solve", "--change-source", "corp")
        assert "train: in-house, tqdm now come from pypi" in cli("diff", "old.lock", "env.lock").stdout


def test_an_index_whose_name_now_stands_for_another_address(mirror, solve):
    lock = solve("in-house", indexes=["corp"], site=dsenv.Site(indexes={"corp": f"{mirror.url}/private/simple"}))
    with pytest.raises(dsenv.NoFitError, match=r"in_house-1\.0-py3-none-any\.whl from corp"):
        solve("in-house", indexes=["corp"], keep=lock, site=dsenv.Site(indexes={"corp": f"{mirror.url}/pypi/simple"}))


def test_default_sources_only_takes_the_same_file_and_no_namesake(mirror, solve):
    site = dsenv.Site(indexes={"corp": f"{mirror.url}/private/simple"})
    lock = solve("in-house", indexes=["corp"], site=site)
    assert source(lock, "tqdm")[0] == "corp"
    assert source(solve(keep=lock, default_sources_only=True, site=site), "tqdm") == ("pypi", "30.0")
    with pytest.raises(dsenv.NoFitError, match="in-house is locked from corp"):
        solve("in-house", keep=lock, default_sources_only=True, site=site)
