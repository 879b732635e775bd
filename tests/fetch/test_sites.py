"""Mirrors, private indexes, proxies, certificates and credentials."""

from pathlib import Path

import pytest

import dsenv
from dsenv.fetch import uv
from dsenv.fetch.settings.load import load_site
from tests.conftest import point_at
from tests.support.commands import cli, write
from tests.support.registry import PYTHON

SOLVE = ("solve", "--gpu", "a100", "--python", PYTHON, "-o", "env.lock")


@pytest.fixture
def unset(monkeypatch):
    """Only the settings under test say where the registries are. Nothing may be fetched before they do."""
    for name in ("DSENV_INDEX_URL", "DSENV_CHANNEL_ALIAS"):
        monkeypatch.delenv(name)
    return Path.home()


def test_a_lock_from_one_mirror_installs_from_another(solve, create, serve, mirror, monkeypatch, tmp_path):
    lock, other = solve(), serve()
    point_at(monkeypatch, other.url)
    monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "another-cache"))
    mirror.log.clear()
    create(lock)
    assert not mirror.log and other.asked("torch-") and other.asked("gxx-")


def test_each_layer_of_settings_overrides_the_last(unset, monkeypatch):
    monkeypatch.delenv("PIP_CONFIG_FILE")
    write(
        unset / ".config/pip/pip.conf",
        "[global]\nindex-url = https://example.org/pip\nproxy = http://example.org:3128\n",
    )
    assert (load_site().index("pypi"), load_site().proxy) == ("https://example.org/pip", "http://example.org:3128")
    write(
        unset / ".config/uv/uv.toml",
        '[[index]]\nurl = "https://example.org/uv"\ndefault = true\n[[index]]\nname = "corp"\nurl = "https://example.org/corp"\n',
    )
    assert load_site().index("pypi") == "https://example.org/uv"
    monkeypatch.setenv("PIP_INDEX_URL", "https://example.org/variable")
    assert load_site().index("pypi") == "https://example.org/variable"
    assert load_site(dsenv.Site(index_url="https://example.org/flag")).index("pypi") == "https://example.org/flag"
    monkeypatch.setenv("UV_INDEX_CORP_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", "p@ss")
    assert load_site().credentials("https://example.org/corp/a.whl") == ("me", "p@ss")
    assert load_site().credentials("https://files.example.org/corp/a.whl") is None


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("channel_alias: https://example.org/all", "https://example.org/all/conda-forge"),
        ("custom_channels:\n  conda-forge: https://example.org/cloud/", "https://example.org/cloud/conda-forge"),
        ("mirrored_channels:\n  conda-forge: [https://example.org/forge]", "https://example.org/forge"),
        ("channels:\n  - https://example.org/repo/conda-forge\n  - defaults", "https://example.org/repo/conda-forge"),
    ],
)
def test_conda_settings(unset, text, url):
    write(unset / ".condarc", text)
    assert load_site().channel("conda-forge") == url


def test_uv_knows_the_default_addresses():
    assert uv.default_index_url().startswith("https://") and uv.default_index_url().endswith("/simple")
    assert dsenv.Site().index("pytorch/cu118").startswith("https://") and dsenv.Site().index("pytorch/cu118").endswith(
        "/whl/cu118"
    )


def test_a_private_package_never_falls_back_to_pypi(mirror, serve, monkeypatch, tmp_path):
    private = serve(password="hunter2")
    index = "corp=" + private.url.replace("//", "//user:hunter2@") + "/private/simple"
    cli(*SOLVE, "in-house", "--index", index)
    lock = dsenv.read_lock("env.lock")
    assert [(file.index, file.version) for file in lock.pypi if file.name == "in-house"] == [("corp", "1.0")]
    mirror.log.clear()
    assert "error[unknown-index]" in cli("create", "--no-smoke", status=2).stderr
    assert not mirror.asked("in-house") and not mirror.asked("in_house")
    monkeypatch.setenv("UV_INDEX", index)
    cli("create", "--no-smoke")


def test_pips_extra_index_keeps_its_own_packages_and_not_its_copies(solve, mirror, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{mirror.url}/whl/cu118 {mirror.url}/private/simple")
    private = {file.name: file.version for file in solve("only-here").pypi if file.index != "pypi"}
    assert private == {"only-here": "1.0", "in-house": "1.0"} and not mirror.asked("/whl")


def test_a_files_main_index_keeps_its_own_packages_beside_a_sites_mirror(solve, mirror):
    lock = solve(files=[str(write("r.txt", f"--index-url {mirror.url}/private/simple\nin-house\n"))])
    assert [(file.name, file.version) for file in lock.pypi if file.index != "pypi"] == [("in-house", "1.0")]


def test_a_requirements_files_index_gets_an_alias(mirror):
    write("r.txt", f"--extra-index-url {mirror.url}/private/simple\nin-house\n")
    cli(*SOLVE, "-r", "r.txt")
    assert "127.0.0.1" not in Path("env.lock").read_text()
    cli("create", "--no-smoke")
    assert cli("run", "python", "-c", "import in_house; print(in_house.__version__)").stdout == "1.0\n"


def test_a_proxy_carries_every_request(serve, monkeypatch):
    proxy = serve()  # it answers for any host
    point_at(monkeypatch, "http://127.0.0.2:9")
    cli(*SOLVE, "--proxy", proxy.url)
    cli("create", "--no-smoke", "--proxy", proxy.url)
    assert proxy.asked("repodata") and proxy.asked("/simple/torch") and proxy.asked("gxx-")


def test_pips_files_outrank_each_other_as_in_pip(unset, monkeypatch, tmp_path):
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "etc"))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    for path in (tmp_path / "etc/pip/pip.conf", unset / ".pip/pip.conf", tmp_path / "venv/pip.conf"):
        write(path, f"[global]\nindex-url = https://example.org/{path.parent.name}\n")
        assert load_site().index("pypi") == f"https://example.org/{path.parent.name}"


def test_an_input_files_address_of_conda_forge_gives_way_to_a_mirror(unset, monkeypatch):
    project = dsenv.Site(channels={"conda-forge": "https://example.org/theirs/conda-forge"})
    assert load_site(None, project).channel("conda-forge") == "https://example.org/theirs/conda-forge"
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", "https://example.org/ours")
    assert load_site(None, project).channel("conda-forge") == "https://example.org/ours/conda-forge"
