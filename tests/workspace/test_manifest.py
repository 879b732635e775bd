"""The manifest, and `dsenv init`."""

import os
from pathlib import Path

import pytest

import dsenv
from dsenv.inputs.manifest import find_manifest
from dsenv.inputs.root import find_root
from dsenv.lock.format.read import read_locks
from dsenv.lock.model import locked_versions
from tests.support.commands import DSENV, SAMPLES, cli, cli_json, run, stand_in_smi, write
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey


def manifest(text):
    write("dsenv.toml", text)
    return find_manifest(Path.cwd())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ds_config = ['a']", "Did you mean ds-config?"),
        ("[environments]\nci = {gpus = ['none']}", "Did you mean gpu?"),
        ("requirements = ['a.txt']", "under `requirement`"),
        ("python = 3.10", "in quotes"),
        ("no-prebuilt = 'perhaps'", "true or false"),
        ("index = 'corp=https://example.org'", "must not hold an address"),
        ("torch-index = 'mine'", "pypi or pytorch"),
        ("[environments]\n'a b' = {}", "a plain name"),
        ("gpu = [", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(text, said):
    with pytest.raises(dsenv.InputError) as raised:
        manifest(text)
    assert "dsenv.toml" in raised.value.message and said in raised.value.message + raised.value.hint


def test_an_environment_adds_to_lists_and_replaces_the_rest():
    write("requirements.txt", "plain")
    text = "gpu = 'h100'\ndriver = 580\nconda = 'a'\npython = '3.11'\n[environments.ci]\ngpu = 'none'\nconda = ['b']\npython = '3.12'"
    ci = manifest(text).environments["ci"]
    assert (ci.machines.gpu, ci.machines.driver) == (("none",), None)
    assert ci.request == dsenv.Request(files="requirements.txt", conda=["a", "b"], python="3.12")


def test_two_manifests_are_refused(project):
    with pytest.raises(dsenv.InputError, match="has both"):
        manifest("")


def test_commands_work_from_a_subfolder(project, monkeypatch):
    Path("src/deep").mkdir(parents=True)
    monkeypatch.chdir("src/deep")
    assert cli("solve").stdout == ""
    cli("create", "--no-smoke")
    assert cli("run", "python", "-c", "import os, plain; print(os.getcwd())").stdout.strip() == os.getcwd()
    assert cli_json("check")["ok"] and cli_json("plan")["python"] == PYTHON and os.listdir() == []
    # Another lock does not take the project's environment.
    Path("other.lock").write_bytes(Path("../../env.lock").read_bytes())
    cli("create", "other.lock", "--no-smoke")
    assert Path(".dsenv").exists()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_a_strangers_lock_in_a_folder_for_everyone_is_no_project():
    os.chown(write("shared/env.lock", ""), 12345, 12345)
    Path("shared/mine").mkdir()
    assert find_root("shared/mine") == os.path.abspath("shared")
    Path("shared").chmod(0o1777)
    assert find_root("shared/mine") == os.path.abspath("shared/mine")


def test_the_two_commands_of_a_project_without_one_still_work(project):
    run("sh", "-c", f"{' '.join(DSENV)} solve --gpu 4090 > env.lock")
    assert locked_versions(dsenv.read_lock("env.lock"))["plain"] == "1.0" and cli_json("check", status=None)["ok"]


def test_check_notices_each_change_of_it(project):
    cli("solve")
    text = project.read_text()
    for old, new, said in (
        ("driver = 535", "driver = 570", "other machines"),
        ("RTX 4090", "A100", "other machines"),
        ("driver = 535", "driver = 535\nconda = 'hmmer'", "`conda` in pyproject.toml has hmmer"),
        ("driver = 535", "environments.ci.gpu = 'none'", "the environment ci, which is not locked"),
    ):
        project.write_text(text.replace(old, new))
        assert said in dsenv.check()[0].message
    project.write_text(text.replace("driver = 535", ""))
    assert dsenv.check() == []


def test_a_package_on_the_command_line_drops_nothing_and_says_what_lasts(project):
    cli("solve")
    said = cli("solve", "other", "-o", "env.lock").stderr
    assert "+  other  1.0" in said and "`dsenv add`" in said and "tool" in locked_versions(dsenv.read_lock("env.lock"))
    before = Path("env.lock").read_text()
    assert "-  other  1.0" in cli("solve", "--dry-run").stdout and Path("env.lock").read_text() == before


def test_without_one_a_package_that_is_named_is_added(solve):
    dsenv.write_lock(solve("plain"), "env.lock")
    cli("solve", "other>=1", "-o", "env.lock")
    assert dsenv.read_lock("env.lock").request.requirements == ("plain", "other>=1")


class TestInit:
    def test_from_a_lock_which_stays_in_step(self, mirror, host):
        stand_in_smi(host / "bin", [("NVIDIA A100-SXM4-80GB", "8.0")] * 2, "550.54.15")
        write("requirements.txt", "plain\n")
        cli("solve", "-r", "requirements.txt", "--conda", "hmmer", "--python", PYTHON, "-o", "env.lock")
        before = Path("env.lock").read_text()
        cli("init")
        assert 'gpu = ["A100"]' in Path("dsenv.toml").read_text() and dsenv.check() == []
        cli("solve")
        assert Path("env.lock").read_text() == before
        assert "has the project's settings already" in cli("init", status=2).stderr

    def test_a_lock_without_files_does_not_gain_the_projects(self, solve):
        write("requirements.txt", "no-such-package\n")
        dsenv.write_lock(solve("plain"), "env.lock")
        cli("init")
        assert dsenv.check() == []

    def test_in_an_empty_folder_and_then_more_environments(self, mirror):
        cli("init", "--gpu", "h100", "--driver", "580")
        write("nodes.toml", (SAMPLES / "cluster-1.toml").read_text())
        cli("init", "--env", "cluster", "--machine", "nodes.toml")
        cli("init", "--env", "ci", "--gpu", "none", "--conda", "hmmer")
        assert (
            Path("pyproject.toml")
            .read_text()
            .endswith(
                """default = {gpu = ["H100"], driver = "580"}
cluster = {machine = ["nodes.toml"]}
ci = {gpu = ["none"], conda = ["hmmer"]}
"""
            )
        )
        cli("solve")
        assert list(read_locks("env.lock")) == ["default", "cluster", "ci"]

    def test_the_tables_around_it_stay_as_they_are(self, project):
        cli("init", "--env", "ci", "--gpu", "none")
        assert project.read_text().endswith("""ci = {gpu = ["none"]}\n\n[tool.other]\nkeep = 'me'\n""")

    @pytest.mark.parametrize("pyproject", [None, "[build-system]\nrequires = []\n"])
    def test_beside_a_setup_py_it_takes_that(self, pyproject):
        write("setup.py", "setup(name='me', install_requires=['plain'])")
        if pyproject:
            write("pyproject.toml", pyproject)
        cli("init", "--gpu", "none")
        found = find_manifest(Path.cwd())
        assert found.common.request.files == ("setup.py",) and "[project]" not in found.path.read_text()
        assert Path("pyproject.toml").exists() == bool(pyproject)

    def test_the_first_environment_keeps_its_flags_to_itself(self):
        cli("init", "--env", "cluster", "--gpu", "h100", "--conda", "hmmer")
        cli("init", "--env", "ci", "--gpu", "none")
        assert [entry.request.conda for entry in find_manifest(Path.cwd()).environments.values()] == [("hmmer",), ()]

    def test_a_mistake_writes_nothing(self):
        write("pyproject.toml", "[project]\nname = 'me'\n")
        cli("init", "--gpu", "h100", "--extra", "nope", status=2)
        assert Path("pyproject.toml").read_text() == "[project]\nname = 'me'\n"
