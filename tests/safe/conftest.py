import shutil
from pathlib import Path

import pytest

from tests.support.commands import cli, write
from tests.support.packages import Index
from tests.support.registry import PYTHON


@pytest.fixture(autouse=True)
def _mirror(mirror):
    pass


@pytest.fixture
def ours(request, tmp_path):
    """A private index and a folder of wheels. Both have a `plain` 1.0 whose file has the name of PyPI's.

    Its parameter says whether the index gives hashes.
    """
    index = Index(tmp_path / "ours/simple", tmp_path / "ours/files", "../../files", getattr(request, "param", True))
    index.plain = index.wheel("plain", "1.0", files={"plain/__init__.py": "__version__ = 'ours'\n"})
    shutil.copytree(tmp_path / "ours/files", "wheels")
    return index


@pytest.fixture
def pypi(registries, serve, tmp_path, monkeypatch):
    """PyPI, as an index that a test may publish on."""
    shutil.copytree(registries[0] / "pypi", tmp_path / "public/pypi")
    monkeypatch.setenv("DSENV_INDEX_URL", f"{serve(tmp_path / 'public').url}/pypi/simple")
    return Index(tmp_path / "public/pypi/simple", tmp_path / "public/pypi/files", "/pypi/files")


@pytest.fixture
def start():
    """Write a requirements.txt and a manifest, and solve them. With `install`, make the environment too."""

    def start(requirements, *, install=False):
        write("requirements.txt", requirements)
        write("dsenv.toml", f'gpu = "a100"\ndriver = "550.54.15"\npython = "{PYTHON}"\n')
        cli("solve")
        if install:
            cli("create", "--no-smoke")
        return Path("requirements.txt")

    return start
