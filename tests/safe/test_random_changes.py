"""Random sequences of changes and interrupts change no source, write no secret and lose no byte of the user's."""

import os
import random
import shlex
import sys
from pathlib import Path

import pytest

from tests.safe.common import SECRET, folder_package, locked, version_in_use
from tests.support.commands import cli, commit_all, files_with, run, write
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

SEEDS = range(int(os.environ.get("DSENV_TEST_SEEDS", "4")))
STEPS = 10
# Runs dsenv, which sends itself a signal at the file operation or the subprocess with this number.
INTERRUPTED = """
import os, signal, sys
signal.signal(2, signal.default_int_handler)
number, left = int(sys.argv.pop(1)), [int(sys.argv.pop(1))]
def watch(event, arguments):
    is_cache = "/cache/" in str(arguments[:2]) and event != "subprocess.Popen"
    if event in ("os.rename", "os.symlink", "os.truncate", "subprocess.Popen") and not is_cache:
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), number)
sys.addaudithook(watch)
import dsenv.__main__
"""
PRIVATE = ("plain", "in-house", "other")  # PyPI has a namesake of each
ADDED = (
    "tool",
    "numpy<2",
    "numpy>=2",
    "torch<2.6",
    "plain>=1",
    "plain>=2",
    "in-house>=1",
    "in-house>=9",
    "other[more]",
)
REMOVED = ("tool", "numpy", "torch", "plain")
COMMENTS = ("# Ours, all of them: café", "# the last line")
PLACES = ("checkpoints", "bin", "etc/conda/activate.d", "share/jupyter", f"lib/python{PYTHON}/site-packages/notes")


def write_project(chance, server, fork):
    """Return the file with the requirements. `only-here` needs `in-house`, which needs `plain`."""
    login = server.url.replace("//", "//user:${TOKEN}@")
    plain = chance.choice([f"plain @ git+{fork.as_uri()}", f"plain @ {fork.as_uri()}"])
    lines = [plain, "only-here", f"other @ {login}/pypi/files/other-1.0-py3-none-any.whl"]
    manifest = f'gpu = "a100"\ndriver = "550.54.15"\npython = "{PYTHON}"\n'
    if chance.random() < 0.5:
        name, text = "requirements.txt", "\n".join([COMMENTS[0], *lines, COMMENTS[1], ""])
    else:
        entries = "".join(f'    "{line}",\n' for line in lines)
        name = "pyproject.toml"
        text = f'{COMMENTS[0]}\n[project]\nname = "p"\nversion = "1"\ndependencies = [\n{entries}]\n{COMMENTS[1]}\n'
    write("dsenv.toml", manifest)
    Path(name).write_bytes(text.replace("\n", chance.choice(["\n", "\r\n"])).encode())
    return Path(name)


def random_command(chance):
    """Return a line for the shell. Four in ten are interrupted."""
    words = chance.choice(
        [
            ["add", chance.choice(ADDED), "--no-smoke"],
            ["add", chance.choice(ADDED), "--no-smoke"],
            ["add", chance.choice(ADDED), "--no-sync"],
            ["remove", chance.choice(REMOVED), "--no-smoke"],
            ["solve", "--upgrade"],
            ["solve", chance.choice(["--upgrade", "--gpu=auto", "--refresh"]), ">"],
            ["rollback"],
            ["run", "--no-smoke", "true"],
        ]
    )
    moment = chance.randint(1, 12) if chance.random() < 0.4 else 0
    command = [sys.executable, "-c", INTERRUPTED, str(chance.choice([2, 9, 15])), str(moment)]
    if ">" in words:  # nothing can refill the file if dsenv is killed before it has started
        command[-1] = str(moment and moment + 3)
    return (
        f"exec {shlex.join(command)} {' '.join('> env.lock' if word == '>' else shlex.quote(word) for word in words)}"
    )


def sources():
    return {name: locked(name).source for name in PRIVATE}


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_swapped_leaked_or_lost(seed, serve, monkeypatch, tmp_path):
    chance, server = random.Random(seed), serve(password=SECRET)
    index = f"corp={server.url.replace('//', f'//user:{SECRET}@')}/private/simple"
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("UV_INDEX", index)
    commit_all(fork := folder_package(tmp_path / "fork", "plain", files={"plain/__init__.py": "__version__ = 'ours'"}))
    file = write_project(chance, server, fork)
    cli("solve")
    cli("create", "--no-smoke")
    first, line_end = sources(), b"\r\n" if b"\r" in file.read_bytes() else b"\n"
    kept_text = [*COMMENTS, "only-here", "user:${TOKEN}@", fork.as_uri()]
    own_files = {}
    history = []
    for step in range(STEPS):
        path = Path(".dsenv", chance.choice(PLACES), f"mine-{step}")
        own_files[write(path, f"# {step}\n")] = f"# {step}\n"
        # The private index may be unknown, as on a colleague's machine.
        variables = {"UV_INDEX": ""} if chance.random() < 0.15 else {}
        command = random_command(chance)
        ended = run("sh", "-c", command, env=variables, status=None)
        history.append(f"{command.rpartition('__main__')[2]} {variables}: {ended.returncode} {ended.stderr[-300:]}")
        why = "\n".join(history)

        assert "error[internal]" not in ended.stderr and SECRET not in ended.stdout + ended.stderr, why
        assert sources() == first and version_in_use("plain") == "ours" and version_in_use("in_house") == "1.0", why
        assert files_with(SECRET, tmp_path) == [], why
        assert all(text.encode() in file.read_bytes() for text in kept_text), why
        assert file.read_bytes().count(b"\n") == file.read_bytes().count(line_end), why
        assert {path: path.exists() and path.read_text() for path in own_files} == own_files, why
    cli("run", "--no-smoke", "true")
    cli("check")
    assert {path: path.read_text() for path in own_files} == own_files
