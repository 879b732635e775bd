import pytest

from tests.support import daemons


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    with daemons.slurm(tmp_path_factory.mktemp("slurm")) as conf, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SLURM_CONF", str(conf))
        yield


@pytest.fixture(scope="session")
def ssh_config(tmp_path_factory):
    with daemons.sshd(tmp_path_factory.mktemp("sshd")) as config:
        yield config
