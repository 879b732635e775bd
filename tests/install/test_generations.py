"""Updates install only the difference, and change nothing under a running job."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import dsenv
from dsenv.install.environment import Environment
from dsenv.install.generations.folder import Generations
from dsenv.util.files import MARKER
from tests.support.commands import DSENV, cli, plain_version, run, write
from tests.support.packages import Index
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

PACKAGES = f"lib/python{PYTHON}/site-packages"
LATE_IMPORT = "print('ready', flush=True); input(); import plain; print(plain.__version__)"


def generations():
    return sorted(int(path.name) for path in Path(".dsenv/.generations").glob("0*") if not path.is_symlink())


def contents(prefix):
    """Every file's content, without the prefix in it. The files that only dsenv and the installers read are left out."""
    found = {}
    for path in prefix.rglob("*"):
        name = str(path.relative_to(prefix))
        if name.startswith(("dsenv/", "conda-meta/")) or "__pycache__" in name or ".dist-info/" in name:
            continue
        if path.is_symlink():
            found[name] = os.readlink(path)
        elif path.is_file():
            content = path.read_bytes()
            if b"BUILT_WITH" not in content:  # a cached build names the compiler of its day
                content = content.replace(bytes(prefix), b"").replace(bytes(prefix.parents[1]), b"")
            found[name] = (content, path.stat().st_mode)
    return found


class TestUpdates:
    @pytest.mark.parametrize(
        ("before", "after"),
        [
            ({"requirements": ["plain==1.0", "tool"]}, {"requirements": ["plain==2.0", "tool", "only-sdist"]}),
            ({"requirements": ["tool", "kernels"], "conda": ["placed"]}, {"conda": ["placed", "hmmer"]}),
            ({"conda": ["hmmer"]}, {"requirements": ["kernels"], "conda": ["numpy"]}),
            ({"conda": ["numpy"]}, {"requirements": ["deepspeed==0.18.9"]}),
        ],
    )
    def test_the_result_is_that_of_a_whole_installation(self, solve, create, before, after, monkeypatch):
        def solved(request):
            return solve("torch==2.8.0", *request.get("requirements", ()), conda=request.get("conda", ()))

        old = create(solved(before))
        untouched = contents(old)
        monkeypatch.setattr("dsenv.install.create.Creator.install", None)
        updated = create(solved(after))
        assert contents(old) == untouched and dsenv.verify().steps[0].detail == "as locked"
        assert (updated / PACKAGES / "torch/__init__.py").samefile(old / PACKAGES / "torch/__init__.py")
        dsenv.write_lock(solved(after), "env.lock")
        cli("create", "--no-smoke", "-p", ".other")
        assert contents(updated) == contents(Generations.at(".other").current.prefix)

    def test_a_build_sees_its_tools_and_not_the_wheels_that_are_there(self, solve, create):
        create(solve("plain"))
        assert "'torch': False" in (create(solve("only-sdist")) / PACKAGES / "only_sdist/__init__.py").read_text()

    def test_only_the_new_files_are_fetched_or_looked_at(self, solve, create, mirror, tmp_path):
        create(solve("plain"))
        lock = solve("plain", "other")
        shutil.rmtree(tmp_path / "cache")
        mirror.log.clear()
        create(lock)
        assert mirror.downloads() == {"other-1.0-py3-none-any.whl"}

    def test_a_file_that_two_packages_share_is_neither_lost_nor_written_through(self, solve, create, monkeypatch):
        monkeypatch.setenv("UV_LINK_MODE", "copy")
        index = Index(Path("pages"), Path("files"), "")
        first, second = (f"./{index.wheel(name, '1', files={'shared.py': name})}" for name in ("first", "second"))
        old = create(solve(first))
        create(solve(first, second))
        assert (old / PACKAGES / "shared.py").read_text() == "first"
        assert (create(solve(second)) / PACKAGES / "shared.py").read_text() == "second"

    def test_packages_that_were_installed_by_hand_are_named(self, solve, create):
        prefix = create(solve("plain"))
        for name in ("by_hand-1.5", "other-0.1"):
            (prefix / PACKAGES / f"{name}.dist-info").mkdir()
        dsenv.write_lock(solve("plain", "other"), "env.lock")
        assert "by hand, and are dropped: by-hand 1.5. " in cli("create", "--no-smoke").stderr
        assert dsenv.verify().added == ()

    def test_a_moved_folder_is_made_anew(self, solve, create):
        lock = solve("tool")
        create(lock, "first")
        Path("first").rename("other")
        prefix = create(lock, "other")
        assert run("other/bin/tool").stdout.strip() == str(prefix)


