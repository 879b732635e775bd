"""Ordinary surroundings never give an internal error, an abort or an unreadable environment."""

import datetime
import inspect
import io
import os
import shlex
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from packaging.version import Version

import dsenv
from tests.support.commands import DSENV, SAMPLES, cli, run, write
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

SOLVE = ("solve", "--gpu", "a100", "--python", PYTHON, "-o", "env.lock")


def in_shell(line, *arguments, **options):
    result = run("sh", "-c", line.replace("DSENV", shlex.join([*DSENV, *arguments]), 1), **options)
    assert "Traceback" not in result.stderr and "error[internal]" not in result.stderr, result.stderr
    return result


def test_an_environment_is_as_readable_as_the_umask_says_whatever_filled_the_cache(solve):
    dsenv.write_lock(solve("only-sdist", "tool"), "env.lock")
    in_shell("umask 377 && DSENV", "create", "--no-smoke", "-p", "private")
    in_shell("umask 022 && DSENV", "create", "--no-smoke", "-p", "shared")
    modes = {path: path.lstat().st_mode for path in Path("shared").rglob("*")}
    assert len(modes) > 100 and [str(path) for path, mode in modes.items() if mode >> 6 & ~mode & 0o5] == []
    assert stat.S_IMODE(os.stat("private").st_mode) == 0o700


@pytest.mark.skipif(run("unshare", "--map-user=54321", "true", status=None).returncode, reason="needs user namespaces")
def test_a_user_without_a_home_or_a_name(mirror, monkeypatch):
    for name in ("HOME", "USER", "LOGNAME"):
        monkeypatch.delenv(name, raising=False)
    nameless = "unshare --map-user=54321 DSENV"
    in_shell(nameless, *SOLVE)
    in_shell(nameless, "create", "--no-smoke")
    in_shell(nameless, "doctor", str(write("log", "No module named 'torch._six'")), "--markdown", status=1)
    monkeypatch.delenv("DSENV_CACHE_DIR")
    in_shell(nameless, "check")
    in_shell(nameless, "run", "python", "-c", "")
    assert "DSENV_CACHE_DIR" in in_shell(nameless, *SOLVE, status=2).stderr
    assert not list(Path().glob("~*"))


def test_a_tilde_in_the_caches_name(solve, monkeypatch):
    monkeypatch.setenv("DSENV_CACHE_DIR", "~/c")
    solve()
    assert (Path.home() / "c/dsenv-uv").is_dir() and os.listdir() == []


