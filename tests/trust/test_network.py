"""A server that stalls or wants a login is named, and the settings of pip, conda and uv are found."""

import os
import re
import shutil
import ssl
import time
from pathlib import Path

import pytest
from uv import find_uv_bin

import dsenv
from tests.conftest import point_at
from tests.support.commands import cli, run, write
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

SOLVE = ("solve", "--gpu", "a100", "--python", PYTHON, "-o", "env.lock")


@pytest.mark.parametrize("fault", ["silence", "stall"])
def test_a_conda_mirror_that_stalls_is_named(mirror, fault):
    mirror.always["/bioconda/"] = fault
    result = cli(*SOLVE, "--channel", "bioconda", status=3, env={"DSENV_HTTP_TIMEOUT": "1"}, timeout=30)
    error = result.stderr.partition("error[")[2]
    assert "timed out" in error and f"{mirror.url}/conda/bioconda" in error and "conda-forge" not in error


def test_an_index_that_stalls_is_named(mirror, solve, monkeypatch):
    monkeypatch.setenv("DSENV_HTTP_TIMEOUT", "1")
    mirror.always["/pypi/"] = "silence"
    start = time.monotonic()
    with pytest.raises(dsenv.SurroundingsError, match=f"{mirror.url}/pypi/simple"):
        solve()
    assert time.monotonic() - start < 20


@pytest.mark.parametrize("part", ["/pypi/simple", "/conda/", "/private/"])
def test_a_login_page_is_called_that_by_solve(mirror, solve, part):
    site = dsenv.Site(indexes={"corp": f"{mirror.url}/private/simple"})
    mirror.always[part] = "login"
    with pytest.raises(dsenv.SurroundingsError, match="login page") as failure:
        solve("in-house", indexes=["corp"], site=site)
    assert failure.value.code == "access-denied" and mirror.url + part in failure.value.message
    mirror.always.clear()
    assert "corp" in {file.index for file in solve("in-house", indexes=["corp"], site=site).pypi}


@pytest.mark.parametrize("part", ["/pypi/simple", "/pypi/files", "/conda/"])
def test_a_login_page_is_called_that_by_create(mirror, solve, create, part):
    lock = solve()
    mirror.always[part] = "login"
    with pytest.raises(dsenv.SurroundingsError, match="login page") as failure:
        create(lock)
    assert failure.value.code == "access-denied"


def test_a_login_that_uv_has_stored(serve, monkeypatch, mirror):
    url = serve(password="hunter2").url + "/pypi/simple"
    monkeypatch.setenv("DSENV_INDEX_URL", url)
    assert "error[access-denied]" in cli(*SOLVE, status=3).stderr
    run(find_uv_bin(), "auth", "login", url, "--username", "user", "--password", "hunter2")
    cli(*SOLVE)
    cli("create", "--no-smoke")


@pytest.fixture
def authority(serve, monkeypatch, tmp_path):
    """Serve all registries with a certificate of a new CA, and return a folder that has the CA as a system's store has."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    new = ("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2")
    store = write(tmp_path / "store/ca.pem", "").parent
    run(*new, "-subj", "/CN=test-ca", "-addext", "keyUsage=keyCertSign", "-keyout", "ca.key", "-out", store / "ca.pem")
    leaf = ("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE", "-CAkey", "ca.key")
    run(*new, "-subj", "/CN=mirror", *leaf, "-CA", store / "ca.pem", "-keyout", "key.pem", "-out", "cert.pem")
    run("openssl", "rehash", store)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    point_at(monkeypatch, serve(tls=tls).url)
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    return store


@pytest.mark.parametrize("place", ["the system's store", "CONDA_SSL_VERIFY", "the site"])
def test_a_ca_is_trusted_wherever_pip_and_conda_trust_it(authority, monkeypatch, place):
    site = None
    if place == "the system's store":  # OpenSSL's own way to move it
        monkeypatch.setenv("SSL_CERT_DIR", str(authority))
        write(Path.home() / ".condarc", "ssl_verify: truststore\n")
    elif place == "CONDA_SSL_VERIFY":
        monkeypatch.setenv(place, str(authority / "ca.pem"))
    else:
        assert "certificate" in cli(*SOLVE, status=3).stderr
        site = dsenv.Site(cert=str(authority / "ca.pem"))
    dsenv.create(dsenv.solve(dsenv.target("a100"), dsenv.Request(python=PYTHON), site=site), smoke=False, site=site)


@pytest.mark.parametrize(
    "name",
    ["~/.conda/condarc", "~/.conda/condarc.d/site.yml", "~/.config/conda/condarc.d/a.yaml", "~/root/.mambarc"],
)
def test_a_mirror_in_any_condarc(mirror, serve, solve, monkeypatch, name):
    # Were the file missed, the proxy would get the request, and no public host.
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("MAMBA_ROOT_PREFIX", os.path.expanduser("~/root"))
    monkeypatch.delenv("DSENV_CHANNEL_ALIAS")
    label = f"{serve().url}/conda/nvidia/label/cuda-11.8.0"
    write(os.path.expanduser(name), f"channels:\n  - {label}\n  - {mirror.url}/conda/conda-forge/\n")
    lock = solve(gpu="v100", driver="470", cuda="11.8")
    assert "nvidia/label/cuda-11.8.0" in {file.channel for file in lock.conda} and not mirror.asked("nvidia/label")


@pytest.mark.parametrize("name", ["uv.toml", "pyproject.toml"])
def test_a_mirror_in_the_settings_that_uv_finds_above(mirror, solve, monkeypatch, name):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("DSENV_INDEX_URL")
    table = "index" if name == "uv.toml" else "tool.uv.index"
    file = write(name, f'[[{table}]]\nurl = "{mirror.url}/pypi/simple"\ndefault = true\n').absolute()
    monkeypatch.chdir(write("a/b/requirements.txt", "").parent)
    found_by_uv = run(find_uv_bin(), "pip", "compile", "-v", "--offline", "requirements.txt").stderr
    assert re.search(rf"configuration at `?{file}", found_by_uv)
    assert solve().pypi and mirror.asked("/simple/torch")
