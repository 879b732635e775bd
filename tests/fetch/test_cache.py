"""What is trusted from the cache and for how long, and `dsenv cache`."""

import os
import shutil
import time
from pathlib import Path

import pytest

import dsenv
from dsenv.fetch import cache
from dsenv.util.progress import SILENT
from tests.conftest import point_at
from tests.support.commands import cli, cli_json, plain_version, start, write
from tests.support.packages import Index
from tests.support.registry import PYTHON


def test_index_answers_are_trusted_until_refresh(solve, serve, registries, tmp_path, monkeypatch):
    shutil.copytree(registries[0], tmp_path / "own")
    mirror = serve(tmp_path / "own")
    point_at(monkeypatch, mirror.url)
    first = solve("plain")
    Index(tmp_path / "own/pypi/simple", tmp_path / "own/pypi/files", "/pypi/files").wheel("plain", "3.0")
    mirror.log.clear()
    assert solve("plain") == first and not mirror.log
    with pytest.raises(dsenv.NoFitError) as refusal:
        solve("plain==3.0")
    assert "--refresh" in refusal.value.hint
    assert "plain-3.0" in cli("solve", "--gpu", "4090", "--python", PYTHON, "plain", "--refresh").stdout
    assert mirror.asked("repodata")


def test_the_channels_are_asked_again_after_ten_minutes(solve, mirror, tmp_path):
    solve()
    for path in tmp_path.glob("cache/answers/*"):
        os.utime(path, (time.time() - 601,) * 2)
    mirror.log.clear()
    solve()
    assert mirror.asked("repodata")


def test_solving_works_offline_from_the_caches(solve, mirror):
    lock, target = solve("plain", "kernels"), dsenv.target("4090", driver="535")
    mirror.log.clear()
    assert dsenv.solve(target, lock.request, site=dsenv.Site(offline=True)) == lock and not mirror.log
    assert "error[" in cli("solve", "--gpu", "4090", "other", "--offline", status=None).stderr and not mirror.log


class TestPruning:
    def test_it_shows_what_environments_share(self, create, tmp_path):
        create()
        parts = cli_json("cache")["parts"]
        assert parts["downloads"]["bytes"] == sum(path.stat().st_size for path in tmp_path.glob("cache/files/*/*"))
        assert parts["unpacked"]["shared"] > 1 << 20 > parts["unpacked"]["bytes"]
        assert str(tmp_path / "cache") in cli("cache").stdout

    def test_only_what_was_not_used_lately_goes(self, solve, create, tmp_path):
        old, new = solve("plain==1.0"), solve("plain==2.0")
        create(old, "old")
        for path in tmp_path.glob("cache/files/**/*"):
            os.utime(path, (time.time() - 31 * 86400,) * 2)
        create(new, "new")
        assert cli_json("cache", "prune")["removed"]["downloads"]["entries"] == 1
        assert [path.name[:9] for path in tmp_path.glob("cache/files/*/plain*")] == ["plain-2.0"]

    def test_uv_drops_its_own_copy_of_a_pruned_wheel(self, solve, create, tmp_path):
        create(solve("plain"), "old")
        assert list(tmp_path.glob("cache/dsenv-uv/**/plain/__init__.py"))
        folder = next(tmp_path.glob("cache/files/*/plain-*")).parent
        for path in (*folder.iterdir(), folder):
            os.utime(path, (time.time() - 31 * 86400,) * 2)
        cli("cache", "prune")
        assert not list(tmp_path.glob("cache/dsenv-uv/**/plain/__init__.py")) and plain_version("old") == "2.0"
        assert list(tmp_path.glob("cache/dsenv-uv/**/tqdm/__init__.py"))

    def test_environments_outlive_it_and_a_kept_lock_installs_offline(self, solve, create, tmp_path):
        create(solve("plain==1.0"), "old")
        dsenv.write_lock(solve("plain==2.0"), "env.lock")
        create("env.lock", "new")
        mine = [
            write(tmp_path / "cache" / name, "mine") for name in ("notes.txt", "files/thesis.tex", "logs/train.log")
        ]
        cli("cache", "prune", "--all", "--keep", "env.lock")
        assert plain_version("old") == "1.0" and all(map(Path.exists, mine))
        assert not cli_json("cache")["parts"]["unpacked"]["entries"] and not list(
            tmp_path.glob("cache/files/*/plain-1*")
        )
        cli("create", "--offline", "--no-smoke")
        assert plain_version() == "2.0"

    def test_it_waits_for_a_create(self):
        with cache.in_use(SILENT):
            child = start("cache", "prune", "--all")
            assert "Waiting for another dsenv" in child.stderr.readline() and child.poll() is None
        assert child.wait(30) == 0