@pytest.mark.parametrize("name", ["DSENV_HTTP_TIMEOUT", "DSENV_HTTP_BACKOFF"])
@pytest.mark.parametrize("value", ["30s", "-1", "nan"])
def test_a_variable_that_is_no_number_is_named(mirror, create, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(dsenv.InputError, match=name):
        dsenv.export(SAMPLES / "format-1.lock", "pylock")


@pytest.mark.parametrize(
    ("streams", "status"), [(">&-", 0), ("2>&-", 0), ("<&- >&- 2>&-", 0), (">/dev/full", 3), ("2>/dev/full", 0)]
)
def test_closed_and_full_streams(streams, status):
    in_shell(f"DSENV {streams}", "plan", "--gpu", "a100", "--json", status=status)


def test_damaged_metadata_is_reported_by_verify_and_mended_by_create(solve, create):
    lock = solve("plain")
    prefix = create(lock)
    patterns = (
        "conda-meta/gxx-*.json",
        "lib/*/*/plain-*/RECORD",
        "lib/*/*/plain-*/INSTALLER",
        "lib/*/*/plain-*/METADATA",
    )
    for damage in (b"", b"[]", b"\xff\0"):
        for path in [path for pattern in patterns for path in prefix.glob(pattern)]:
            path.unlink()  # it is a link into the cache
            path.write_bytes(damage)
        report = dsenv.verify()
        assert report.failed and "gxx-" in str(report.steps) and "plain" in str(report.steps)
        prefix = create(lock)
        assert next(prefix.glob(patterns[0])).read_bytes() != damage


def test_damage_to_dsenvs_own_notes_never_stops_create(solve, create):
    lock = solve()
    for damage in (b"[]", b"\xff\0"):
        prefix = create(lock)
        for name in ("settings", "fingerprint", "proof.json", "origin.json", "misrecorded", "predecessor", "env.lock"):
            (prefix / "dsenv" / name).write_bytes(damage)
        assert "error[bad-environment]" in cli("run", "true", status=2).stderr
    assert create(lock) != prefix and cli("run", "python", "-c", "print(1)").stdout == "1\n"


# The thread that hands py-rattler's result over is slow to leave, as on a loaded machine. If Python shuts down while
# that thread is inside it, the process may abort. The first function given to atexit is the last to run.
SLOW_HAND_OVER = """
import asyncio, atexit, sys, threading, time
came, left = [], []
atexit.register(lambda: print(bool(came), len(came) - len(left)))
wake = asyncio.BaseEventLoop.call_soon_threadsafe
def wake_and_dawdle(loop, *arguments, **options):
    is_foreign = isinstance(threading.current_thread(), threading._DummyThread)
    came.extend([1] * is_foreign)
    handle = wake(loop, *arguments, **options)
    time.sleep(2 * is_foreign)
    left.extend([1] * is_foreign)
    return handle
asyncio.BaseEventLoop.call_soon_threadsafe = wake_and_dawdle
import dsenv
try:
    dsenv.solve(dsenv.target("a100"), dsenv.Request(conda=["hmmer>99"], python="3.10"))
except dsenv.NoFitError:
    sys.exit(1)
"""


def test_a_program_ends_cleanly_after_a_conda_conflict(mirror):
    ended = run(sys.executable, "-c", SLOW_HAND_OVER, status=1)
    assert (ended.stdout, ended.stderr) == ("True 0\n", "")


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def test_time_is_linear_in_machines():
    def cluster(count):
        lines = ["format = 1"]
        for number in range(count):
            gpus = '[{name = "A100", capability = "8.0"}]'
            lines += ["[[machines]]", f'nodes = ["n{number}"]', 'platform = "linux-64"', 'glibc = "2.28"']
            lines += [f'driver = "{535 + number % 2 * 15}.{number // 2 + 100}"', f"gpus = {gpus}"]
        return dsenv.target(machines=[write("cluster.toml", "\n".join(lines))])

    def refuse(target):
        with pytest.raises(dsenv.NoFitError):
            dsenv.plan(target, dsenv.Request(cuda="13.0"))

    few, many = cluster(100), cluster(1000)
    for work in (dsenv.plan, refuse):
        assert cpu_seconds(lambda: work(many)) < 10 * cpu_seconds(lambda: work(few)) + 0.5  # noqa: B023


def test_time_is_linear_in_includes():
    for number in range(19):
        write(f"{number}.txt", f"-r {number + 1}.txt\n" * 2)
    write("19.txt", "torch\n")
    groups = "".join(f'g{n} = [{{include-group = "g{n + 1}"}}, {{include-group = "g{n + 1}"}}]\n' for n in range(40))
    write("pyproject.toml", f'[dependency-groups]\n{groups}g40 = ["torch"]\n')
    cli("plan", "--gpu", "a100", "-r", "0.txt", timeout=20)
    cli("plan", "--gpu", "a100", "-r", "pyproject.toml", "--group", "g0", timeout=20)


def test_the_api_takes_the_obvious_types(solve):
    target = dsenv.target(8.9, driver=550, glibc=2.28)
    assert target == dsenv.target("8.9", driver="550", glibc="2.28")
    request = dsenv.Request(
        python=3.11, gxx=12, cuda=Version("12.4"), files=Path("a"), exclude_newer=datetime.date(2025, 1, 2)
    )
    assert request == dsenv.Request(python="3.11", gxx="12", cuda="12.4", files=["a"], exclude_newer="2025-01-02")
    with pytest.raises(dsenv.InputError, match="in quotes"):
        dsenv.Request(python=3.10)
    lock = solve("plain==1.0")
    assert dsenv.check(lock, dsenv.detect()) == []
    upgraded = dsenv.solve(lock.target, dsenv.Request(requirements="plain", python=PYTHON), keep=lock, upgrade="plain")
    assert "plain-2.0-py3-none-any.whl" in [file.file for file in upgraded.pypi]
    assert dsenv.doctor(io.StringIO("ModuleNotFoundError: No module named 'torch._six'")).has_error


@pytest.mark.parametrize(
    "name", [name for name in dsenv.__all__ if name.islower() or name in ("Request", "Site", "Cluster")]
)
def test_no_argument_of_a_wrong_type_gives_a_raw_exception(name):
    lock, cluster = dsenv.read_lock(SAMPLES / "format-2.lock"), dsenv.Cluster(hostfile="missing")
    fine = {"target": lock.target, "lock": lock, "cluster": cluster, "path": "a", "bundle": "b", "format": "pylock"}
    fine |= {"gpu": "a100", "log": io.BytesIO(b"a"), "hostfile": "a", "site": dsenv.Site(offline=True), "python": ""}
    function = getattr(dsenv, name)
    parameters = inspect.signature(function).parameters
    for parameter in parameters:
        for value in (object(), 7, {"a": None}, [[]], "a\0"):
            with suppress(dsenv.DsenvError):
                function(**{key: fine[key] for key in parameters if key in fine} | {parameter: value})
