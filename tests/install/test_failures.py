"""Nothing is lost when a download, an installation or dsenv itself fails. See also test_full_disks.py."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import dsenv
from dsenv.fetch import downloads
from dsenv.install.environment import Environment
from dsenv.lock.locate import downloaded_files
from dsenv.proof.ops.probe_run import ProbeRun
from tests.support.commands import DSENV, cli, cli_json, plain_version, run, start, write
from tests.support.daemons import wait_until
from tests.support.packages import source_tree
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey


class TestDownloads:
    @pytest.mark.parametrize("part", ["cuda-nvcc-impl-", "nvidia_cublas"])
    def test_a_file_with_the_wrong_hash_is_not_installed(self, solve, create, mirror, part):
        lock = solve()
        mirror.faults[part].append("corrupt")
        with pytest.raises(dsenv.SurroundingsError, match="has sha256"):
            create(lock)
        assert not Path(".dsenv").exists()

    def test_nor_is_one_from_a_cache(self, solve, create, tmp_path):
        lock = solve("plain")
        first = create(lock, "first")
        for path in (
            first / f"lib/python{PYTHON}/site-packages/plain/__init__.py",
            first / "share/gxx",
            *tmp_path.glob("cache/files/*/tqdm*"),
        ):
            with path.open("a") as stream:  # in place, so that it reaches the cache through hard links
                stream.write("\n__version__ = 'edited'")
        assert (create(lock) / "share/gxx").read_text() == "13.1.0"
        assert plain_version() == "2.0"

    def test_a_library_is_mended_before_the_proof(self, solve, create, monkeypatch):
        lock, library = solve(), f"lib/python{PYTHON}/site-packages/nvidia/cublas/lib/libcublas.so.12"
        first = create(lock, "first") / library
        whole, seen = first.read_bytes(), []
        first.write_bytes(b"edited")

        def run_probe(python, *_):
            seen.append((python.parents[1] / library).read_bytes())
            return ProbeRun(False, [], "stopped", None)

        monkeypatch.setattr("dsenv.proof.ops.build.run_probe", run_probe)
        dsenv.create(lock)
        assert set(seen) == {whole}

    def test_a_cache_of_uvs_that_lost_its_files_is_filled_again(self, solve, create, tmp_path):
        lock = solve("plain")
        create(lock, "first")
        [unpacked] = tmp_path.glob("cache/dsenv-uv/archive-*/*/plain")
        shutil.rmtree(unpacked.parent)
        create(lock)
        assert plain_version() == "2.0"

    def test_an_environment_outlives_an_error_of_its_proof(self, solve, monkeypatch):
        def run_probe(*_):
            raise dsenv.SurroundingsError("disk-full", "No room.")

        monkeypatch.setattr("dsenv.proof.ops.build.run_probe", run_probe)
        with pytest.raises(dsenv.SurroundingsError, match="No room"):
            dsenv.create(solve("plain"))
        assert plain_version() == "2.0"

    @pytest.mark.parametrize("cause", ["a write that hides its time", "the disk"])
    def test_nor_is_a_cached_wheel_that_changed_unseen(self, solve, create, tmp_path, cause):
        lock = solve("plain")
        create(lock, "first")
        [wheel] = tmp_path.glob("cache/files/*/plain-*")
        before = wheel.stat()
        wheel.write_bytes(wheel.read_bytes().replace(b"'2.0'", b"'6.6'"))
        os.utime(wheel, ns=(before.st_atime_ns, before.st_mtime_ns))
        if cause == "the disk":
            wheel.with_name("hashed").write_bytes(downloads.file_state(wheel))
            with pytest.raises(dsenv.SurroundingsError, match="was damaged"):
                create(lock)
        create(lock)
        assert plain_version() == "2.0"

    def test_errors_are_retried_and_broken_downloads_resumed(self, solve, create, mirror, monkeypatch):
        lock = solve()
        mirror.log.clear()
        monkeypatch.setenv("DSENV_HTTP_TIMEOUT", "2")
        mirror.faults["nvidia_cublas"] += [503, "drop", 500, "stall", 429]
        create(lock)
        _, first_byte, _ = mirror.asked("nvidia_cublas")[-1]
        assert first_byte > 0

    def test_retries_back_off_and_end(self, solve, create, mirror, monkeypatch):
        lock = solve()
        monkeypatch.setenv("DSENV_HTTP_BACKOFF", "0.2")
        mirror.faults["gxx-"] += [503] * 9
        began = time.monotonic()
        with pytest.raises(dsenv.SurroundingsError, match="503"):
            create(lock)
        assert len(mirror.faults["gxx-"]) == 4 and time.monotonic() - began > 0.4 + 0.8 + 1.6

    def test_a_second_try_fetches_only_what_is_missing(self, solve, create, mirror):
        lock = solve()
        mirror.faults["cuda-nvcc-impl-"] += [410]
        with pytest.raises(dsenv.SurroundingsError, match="410"):
            create(lock)
        done = {path.name for path in Path(os.environ["DSENV_CACHE_DIR"]).glob("files/*/*.*")}
        mirror.log.clear()
        create(lock)
        assert done and not done & mirror.downloads()

    def test_offline_works_from_the_cache_and_only_from_it(self, solve, create, mirror):
        lock, offline = solve(), dsenv.Site(offline=True)
        with pytest.raises(dsenv.SurroundingsError, match="not in the cache"):
            create(lock, site=offline)
        create(lock, "first")
        mirror.log.clear()
        assert Environment(create(lock, site=offline)).is_installed and not mirror.log


class TestReplacing:
    def test_the_successor_takes_the_same_path(self, solve, create):
        create(solve("plain==1.0"))
        prefix = create(solve("plain==2.0", "tool"))
        assert plain_version() == "2.0" and os.listdir() == [".dsenv"]
        assert run(prefix / "bin/tool").stdout.strip() == str(prefix)

    def test_the_same_lock_is_not_installed_twice_unless_it_drifted(self, solve, create):
        lock = solve("plain")
        inode = create(lock).stat().st_ino
        assert create(lock).stat().st_ino == inode
        shutil.rmtree(f".dsenv/lib/python{PYTHON}/site-packages/plain")
        create(lock)
        assert plain_version() == "2.0"

    def test_a_failed_proof_leaves_the_previous_environment(self, solve, create):
        create(solve("plain==1.0"))
        dsenv.write_lock(solve("plain==2.0"), "env.lock")
        report = cli_json("create", status=1)
        assert (report["passed"], report["level"], report["kept_previous"]) == (False, "none", True)
        assert "has no attribute 'cuda'" in report["error"] and report["error"] in Path(report["log"]).read_text()
        assert plain_version() == "1.0"

    @pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
    def test_an_interruption_at_any_step_loses_nothing(self, solve, create, mirror, how):
        create(solve("plain==1.0"))
        lock = solve("plain==2.0", "kernels", "only-sdist", conda=["hmmer"], gxx="12")
        dsenv.write_lock(lock, "env.lock")
        for moment in (
            "Finding",
            "Installing conda",
            "Building only-sdist",
            "wheels",
            "Building kernels",
            "Building ops",
        ):
            with start("create", "-v") as child:
                next(line for line in child.stderr if moment in line and line.endswith(" ...\n"))
                child.send_signal(how)
                assert child.wait(60) == {signal.SIGKILL: -9, signal.SIGINT: 130}[how], moment
            assert run(".dsenv/bin/python", "-c", "import plain; print(plain.__version__)").stdout == "1.0\n", moment
        mirror.log.clear()
        cli("create", "--no-smoke")
        assert plain_version() == "2.0" and sorted(os.listdir()) == [".dsenv", "env.lock"] and not mirror.downloads()

    @pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
    def test_an_interrupted_download_goes_on_where_it_was(self, solve, mirror, how):
        lock = solve("plain==1.0")
        dsenv.write_lock(lock, "env.lock")
        mirror.faults["nvidia_cublas"].append("stall")
        cached = downloads.DownloadCache(dsenv.Site())
        paths = [cached.path(file.file, file.sha256) for file in downloaded_files(lock)]

        def only_one_is_unfinished():
            drafts = [path.with_name("partial") for path in paths if not path.exists()]
            return len(drafts) == 1 and drafts[0].exists() and drafts[0].stat().st_size > 100_000

        with start("create", "--no-smoke", "-v") as child:
            next(line for line in child.stderr if "Building deepspeed" in line)
            wait_until(only_one_is_unfinished, "the other downloads")  # they go on beside the build
            child.send_signal(how)
            assert child.wait(20)  # long before the stalled read gives up
        assert "error[no-environment]" in cli("run", "--no-sync", "true", status=2).stderr
        mirror.log.clear()
        cli("create", "--no-smoke")
        assert plain_version() == "1.0" and mirror.downloads() == {"nvidia_cublas_cu12-12.0-py3-none-any.whl"}
        assert mirror.asked("nvidia_cublas")[-1][1] > 100_000

    def test_a_build_that_outlives_its_create_is_waited_for(self, solve, create, tmp_path):
        started, go_on = tmp_path / "started", tmp_path / "go-on"
        waits = f"import os, time\nopen({str(started)!r}, 'w').close()\nwhile not os.path.exists({str(go_on)!r}): time.sleep(0.05)"
        for name, text in source_tree("slow", "1.0", files={"setup.py": waits}).items():
            write(Path("slow", name), text)
        dsenv.write_lock(solve("plain==1.0", "./slow"), "env.lock")
        try:
            with start("create", "--no-smoke") as first:
                while not started.exists() and first.poll() is None:
                    time.sleep(0.05)
                first.kill()
            with start("create", "--no-smoke") as second:
                said = second.stderr.readline()
                go_on.touch()
                assert "Waiting for another dsenv" in said and second.wait(60) == 0
        finally:
            go_on.touch()
        assert plain_version() == "1.0"

    def test_a_crash_between_the_two_renames_is_undone(self, solve, create):
        environment = Environment(Environment(create(solve("plain==1.0"))).home)
        environment.prefix.rename(environment.sibling("old").prefix)
        assert plain_version() == "1.0"

    def test_two_at_once_take_turns(self, solve):
        for version in ("1.0", "2.0"):
            dsenv.write_lock(solve(f"plain=={version}"), f"{version}.lock")
        children = [subprocess.Popen([*DSENV, "create", "--no-smoke", f"{version}.lock"]) for version in ("1.0", "2.0")]
        assert [child.wait(120) for child in children] == [0, 0]
        assert dsenv.read_lock(".dsenv/dsenv/env.lock") == dsenv.read_lock(f"{plain_version()}.lock")
        assert dsenv.verify().steps[0].detail == "as locked"
