"""The README, the tutorial and the page on Jupyter, as a new user follows them. Numbers may differ from those shown."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT, run, write
from tests.support.manual import REAL_PAGES, blocks, commands_of

pytestmark = pytest.mark.real

README, TUTORIAL, EDITORS = REAL_PAGES
ACROSS_AN_ADD = """
import subprocess
from jupyter_client.manager import start_new_kernel

def cell(code):
    said = []
    reply = client.execute_interactive(code, output_hook=lambda message: said.append(message["content"].get("text", "")))
    return "".join(said).strip() if reply["content"]["status"] == "ok" else reply["content"]["ename"]

kernel, client = start_new_kernel(kernel_name="train")
try:
    first = cell("import os, sys; print(sys.prefix)")
    assert cell("print(os.environ['CUDA_HOME'])") == first
    assert cell("import inflection") == "ModuleNotFoundError"
    subprocess.run(["dsenv", "add", "inflection"], check=True)
    assert cell("import inflection, rich; print(rich.__file__.startswith(sys.prefix), sys.prefix)") == f"True {first}"
    kernel.restart_kernel(now=True)
    client.wait_for_ready(60)
    second = cell("import os, sys; print(sys.prefix)")
    assert second != first and cell("print(os.environ['CUDA_HOME'])") == second
finally:
    kernel.shutdown_kernel(now=True)
"""


@pytest.fixture(scope="module")
def home(project):
    """A folder outside the checkout, and a dsenv that is installed as the README says."""
    home = project.parent / "home"
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, folder in {"PIPX_HOME": "pipx", "PIPX_BIN_DIR": "bin", "JUPYTER_DATA_DIR": "jupyter"}.items():
            monkeypatch.setenv(name, str(home / folder))
        monkeypatch.setenv("PIPX_MAN_DIR", str(home / "man"))
        monkeypatch.setenv("DSENV_TORCH_INDEX_URL", "http://127.0.0.1:9")
        monkeypatch.setenv("PATH", f"{home}/bin:{Path(sys.executable).parent}", prepend=":")
        run("bash", "-c", blocks(README, "sh")[0], cwd=ROOT)
        assert shutil.which("dsenv") == str(home / "bin/dsenv")
        yield home
    shutil.rmtree(home)


def follow(page_blocks, folder):
    for command, shown in (pair for block in page_blocks for pair in commands_of(block)):
        result = run("bash", "-c", command, cwd=folder)
        said = without_numbers(result.stdout + result.stderr)
        assert [line for line in without_numbers(shown) if line not in (*said, "...", "")] == [], said


def without_numbers(text):
    return [" ".join(re.sub(r"\d[\w.+-]*", "0", line).split()) for line in text.splitlines()]


def test_the_readme_alone_leads_to_a_training_step(home):
    folder = write(home / "empty/train.py", blocks(README, "python")[0]).parent
    follow(blocks(README, "console"), folder)
    shutil.rmtree(folder)


def test_the_tutorial_and_then_a_kernel_across_an_add(home):
    run("bash", "-c", blocks(TUTORIAL, "sh")[0], cwd=ROOT, env={"HOME": str(home)})
    folder = home / "tiny-gpt"
    follow(blocks(TUTORIAL, "console"), folder)
    assert not list(folder.glob(".dsenv/dsenv/extensions/*/*/.ninja_log"))  # nothing was compiled
    follow(blocks(EDITORS, "sh"), folder)
    run("dsenv", "run", "python", "-c", ACROSS_AN_ADD, cwd=folder)
