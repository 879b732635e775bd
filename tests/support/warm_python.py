"""A Python that has imported dsenv and read its table, and forks for each command. That saves half a second each time.

Run as a program, it serves the socket that it is given. A command gets its own process, streams, folder and variables.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

# Python reads these only at the start, so a command with other values needs a new Python.
AT_START = ("PYTHON", "LANG", "LC_")
ON_THE_ENVIRONMENTS_PYTHON = (
    "dsenv.runtime.",
    "dsenv.proof.checks",
    "dsenv.diagnose.live.inspect_python",
    "dsenv.__main__",
)


def _read_at_start(variables):
    return {name: value for name, value in variables.items() if name.startswith(AT_START)}


_STARTED_WITH = _read_at_start(os.environ)


@cache
def _address():
    """Start the server, which ends with this process."""
    folder = tempfile.TemporaryDirectory(prefix="warm-", dir="/tmp")
    with open(f"{folder.name}/libnvidia-ml.so.1", "w"):  # a real GPU stays hidden
        pass
    listener = socket.create_server(f"{folder.name}/socket", family=socket.AF_UNIX)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(AT_START)}
    variables |= _STARTED_WITH | {"LD_LIBRARY_PATH": folder.name}
    command = [sys.executable, __file__, str(listener.fileno())]
    server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=variables, cwd="/", stdin=subprocess.DEVNULL)
    listener.close()
    atexit.register(lambda: (server.kill(), server.wait(), folder.cleanup()))
    return f"{folder.name}/socket"


def can_run(variables):
    return _read_at_start(variables) == _STARTED_WITH


def run_dsenv(arguments, variables, cwd, stdin):
    """Return how `python -m dsenv ARGUMENTS` ends."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_address())
        pipes = [os.pipe() for _ in range(3)]
        theirs, ours = [pipes[0][0], pipes[1][1], pipes[2][1]], [pipes[0][1], pipes[1][0], pipes[2][0]]
        socket.send_fds(connection, [b"-"], theirs)
        for number in theirs:
            os.close(number)
        connection.sendall(json.dumps([arguments, variables, os.path.abspath(cwd)]).encode() + b"\n")
        stdout, stderr = _communicate(ours, stdin)
        return subprocess.CompletedProcess(arguments, int(connection.recv(16)), stdout, stderr)


def _communicate(streams, stdin):
    def write():
        with contextlib.suppress(BrokenPipeError), open(streams[0], "w") as stream:
            stream.write(stdin)

    def read(number):
        with open(number) as stream:
            return stream.read()

    with ThreadPoolExecutor(2) as threads:
        threads.submit(write)
        stderr = threads.submit(read, streams[2])
        return read(streams[1]), stderr.result()


def _serve(listener):
    """Return only in a process that is to run a command, with all set up for it."""
    import dsenv
    from dsenv.table.load import shipped_table

    for module in pkgutil.walk_packages(dsenv.__path__, "dsenv."):
        if not module.name.startswith(ON_THE_ENVIRONMENTS_PYTHON):
            importlib.import_module(module.name)
    for name in ("requests", "build", "venv", "uv"):
        importlib.import_module(name)
    shipped_table()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            break
        connection.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as request:
        arguments, variables, cwd = json.loads(request.readline())
    if command := os.fork():
        for stream in streams:
            os.close(stream)
        connection.sendall(str(os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])).encode())
        os._exit(0)
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin, sys.stdout, sys.stderr = open(0), open(1, "w"), open(2, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.argv[1:] = arguments


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
    runpy.run_module("dsenv", run_name="__main__", alter_sys=True)
