"""An environment on a real network filesystem whose locks are local to each node.

A node is a set of namespaces with its own name, its own processes, and its own sshfs mount at the same path.
"""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import DSENV, run, write
from tests.support.registry import PYTHON

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="the kernel has no FUSE")]
SFTP = "#!/bin/sh\nexec /usr/lib/openssh/sftp-server\n"
ON_NODE = """
options=dir_cache=no,attr_timeout=0,entry_timeout=0
if sshfs --help 2>&1 | grep -q no_contain_symlinks; then options=$options,no_contain_symlinks; fi
cd / && hostname "$1" && sshfs -o ssh_command="$2",$options server:"$3" "$4" || exit 99
cd "$4" && shift 4 && "$@"
"""


@pytest.fixture
def node(mirror, tmp_path):
    """Return the words that run a command on a node, in the project's folder."""
    write(tmp_path / "served/dsenv.toml", f"gpu = '4090'\ndriver = 535\npython = '{PYTHON}'\n")
    write(tmp_path / "served/requirements.txt", "plain==1.0\n")
    places = [write(tmp_path / "sftp", SFTP, executable=True), tmp_path / "served", Path.cwd()]
    namespaces = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return lambda name: [*namespaces, "sh", "-c", ON_NODE, "sh", name, *map(str, places)]


def test_two_nodes_change_it_at_once_while_a_third_runs_a_job(node, tmp_path):
    run(*node("login-1"), *DSENV, "run", "--sync", "--no-smoke", "true")
    late_import = "import fcntl; fcntl.flock(f := open('env.lock'), fcntl.LOCK_EX); print('ready', flush=True); input()"
    command = [*node("gpu-1"), ".dsenv/bin/python", "-c", f"{late_import}; import plain; print(plain.__version__)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "ready\n"
        run(*node("login-1"), "flock", "--nonblock", "env.lock", "true")  # the job's lock is not seen here
        adds = [
            subprocess.Popen([*node(name), *DSENV, "add", package, "--no-smoke"])
            for name, package in (("login-1", "plain==2.0"), ("login-2", "other"))
        ]
        assert [add.wait(300) for add in adds] == [0, 0]
        run(*node("login-1"), *DSENV, "add", "tool", "--no-smoke")
        assert job.communicate("\n")[0] == "1.0\n"
    check = "import other, plain, tool; print(plain.__version__)"
    assert run(*node("gpu-2"), *DSENV, "run", "python", "-c", check).stdout == "2.0\n"
    run(*node("login-2"), *DSENV, "rollback")
    run(*node("gpu-2"), ".dsenv/bin/python", "-c", "import tool", status=1)
    kept = [path.name for path in sorted(tmp_path.glob("served/.dsenv/.generations/0*")) if not path.is_symlink()]
    assert kept == ["00001", "00003", "00004"]
