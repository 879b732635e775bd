"""Run dsenv as a user does, and stand in for a GPU's driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import warm_python

IS_COLD = bool(os.environ.get("DSENV_TEST_COLD"))
ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/samples"
DSENV = [sys.executable, "-m", "dsenv"]
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")


def run(*command, status=0, env=None, **options):
    result = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, env={**os.environ, **(env or {})}, **options
    )
    return _ended_with(status, result)


def _ended_with(status, result):
    assert status is None or result.returncode == status, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def cli(*arguments, status=0, env=None, cwd=".", input="", **options):
    """Run a command in a process of its own. With DSENV_TEST_COLD set, that is a new Python, as it is for a user."""
    variables = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    if options or IS_COLD or not warm_python.can_run(variables):
        options |= {} if "stdin" in options else {"input": input}
        result = run(*DSENV, *arguments, status=status, env=env, cwd=cwd, **options)
    else:
        result = _ended_with(status, warm_python.run_dsenv(list(map(str, arguments)), variables, cwd, input))
    assert "Traceback" not in result.stderr and "error[internal]" not in result.stderr, result.stderr
    return result


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def start(*arguments, **options):
    """dsenv in the background, with Ctrl-C working even where the tests were started with it ignored."""
    hears_ctrl_c = "import signal; signal.signal(2, signal.default_int_handler); import dsenv.__main__"
    return subprocess.Popen(
        [sys.executable, "-c", hears_ctrl_c, *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options
    )


def plain_version(prefix=".dsenv"):
    """The tests tell environments apart by their release of the package `plain`."""
    return cli(
        "run", "--no-sync", "-p", prefix, "python", "-c", "import plain; print(plain.__version__)"
    ).stdout.strip()


def write(path, text, executable=False):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755 if executable else 0o644)
    return path


def commit_all(folder="."):
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "All"]):
        run(*GIT, *words, cwd=folder)


def stand_in_smi(folder, gpus, driver, unknown_fields=(), before=""):
    """An nvidia-smi that answers --query-gpu. `gpus` are (name, capability) or (name, capability, MIG mode)."""
    rows = [
        dict(zip(("name", "compute_cap", "mig.mode.current"), (*gpu, "[N/A]"), strict=False), driver_version=driver)
        for gpu in gpus
    ]
    script = f"""#!{sys.executable}
import sys
fields = sys.argv[1].removeprefix("--query-gpu=").split(",")
for field in set(fields) & set({list(unknown_fields)!r}):
    print(f'Field "{{field}}" is not a valid field to query.')
    sys.exit(2)
print({before!r}, end="")
for row in {rows!r}:
    print(", ".join(row[field] for field in fields))
"""
    return write(Path(folder) / "nvidia-smi", script, executable=True)


def hide_real_gpu(monkeypatch, folder):
    """Return a folder that leads PATH. An empty library makes NVML fail to load, in child processes too."""
    write(folder / "lib/libnvidia-ml.so.1", "")
    write(folder / "bin/nvidia-smi", "#!/bin/sh\necho No devices were found\nexit 6\n", executable=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder / "lib"), prepend=":")
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=":")
    monkeypatch.setenv("DSENV_SYSTEM_ROOT", str(folder / "root"))
    return folder / "bin"


def files_with(text, *folders):
    """The files under these folders that hold the text."""
    found = []
    for path in (path for folder in folders for path in Path(folder).rglob("*")):
        if path.is_file() and not path.is_symlink() and text.encode() in path.read_bytes():
            found.append(str(path))
    return found
