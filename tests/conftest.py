import os

import pynvml
import pytest

import dsenv
from dsenv.install.generations.folder import Generations
from dsenv.proof.checks.probe import CPU_ADAM_STEP
from dsenv.proof.ops.probe_run import ProbeRun
from dsenv.proof.report import Step
from dsenv.table.load import shipped_table
from tests.support import registry
from tests.support.commands import hide_real_gpu
from tests.support.server import Server


@pytest.fixture(scope="session")
def table():
    return shipped_table()


@pytest.fixture(scope="session")
def registries(tmp_path_factory):
    """The folder of the tiny registries, and the second host that the PyTorch index's links lead to."""
    root = tmp_path_factory.mktemp("registries")
    files = Server(root)
    registry.build(root, files.url)
    yield root, files
    files.close()


@pytest.fixture
def serve(registries):
    """Start a mirror of the tiny registries."""
    servers = []

    def start(root=None, **options):
        servers.append(Server(root or registries[0], **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(autouse=True)
def sandbox(request, tmp_path, monkeypatch):
    """An empty project, home and cache, no GPU, and every registry at a closed port on loopback."""
    if any(map(request.node.get_closest_marker, ("real", "faults", "compiled", "registries"))):
        return
    for name in list(os.environ):
        if name.startswith(("UV_", "PIP_", "CONDA", "MAMBA", "DSENV_", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for folder in ("home", "project"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("DSENV_HTTP_BACKOFF", "0.01")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    point_at(monkeypatch, "http://127.0.0.1:9")
    monkeypatch.setenv("DSENV_RELEASES_URL", "http://127.0.0.1:9")
    hide_real_gpu(monkeypatch, tmp_path / "host")

    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)


def point_at(monkeypatch, url):
    monkeypatch.setenv("DSENV_INDEX_URL", f"{url}/pypi/simple")
    monkeypatch.setenv("DSENV_TORCH_INDEX_URL", f"{url}/whl")
    monkeypatch.setenv("DSENV_CHANNEL_ALIAS", f"{url}/conda")


@pytest.fixture
def host(tmp_path):
    """`host / "bin"` leads PATH, and `host / "root"` stands for /."""
    return tmp_path / "host"


@pytest.fixture
def mirror(serve, monkeypatch):
    server = serve()
    point_at(monkeypatch, server.url)
    return server


@pytest.fixture
def solve(mirror):
    """Solve for an RTX 4090 on driver 535, with the one Python that the tiny channel really has."""

    def solve(*requirements, gpu="4090", driver="535", platform=None, keep=None, site=None, **request):
        request = dsenv.Request(requirements=requirements, **{"python": registry.PYTHON} | request)
        return dsenv.solve(dsenv.target(gpu, driver=driver, platform=platform), request, keep=keep, site=site)

    return solve


@pytest.fixture
def create(solve):
    """Install a lock at .dsenv, without the proof, and return the folder of its generation."""

    def create(lock=None, prefix=".dsenv", **options):
        dsenv.create(lock or solve(), prefix, smoke=False, **options)
        return Generations.at(prefix).current.prefix

    return create


@pytest.fixture
def ops_pass(monkeypatch):
    """Let every run of the probe pass, so that the rest of the proof can run on the tiny packages."""
    passed = ProbeRun(True, [Step(CPU_ADAM_STEP, "passed", "a stand-in")], "", [])
    monkeypatch.setattr("dsenv.proof.ops.build.run_probe", lambda *_: passed)
