"""A cloned repository with each kind of fault is locked, proven and mended, against the tiny registries."""

import os
import shutil
from pathlib import Path

import pytest

import dsenv
from dsenv.lock.model import locked_versions
from tests.conftest import point_at
from tests.repair.test_fix import in_process
from tests.support import scenario
from tests.support.commands import GIT, SAMPLES, cli, cli_json, run, write
from tests.support.packages import Index
from tests.support.registry import PYTHON

pytestmark = [pytest.mark.journey, pytest.mark.usefixtures("clone")]

TARGET = ("--gpu", "4090", "--driver", "535", "--python", PYTHON)
TABLE = """format = 1
of-their-time.packages = "fast-lib partner tuner"
module = { tuner = "tuner", for_the_command = "for-the-command", client = "client", fast_lib = "fast-lib", rare = "rare" }
"""
OLD_TRAINER, NEW_TRAINER = (
    f"class Trainer:\n    def __init__(self, {name}=None): ..." for name in ("tokenizer", "new")
)
RELEASES = [
    ("fast-lib", "1.0", "2022-01-01", OLD_TRAINER),
    ("fast-lib", "1.1", "2023-01-01", OLD_TRAINER),
    ("fast-lib", "1.2", "2024-01-01", OLD_TRAINER + "\nadded = 1"),
    ("fast-lib", "2.0", "2025-01-01", NEW_TRAINER + "\nadded = 1"),
    ("partner", "1.0", "2022-06-01", "from fast_lib import Trainer"),
    ("partner", "2.0", "2025-06-01", "from fast_lib import added"),
    ("client", "0.8", "2020-01-01", "old_object = late_name = 1"),
    ("client", "0.9", "2020-01-01", "old_object = 1"),
    *(("client", f"1.{minor}", "2020-01-01", "") for minor in range(9)),
    ("tuner", "1.0", "2023-02-01", ""),
    ("tuner", "2.0", "2025-01-01", ""),
    ("never-used", "1.0", "2020-01-01", "raise ImportError('broken')"),
    *((name, "1.0", "2020-01-01", "") for name in ("for-the-command", "rare", "stranger", "optional-speedup", "utils")),
]


@pytest.fixture
def clone(registries, serve, tmp_path, monkeypatch, ops_pass):
    root = scenario.publish(tmp_path / "registries", registries[0], {})
    index = Index(root / "pypi/simple", root / "own-files", "/own-files")
    for name, version, day, code in RELEASES:
        index.wheel(name, version, files={f"{name.replace('-', '_')}/__init__.py": code}, day=day)
    index.wheel("odd-name", "1.0", files={"oddmodule.py": ""})
    point_at(monkeypatch, serve(root).url)
    monkeypatch.setenv("DSENV_TABLE", str(write(tmp_path / "table.toml", TABLE)))
    shutil.copytree(SAMPLES / "repository", ".", dirs_exist_ok=True)
    for path in Path().rglob("*.py.txt"):
        path.rename(path.with_suffix(""))
    for words in (["init"], ["add", "-A"], ["commit", "-m", "All"]):
        run(*GIT, *words, env={"GIT_COMMITTER_DATE": "2023-06-01T12:00:00Z"})


def solved(*arguments):
    said = cli("solve", *TARGET, *arguments, "-o", "env.lock").stderr
    lock = dsenv.read_lock("env.lock")
    return said, locked_versions(lock), {added.requirement: added.reason for added in lock.stack.added}


def create():
    return dsenv.create(table=os.environ["DSENV_TABLE"])