class TestRunningJobs:
    @pytest.mark.parametrize(
        "command",
        [
            [*DSENV, "run", "python", "-c", LATE_IMPORT],
            [".dsenv/bin/python", "-c", LATE_IMPORT],
            [
                "sh",
                "-c",
                ". .dsenv/bin/activate; echo ready; read _; python -c 'import plain as p; print(p.__version__)'",
            ],
        ],
        ids=["run", "python", "script"],
    )
    def test_a_job_keeps_its_generation_until_it_ends(self, solve, create, command):
        first = create(solve("plain==1.0"))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
            assert job.stdout.readline() == "ready\n"
            for more in ((), ("other",), ("tool",)):
                create(solve("plain==2.0", *more))
            assert generations() == [1, 3, 4]
            assert job.communicate("\n")[0] == "1.0\n"
        create(solve("plain==2.0"))
        assert generations() == [4, 5]
        # A notebook's kernel has stored this path.
        assert run(first / "bin/python", "-c", "import plain; print(plain.__version__)").stdout == "2.0\n"

    def test_a_job_on_another_node_is_waited_out(self, solve, create, monkeypatch):
        note = write(Environment(create(solve("plain"))).jobs / "node-7.4026531836.1000", "1 1\n")
        create(solve("other"))
        create(solve("tool"))
        assert generations() == [1, 2, 3]
        os.utime(note, (0, time.time() - 8 * 86400))
        monkeypatch.setenv("DSENV_LONGEST_JOB_DAYS", "7")
        create(solve("plain"))
        assert generations() == [3, 4]

    def test_an_interactive_shell_follows_a_change_and_shows_it_in_the_prompt(self, solve, create):
        create(solve("plain==1.0"))
        dsenv.write_lock(solve("plain==2.0"), "env.lock")
        script = f"""PS1='> '; . .dsenv/bin/activate; . .dsenv/bin/activate; echo "$PS1"
            {" ".join(DSENV)} create --no-smoke >/dev/null
            python -c 'import os, plain; print(plain.__version__, "-include-" in os.environ["TORCH_EXTENSIONS_DIR"])'
            deactivate; echo "$PS1" "${{CONDA_PREFIX-unset}}\""""
        shown = run("bash", "--norc", "-ic", script, start_new_session=True).stdout
        assert shown.splitlines() == ["(project) > ", "2.0 False", ">  unset"]


class TestFormat1:
    @pytest.fixture
    def flat(self, solve):
        """An environment whose packages lie in the folder itself."""
        from dsenv.context import Context
        from dsenv.install.create import Creator
        from dsenv.install.package_source import PackageSource
        from dsenv.table.load import load_table

        context, environment = Context(load_table()), Environment.at(".dsenv")
        Creator(context, solve("plain==1.0"), PackageSource(context.downloads, Path.cwd())).install(environment)
        write(environment.prefix / MARKER, '{"format": 1, "state": "installed"}')

    @pytest.mark.parametrize("can_exchange", [True, False], ids=["local", "nfs"])
    def test_it_is_updated_in_place(self, flat, solve, create, monkeypatch, can_exchange):
        if not can_exchange:
            monkeypatch.setattr("dsenv.install.generations.migrate._exchange", lambda *_: False)
        create(solve("plain==2.0"))
        assert plain_version() == "2.0" and os.listdir() == [".dsenv"] and generations() == [0, 1]

    def test_it_is_left_alone_while_a_job_runs_from_it(self, flat, solve, create):
        command = [".dsenv/bin/python", "-c", LATE_IMPORT]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
            job.stdout.readline()
            with pytest.raises(dsenv.NoFitError, match=f"Process {job.pid} runs from"):
                create(solve("plain==2.0"))
            assert job.communicate("\n")[0] == "1.0\n"
