"""A package's source is part of its identity."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.safe.common import folder_package, locked, solve_here
from tests.support.commands import DSENV, GIT, cli, commit_all, run, write
from tests.support.packages import sha256

pytestmark = pytest.mark.journey


@pytest.fixture(params=["git", "folder", "wheel"])
def own_line(request, ours, tmp_path):
    """A line that takes `plain` 1.0 from a place of the user's."""
    if request.param == "git":
        commit_all(folder_package(tmp_path / "fork", "plain"))
        return f"plain @ git+{(tmp_path / 'fork').as_uri()}\n"
    folder_package("lib/plain", "plain")
    return "-e ./lib/plain\n" if request.param == "folder" else f"./wheels/{ours.plain.name}\n"


def test_adding_a_range_keeps_the_address(start, own_line):
    file = start(own_line)
    before = locked("plain").source
    cli("add", "plain>=1", "--no-sync")
    assert (file.read_text(), locked("plain").source) == (own_line, before)
    assert "--change-source plain" in cli("add", "plain>=2", "--no-sync", status=1).stderr
    cli("add", "plain>=2", "--no-sync", "--change-source", "plain")
    assert (file.read_text(), locked("plain").source) == ("plain>=2\n", "pypi")


def test_removing_an_address_does_not_let_a_namesake_in(start, own_line):
    file = start(f"{own_line}other[more]\n")
    before = file.read_text(), Path("env.lock").read_text()
    assert "error[source-changed]" in cli("remove", "plain", "--no-sync", status=1).stderr
    assert (file.read_text(), Path("env.lock").read_text()) == before


def test_an_edit_by_hand_does_not_either(start, own_line):
    start(own_line).write_text("plain\n")
    assert "error[source-changed]" in cli("solve", status=1).stderr


def test_a_line_keeps_its_index(start, mirror):
    line = f"torch==2.7.1+cu118 --index-url {mirror.url}/whl/cu118  # for the old nodes\n"
    file = start(line)
    cli("add", "torch==2.7.1", "--no-sync")
    assert file.read_text() == line.replace("==2.7.1+cu118", "==2.7.1")


with_and_without_hashes = pytest.mark.parametrize("ours", [True, False], indirect=True)


@with_and_without_hashes
def test_a_sites_index_with_a_file_of_the_same_name_is_no_copy(ours, serve, tmp_path):
    solve_here("plain==1.0", env={"UV_INDEX": f"team={serve(tmp_path).url}/ours/simple"})
    assert (locked("plain").source, locked("plain").sha256) == ("team", sha256(ours.plain))


@with_and_without_hashes
def test_a_files_index_outranks_the_sites(ours, serve, tmp_path, mirror, monkeypatch):
    monkeypatch.delenv("DSENV_INDEX_URL")
    write("requirements.txt", f"--index-url {serve(tmp_path).url}/ours/simple\nplain==1.0\n")
    solve_here("-r", "requirements.txt", env={"PIP_INDEX_URL": f"{mirror.url}/pypi/simple"})
    assert locked("plain").sha256 == sha256(ours.plain)


@pytest.mark.parametrize("variable", ["UV_INDEX", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"])
def test_a_place_that_is_not_mounted_is_an_error(variable, tmp_path):
    said = solve_here("plain", env={variable: (tmp_path / "not-mounted").as_uri()}, status=None)
    assert said.returncode and "not-mounted" in said.stderr and not Path("env.lock").exists()


def test_a_package_that_was_just_published_is_found_on_its_index(ours, serve, tmp_path):
    site = {"UV_INDEX": f"team={serve(tmp_path).url}/ours/simple"}
    solve_here("other", env=site)
    Path("env.lock").unlink()
    wheel = ours.wheel("other", "1.5")
    solve_here("other", env=site)
    assert (locked("other").source, locked("other").sha256) == ("team", sha256(wheel))


@pytest.mark.parametrize("output", ["-o", ">"])
def test_a_merge_keeps_the_inputs_of_both_branches(output):
    solve_here()
    commit_all()
    run(*GIT, "branch", "theirs")
    for branch, package in (("ours", "hmmer"), ("theirs", "libaio")):
        run(*GIT, "checkout", "-qB" if branch == "ours" else "-q", branch)
        cli("add", "--conda", package, "--no-sync")
        run(*GIT, "commit", "-qam", package)
    run(*GIT, "merge", "ours", status=1)
    run("sh", "-c", f"{shlex.join(DSENV)} solve {output} env.lock")
    assert locked("hmmer") and locked("libaio")


def test_a_namesake_of_a_private_need_neither_runs_nor_holds_back(ours, pypi, serve, tmp_path):
    files = {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')", "setup.py": "setup(install_requires=f())"}
    files["pyproject.toml"] = '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n'
    pypi.sdist("core", "9.0", files=files)
    for name, version, needs in (
        ("core", "1.0", []),
        ("in-house", "1.0", []),
        ("app", "1.0", ["core"]),
        ("app", "2.0", ["core", "in-house==1.0"]),
    ):
        ours.wheel(name, version, needs)
    solve_here("app", env={"PIP_EXTRA_INDEX_URL": f"{serve(tmp_path).url}/ours/simple"})
    assert [locked(name).version for name in ("app", "core", "in-house")] == ["2.0", "1.0", "1.0"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("place", ["pinned index", "find-links"])
def test_a_place_that_now_has_another_file_of_that_name_is_refused(place, ours, serve, tmp_path, mirror, registries):
    index = '[tool.uv.sources]\nplain = { index = "corp" }\n[[tool.uv.index]]\nname = "corp"\nurl = "http://127.0.0.1:9"\nexplicit = true\n'
    write(
        "pyproject.toml",
        '[project]\nname = "p"\nversion = "1"\ndependencies = ["plain==1.0"]\n' + (index if "index" in place else ""),
    )
    first, second = (
        {"UV_INDEX": f"corp={url}/simple"} for url in (f"{serve(tmp_path).url}/ours", f"{mirror.url}/pypi")
    )
    if place == "find-links":
        shutil.copy(registries[0] / "pypi/files" / ours.plain.name, write("others/README", "").parent)
        first, second = {"PIP_FIND_LINKS": "wheels"}, {"PIP_FIND_LINKS": "others"}
    solve_here("-r", "pyproject.toml", env=first)
    assert "error[source-changed]" in solve_here("tool", env=second, status=1).stderr
    assert locked("plain").sha256 == sha256(ours.plain)


def test_a_sites_own_build_of_torch_is_not_passed_over(ours, serve, tmp_path):
    ours.wheel("torch", "2.6.0")
    site = {"UV_INDEX": f"team={serve(tmp_path).url}/ours/simple"}
    assert "--torch-index pypi" in solve_here("torch==2.6.0", env=site, status=1).stderr
    solve_here("torch==2.6.0", "--torch-index", "pypi", env=site)