class TestSolve:
    def test_the_folder_the_code_and_the_notes_are_read(self):
        said, versions, added = solved()
        assert "entry scripts: scripts/train.py" in said and "DeepSpeed config: configs/zero.json" in said
        assert {name: versions[name] for name in ("fast-lib", "client", "tuner")} == {
            "fast-lib": "1.1",
            "client": "0.9",
            "tuner": "1.0",
        }
        assert dsenv.read_lock("env.lock").request.editables == (".",)
        assert added["odd-name"] == "small/data.py:1 imports oddmodule" and "for-the-command" in added
        assert added["client<1"] == "small/data.py:2 uses client.old_object, which only client<1 has"
        assert added["tuner==1.0"] == "README.md:4 has tuner==1.0" and "is of 2023-" in added["fast-lib<1.2"]
        assert versions.keys().isdisjoint(("stranger", "optional-speedup")) and not Path("it-ran").exists()
        first = Path("env.lock").read_text()
        solved()
        assert Path("env.lock").read_text() == first and cli_json("check")["ok"]

    def test_init_writes_it_down_and_solve_gives_the_same(self):
        _, versions, _ = solved()
        Path("env.lock").unlink()
        cli("init", *TARGET)
        assert 'entry = ["scripts/train.py"]' in Path("pyproject.toml").read_text()
        cli("solve")
        assert locked_versions(dsenv.read_lock("env.lock")) == versions and cli_json("check")["ok"]

    @pytest.mark.parametrize("arguments", [["--no-project"], ["plain"]])
    def test_the_project_can_be_left_out(self, arguments):
        said, versions, _ = solved(*arguments)
        assert "fast-lib" not in versions and "Read from" not in said

    def test_leaving_it_out_drops_no_input_of_a_lock(self):
        solved()
        assert "fast-lib" in solved("--no-project")[1]
        assert "fast-lib" not in solved("--no-project", "--replace-inputs")[1]

    @pytest.mark.parametrize("day", ["2024-02-31", "20240201", "yesterday"])
    def test_a_day_must_exist(self, day):
        assert "--as-of takes a day" in cli("solve", *TARGET, "--as-of", day, status=2).stderr

    def test_without_a_day_the_code_alone_holds_a_package(self):
        shutil.rmtree(".git")
        write("README.md", "pip install odd-name")
        _, versions, added = solved()
        assert (versions["fast-lib"], versions["tuner"]) == ("1.2", "2.0")
        assert "fast_lib.Trainer(tokenizer=)" in added["fast-lib<2"]

    def test_a_day_yields_to_the_code_and_says_so(self):
        write("small/data.py", "from fast_lib import added\nTOKENIZER = None")
        said, versions, _ = solved()
        assert versions["fast-lib"] == "1.2" and "warning: fast-lib is 1.2, although" in said
        assert "time-fast-lib" in dict(dsenv.read_lock("env.lock").faults)

    def test_no_package_is_guessed(self):
        write("small/data.py", "import utils")
        said, versions, _ = solved()
        assert "utils" not in versions and "small/data.py:1 imports utils, and no locked package" in said

    def test_check_notices_a_new_import(self):
        solved()
        write("small/data.py", "import plain, json\nimport rare")
        [problem] = cli_json("check", status=1)["problems"]
        assert problem == {
            "code": "stale",
            "message": "small/data.py:2 imports rare, which the lock was not solved for",
        }
        assert "rare" in solved()[1] and cli_json("check")["ok"]

    def test_a_freeze_that_contradicts_itself_is_only_preferred(self):
        write("requirements.txt", "".join(f"absent-{number}==1\n" for number in range(40)) + "fast-lib==1.0\n")
        said, versions, _ = solved()
        assert versions["fast-lib"] == "1.0" and "cannot all be installed together" in said

    def test_an_old_pin_gets_partners_of_its_time_until_one_is_upgraded(self):
        assert solved("partner==1.0", "fast-lib")[1]["fast-lib"] == "1.0"
        assert solved("-P", "fast-lib")[1]["fast-lib"] == "2.0" == solved()[1]["fast-lib"]

    def test_a_package_is_held_to_the_names_that_another_has(self):
        _, versions, added = solved("fast-lib<1.2", "partner")
        assert versions["partner"] == "1.0"
        assert added["partner<2"] == "partner 2.0 uses fast_lib.added, which only fast-lib>=1.2 has"


