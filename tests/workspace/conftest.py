import pytest

from tests.support.commands import write
from tests.support.registry import PYTHON

PYPROJECT = f"""# My project
[project]
name = "me"
version = "0"
dependencies = [
    "plain==1.0",  # 2.0 is too new
    # tools
    "tool",
]

[tool.dsenv]
gpu = "RTX 4090"
driver = 535
python = "{PYTHON}"

[tool.other]
keep = 'me'
"""


@pytest.fixture
def project(mirror):
    """A pyproject.toml with a manifest."""
    return write("pyproject.toml", PYPROJECT)
