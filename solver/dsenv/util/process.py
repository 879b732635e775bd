"""The one subprocess runner."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dsenv.errors import redact

CANNOT_START = 127
# The descriptors of our file locks. Children hold them too, or one that outlives a kill -9 would write beside the next.
HELD: set[int] = set()


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.status == 0

    def tail(self, lines: int = 25) -> str:
        """The end of the output, fit for an error message."""
        return redact("\n".join((self.stdout + self.stderr).strip().splitlines()[-lines:]))


def run(
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    timeout: float | None = None,
    merge: bool = False,
    hold_locks: bool = True,
) -> Result:
    """Run `command` quietly. A failure is a result, not an exception. `merge` puts stderr into stdout.

    Turn `hold_locks` off for a program that may leave a daemon behind.
    """
    from dsenv.util.threads import check_stopped, when_stopped

    try:
        child = subprocess.Popen(
            [os.fspath(word) for word in command],
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if merge else subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that its compilers can be stopped with it
            pass_fds=tuple(HELD) if hold_locks else (),
        )
    except OSError as error:
        return Result(CANNOT_START, "", f"cannot run {command[0]}: {error.strerror}")
    try:
        with when_stopped(lambda: _signal(child, signal.SIGTERM)):
            stdout, stderr = child.communicate(stdin, timeout)
    except subprocess.TimeoutExpired:
        return Result(-signal.SIGKILL, *_stop(child), timed_out=True)
    except BaseException:
        _stop(child)
        raise
    check_stopped()
    return Result(child.returncode, stdout, stderr or "")


def ending(result: Result) -> str:
    """How a failed process ended, in a line."""
    if result.timed_out:
        return "it gave no result in time"
    if result.status < 0:
        return f"it was ended by signal {-result.status} ({signal.strsignal(-result.status)})"
    return result.tail(1) or f"it exited with status {result.status}"


def _signal(child: subprocess.Popen[str], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, number)


def _stop(child: subprocess.Popen[str]) -> tuple[str, str]:
    """End the child's process group, gently first: ninja passes SIGTERM on to its compilers."""
    for how in (signal.SIGTERM, signal.SIGKILL):
        _signal(child, how)
        # A process that is stuck in the GPU driver outlives SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            stdout, stderr = child.communicate(timeout=2)
            return stdout, stderr or ""
    return "", ""
