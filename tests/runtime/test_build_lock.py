"""The lock that keeps ranks from building one op at once, with real processes that are really killed."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.journey

# As torch uses it.
RANK = """
import os, sys, time
from dsenv.runtime import build_lock
build_lock.TOUCH_SECONDS, build_lock.SILENT_SECONDS = 0.1, float(sys.argv[2])
if "elsewhere" in sys.argv:
    build_lock._pid_namespace = lambda: "another-node"
lock = build_lock.BuildLock("lock")
if lock.try_acquire():
    try:
        print("building", flush=True)
        os.mkdir("building")  # fails if another is at it
        time.sleep(float(sys.argv[1]))
        open("built", "w").close()
        os.rmdir("building")
    finally:
        lock.release()
else:
    lock.wait()
assert os.path.exists("built")
"""


def rank(seconds, patience, *more):
    command = [sys.executable, "-c", RANK, str(seconds), str(patience), *more]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def eight_ranks(patience):
    ranks = [rank(0.5, patience) for _ in range(8)]
    said = "".join(one.communicate(timeout=60)[0] for one in ranks)
    assert [one.returncode for one in ranks] == [0] * 8, said
    assert [path.name for path in Path().iterdir()] == ["built"]
    return said


@pytest.mark.parametrize(("where", "patience"), [("here", 600), ("elsewhere", 2)])
def test_one_rank_takes_over_from_a_killed_build(where, patience):
    with rank(600, 600, where) as killed:
        while not Path("building").exists():
            time.sleep(0.01)
        killed.send_signal(signal.SIGKILL)
    Path("building").rmdir()
    assert eight_ranks(patience).count("takes it over") == 1


def test_torchs_own_empty_lock_file_is_taken_over_too():
    Path("lock").touch()
    assert eight_ranks(patience=2).count("takes it over") == 1


def test_a_slow_build_on_another_node_is_waited_for():
    with rank(6, 600, "elsewhere") as slow:
        slow.stdout.readline()
        said = eight_ranks(patience=2)
    assert slow.returncode == 0 and "takes it over" not in said