class TestProof:
    def test_the_scripts_import_and_an_unused_package_cannot_fail_it(self):
        solved()
        report = create()
        steps = {step.name: step.status for step in report.steps}
        assert not report.failed and steps["imports of scripts/train.py"] == steps["imports of small"] == "passed"
        assert steps["import never-used"] == "skipped" and not Path("it-ran").exists()
        assert run("git", "status", "--short").stdout.split() == ["??", "env.lock"]
        assert "nothing to fix" in in_process("fix")[1]

        write("small/data.py", "import never_used")
        report = create()
        assert report.failed and not report.repeated and "broken" in report.error

        for lacking, code in {"data": "open('gone')", "variables": "import os; os.environ['NO_KEY']"}.items():
            write("small/data.py", code)
            report = create()
            assert not report.failed and any(f"stops on your {lacking}" in gap for gap in report.not_proven)

        for finding, code in {
            "own-fault": "1 / 0",
            "packages-at-odds": "raise RuntimeError('needs client>=5')",
        }.items():
            write("small/data.py", code)
            assert [found.code for found in create().findings] == [finding]

    def test_an_import_that_is_sure_to_run_fails_it_wherever_it_stands(self):
        solved()
        for code in (
            "def go():\n    import absent\ngo()",
            "try:\n    import absent\nexcept ImportError:\n    import absent_too",
            "import subprocess\nimport small.data",
        ):
            write("small/data.py", "import subprocess\nsubprocess.run(['no-such-compiler'])")
            write("scripts/train.py", code)
            assert {step.name: step.status for step in create().steps}["imports of scripts/train.py"] == "failed"

    def test_an_import_that_needs_the_network_hides_no_later_fault(self):
        solved()
        write("small/data.py", "import socket\nsocket.getaddrinfo('example.org', 80)")
        write("scripts/train.py", "import small.data\nimport fast_lib")
        assert {step.name: step.status for step in create().steps}["imports of scripts/train.py"] == "skipped"
        write("scripts/train.py", "import small.data\nfrom fast_lib import gone")
        assert create().failed

    def test_the_manifests_commands_come_last_and_stay_out_of_the_lock(self):
        cli("init", *TARGET)
        manifest = Path("pyproject.toml").read_text()
        write("pyproject.toml", manifest + 'prove = ["python scripts/train.py"]\n')
        cli("solve")
        cli("check")
        assert "python scripts" not in Path("env.lock").read_text() and not Path("it-ran").exists()
        assert not create().failed and Path("it-ran").exists()
        write("pyproject.toml", manifest + 'prove = ["python scripts/train.py --wrong"]\n')
        assert [finding.code for finding in create().findings] == ["own-fault"]


class TestFix:
    def test_a_command_is_the_judge_and_the_wheels_name_the_release(self):
        solved()
        status, said = in_process("fix", "--", "python", "scripts/train.py", "--late")
        assert status == 0 and locked_versions(dsenv.read_lock("env.lock"))["client"] == "0.8", said
        assert "Tried: client<0.9." in said
        cli("run", "--no-sync", "python", "scripts/train.py", "--late")

    @pytest.mark.parametrize(("flags", "what"), [("--data gone", "data"), ("--greedy", "memory"), ("--wrong", "code")])
    def test_it_stops_where_the_fault_is_the_users(self, flags, what):
        solved()
        before = Path("env.lock").read_text()
        status, said = in_process("fix", "--", "python", "scripts/train.py", *flags.split())
        assert status == 1 and f"fails on your {what}" in said and "Tried" not in said
        assert Path("env.lock").read_text() == before


def test_the_doctor_reads_from_the_wheels_which_release_last_had_a_name():
    log = """Traceback (most recent call last):
  File "/home/me/train.py", line 1, in <module>
    from client import old_object
ImportError: cannot import name 'old_object' from 'client' (/env/lib/python3.11/site-packages/client/__init__.py)
"""
    [finding] = cli_json("doctor", write("log", log), status=1)["findings"]
    assert "last release with it is 0.9" in finding["message"] and "dsenv add 'client<1'" in finding["fix"]
