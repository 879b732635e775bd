"""dsenv deletes and overwrites only what it made, and projects share no text file."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.diagnose.test_attach import A100, Venv
from tests.safe.common import PACKAGES, TARGET, solve_here, version_in_use
from tests.safe.test_edits import WHILE_UV_RESOLVES, with_action
from tests.support.commands import DSENV, cli, run, write

pytestmark = pytest.mark.journey

OWN_FILES = ("etc/conda/activate.d/env_vars.sh", "share/jupyter/kernel.json", "nltk_data/words", "bin/myscript")


def pip_install(registries, name):
    [wheel] = (registries[0] / "pypi/files").glob(f"{name}-*.whl")
    run(find_uv_bin(), "pip", "install", "-p", ".dsenv/bin/python", "--no-deps", "--no-cache", wheel)


def two_changes():
    for package in ("other", "tool"):
        cli("add", package, "--no-smoke")


@pytest.mark.parametrize("change", ["torch<2.6", "other"])
def test_files_go_along_into_each_generation(start, change, registries):
    start("plain\n", install=True)
    for name in (*OWN_FILES, "checkpoints/step-1"):
        write(Path(".dsenv", name), f"# {name}\n")
    pip_install(registries, "other")
    cli("add", change, "--no-smoke")
    cli("add", "tool", "--no-smoke")
    cli("create", "--no-smoke")
    for name in (*OWN_FILES, "checkpoints/step-1"):
        assert Path(".dsenv", name).read_text() == f"# {name}\n"


def test_files_in_a_copy_of_an_environment_stay(start, tmp_path):
    """A copy that follows links has the layout of format 1."""
    start("plain\n", install=True)
    run("cp", "-rL", ".dsenv", tmp_path / "copy")
    shutil.rmtree(".dsenv")
    (tmp_path / "copy").rename(".dsenv")
    write(".dsenv/checkpoints/step-1", "weights")
    cli("create", "--no-smoke")
    two_changes()
    assert Path(".dsenv/checkpoints/step-1").read_text() == "weights"


def test_files_stay_after_a_killed_first_create(start):
    start("plain\n")
    assert with_action("os.kill(os.getpid(), 9)", "Popen.*'install'", "create", "--no-smoke").returncode == -9
    write(".dsenv/checkpoints/step-1", "weights")
    cli("create", "--no-smoke")
    two_changes()
    assert Path(".dsenv/checkpoints/step-1").read_text() == "weights"


def test_a_package_installed_by_hand_stays_until_create(start, registries):
    start("plain\n", install=True)
    pip_install(registries, "other")
    cli("add", "tool", "--no-smoke")
    assert version_in_use("other") == "1.0" and "other 1.0" in cli("run", "true").stderr
    assert "dropped: other 1.0" in cli("create", "--no-smoke").stderr and not version_in_use("other")


def test_one_that_clashes_with_the_lock_goes_and_that_is_said(start, registries):
    start("pydantic<2\n", install=True)
    pip_install(registries, "old_web")
    assert "it needs pydantic<2" in cli("add", "pydantic>=2", "--no-smoke").stderr and not version_in_use("old_web")


def test_an_edited_module_reaches_no_other_project():
    solve_here("plain", "--conda", "hmmer")
    for prefix in (".dsenv", "second"):
        cli("create", "--no-smoke", "-p", prefix)
    for path in (PACKAGES / "plain/__init__.py", Path(".dsenv/etc/conda/activate.d/hmmer.sh")):
        with path.open("a") as stream:
            stream.write("__version__ = 'edited'\n")
    cli("create", "--no-smoke", "-p", "third")
    for prefix in ("second", "third"):
        assert version_in_use("plain", prefix) == "2.0"
        assert "edited" not in Path(prefix, "etc/conda/activate.d/hmmer.sh").read_text()


def test_a_detached_script_keeps_its_generation(start):
    start("plain==1.0\n", install=True)
    os.mkfifo("go")
    write("sweep.sh", "read line < go\npython -c 'import plain; print(plain.__version__)' > draft\nmv draft result\n")
    cli("run", "--", "sh", "-c", "nohup sh sweep.sh > /dev/null 2>&1 &")
    try:
        cli("add", "plain==2.0", "--no-smoke")
        cli("add", "other", "--no-smoke")
    finally:
        Path("go").write_text("\n")
    deadline = time.monotonic() + 30
    while not Path("result").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert Path("result").read_text() == "1.0\n"


def test_pruning_leaves_the_users_folders_in_a_shared_cache(tmp_path):
    mine = [write(tmp_path / "cache" / name, "mine") for name in ("uv/a", "repodata/a", "logs/build-1.log", "conda/a")]
    solve_here("plain")
    cli("cache", "prune", "--all")
    assert all(path.exists() for path in mine)


def test_pruning_waits_for_a_solve():
    prune = f"import subprocess; p = subprocess.Popen({[*DSENV, 'cache', 'prune', '--all']!r}, stderr=subprocess.PIPE)"
    action = f"{prune}; print('prune:', p.stderr.readline())"
    ended = with_action(action, WHILE_UV_RESOLVES, "solve", *TARGET, "-o", "env.lock")
    assert ended.returncode == 0 and "prune: b'Waiting" in ended.stdout


def test_detach_leaves_another_environments_toolchain(tmp_path):
    first, second = Venv(tmp_path / "a"), Venv(tmp_path / "b")
    first.attach()
    second.attach(*A100, "-p", first.prefix / "dsenv-toolchain")
    cli("detach", "--python", first.python)
    assert "release 12.1" in second.sees("os.popen('nvcc --version').read()")


@pytest.mark.parametrize("folder", ["dsenv-toolchain", "../elsewhere"])
def test_detach_clears_up_after_a_killed_attach(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    venv = Venv(tmp_path / "venv")
    before = venv.files()
    command = ("attach", "--python", venv.python, "--no-smoke", *A100, "-p", venv.prefix / folder)
    assert with_action("os.kill(os.getpid(), 9)", r"rename.*\.pth'", *command).returncode == -9
    cli("detach", "--python", venv.python)
    assert venv.files() == before and not list(tmp_path.glob("elsewhere/*"))


def test_a_link_among_the_notes_of_jobs_is_not_followed(start):
    start("plain\n", install=True)
    run(".dsenv/bin/python", "-c", "")
    [note] = Path(".dsenv/dsenv/jobs").iterdir()
    note.unlink()
    note.symlink_to(write("thesis.tex", "mine\n").absolute())
    subprocess.run([".dsenv/bin/python", "-c", ""], check=True)
    assert Path("thesis.tex").read_text() == "mine\n"


def test_an_old_generation_brings_back_no_earlier_state(start):
    start("plain\n", install=True)
    replaced, removed = write(".dsenv/share/model.bin", "first"), write(".dsenv/share/notes", "first")
    cli("add", "other", "--no-smoke")
    for path in (replaced, removed):
        with path.open("a") as stream:
            stream.write(", second")
    os.utime(write("best", "best"), (1, 1))
    Path("best").replace(replaced)
    removed.unlink()
    cli("add", "tool", "--no-smoke")
    assert replaced.read_text() == "best" and not removed.exists() and not list(replaced.parent.glob("*.yours"))


def test_what_a_job_writes_into_its_old_generation_is_kept(start):
    start("plain\n", install=True)
    write(".dsenv/share/latest", "step 1")
    old = Path(".dsenv/share").resolve()
    cli("add", "other", "--no-smoke")
    write(old / "step-2", "weights")
    write(old / "draft", "step 2").replace(old / "latest")
    cli("add", "tool", "--no-smoke")
    found = [Path(".dsenv/share", name).read_text() for name in ("step-2", "latest", "latest.yours")]
    assert found == ["weights", "step 1", "step 2"]


def test_run_puts_a_locked_release_back(start, registries):
    start("plain\n", install=True)
    pip_install(registries, "plain-1.0")
    assert "plain was installed by hand" in cli("run", "--no-smoke", "true").stderr and version_in_use("plain") == "2.0"
