"""Real filesystems that run full, or get in the way otherwise."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

import dsenv
from dsenv.fetch import cache
from dsenv.fetch.downloads import DownloadCache
from dsenv.install import disk_space
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.lock.locate import downloaded_files
from dsenv.proof.runner import scratch_folder
from dsenv.util.progress import SILENT
from tests.support.commands import cli, plain_version, run, write

pytestmark = pytest.mark.cluster


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """It holds the project, the cache and the temporary files."""
    root = tmp_path / "disk"
    root.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=400m", "dsenv-test", root)
    for name in ("project", "tmp"):
        (root / name).mkdir()
    monkeypatch.chdir(root / "project")
    monkeypatch.setenv("DSENV_CACHE_DIR", str(root / "cache"))
    monkeypatch.setenv("TMPDIR", str(root / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield root
    os.chdir(tmp_path)
    run("umount", "--lazy", root)


def fill(path, leave=0):
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as stream:
        while True:
            stream.write(bytes(1 << 20))
    os.truncate(path, path.stat().st_size - leave)


class FillsAt(dsenv.Progress):
    def __init__(self, moment, path):
        self.moment, self.path = moment, path

    def step(self, title, *arguments):
        if self.moment in title:
            fill(self.path)
        return super().step(title, *arguments)


WHOLE = ("Installing conda", "wheels")  # steps that an update leaves out


@pytest.mark.parametrize(
    "moment", ["Linking", "Fetching", "Updating conda", *WHOLE, "Building kernels", "Building ops"]
)
def test_at_any_step_the_previous_environment_stays(disk, solve, create, mirror, moment):
    create(solve("plain==1.0"))
    lock = solve("plain==2.0", "kernels", conda=["hmmer"], gxx="12" if moment in WHOLE else "")
    with pytest.raises(dsenv.SurroundingsError) as refusal:
        dsenv.create(lock, progress=FillsAt(moment, disk / "ballast"))
    assert refusal.value.code == "disk-full", refusal.value.message
    assert plain_version() == "1.0"
    (disk / "ballast").unlink()
    had = {path.name for path in disk.glob("cache/files/*/*.*")}
    mirror.log.clear()
    create(lock)
    assert plain_version() == "2.0" and os.listdir() == [".dsenv"] and not had & mirror.downloads()


def test_too_little_space_is_found_before_the_first_download(disk, solve, mirror):
    dsenv.write_lock(solve(), "env.lock")
    fill(disk / "ballast", leave=1 << 20)
    mirror.log.clear()
    for command in (["create"], ["pack", "-o", "env.bundle"]):
        assert "GB are needed" in cli(*command, status=3).stderr
    assert not mirror.downloads() and os.listdir() == ["env.lock"]


def test_a_lock_or_bundle_is_replaced_whole_or_not_at_all(disk, solve):
    lock = solve("plain==1.0")
    dsenv.write_lock(lock, "env.lock")
    dsenv.pack(lock, "env.bundle", with_dsenv=False)
    before, other = {name: Path(name).read_bytes() for name in os.listdir()}, solve("plain==2.0")
    with pytest.raises(dsenv.SurroundingsError, match="No space left"):
        dsenv.pack(other, "env.bundle", with_dsenv=False, progress=FillsAt("Writing", disk / "ballast"))
    fill(disk / "ballast")
    with pytest.raises(dsenv.SurroundingsError, match="No space left"):
        dsenv.write_lock(other, "env.lock")
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


def test_downloads_that_are_not_unpacked_yet_need_room_too(disk, solve, create):
    lock = solve()
    create(lock, "first")
    fill(disk / "ballast", leave=1 << 20)
    disk_space.check_room_to_install(
        downloaded_files(lock),
        PackageSource(DownloadCache(dsenv.Site()), Path()),
        [],
        Environment(Path(".dsenv").resolve()),
    )
    cache.prune(None, [file.sha256 for file in downloaded_files(lock)], SILENT)
    fill(disk / "ballast", leave=1 << 20)
    with pytest.raises(dsenv.SurroundingsError, match="GB are needed"):
        create(lock)


def test_what_cannot_be_deleted_blocks_no_create(disk, solve, create):
    busy = create(solve("plain==1.0")) / "in-use"
    busy.mkdir()
    run("mount", "-t", "tmpfs", "dsenv-test", busy)
    for version in ("2.0", "1.0", "2.0"):
        create(solve(f"plain=={version}"))
        assert plain_version() == version
    assert [os.listdir(waste) for waste in Path().glob(".dsenv/.generations/*.dsenv-waste-*")] == [["in-use"]]


def test_ops_are_not_built_where_they_cannot_be_loaded(disk):
    run("mount", "-t", "tmpfs", "-o", "noexec", "dsenv-test", disk / "tmp")
    with scratch_folder() as scratch:
        run(write(scratch / "program", "#!/bin/sh\n", executable=True))
