"""A replacement for torch's FileBaton, whose lock file makes every later build wait for ever once a build is killed.

A copy lives in the environment as `_dsenv_build_lock`. The lock is still a file that is created exclusively, as kernel
locks do not reach across the nodes of every shared filesystem. Its holder writes who it is, and keeps touching it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import zlib

TOUCH_SECONDS = 2.0
SILENT_SECONDS = 60.0  # NFS may hide a change for some time


def _pid_namespace() -> str:
    """Return a name for this boot and namespace, within which a process id means one process."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as stream:
            return f"{stream.read().strip()}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.urandom(8).hex()


def _has_ended(holder: str) -> bool:
    """Return whether the process that wrote the lock file is known to be gone. One on another node is not."""
    namespace, _, rest = holder.partition(" ")
    pid = rest.partition(" ")[0]
    if namespace != _pid_namespace() or not pid.isdigit():
        return False
    try:
        with open(f"/proc/{pid}/stat") as stream:
            return stream.read().rpartition(") ")[2].startswith("Z")
    except OSError:  # gone, or another user's and hidden
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


class BuildLock:
    """Has the methods that torch calls on a FileBaton."""

    def __init__(self, lock_file_path: str, *_: object, **__: object) -> None:
        self.path = os.path.abspath(lock_file_path)
        self._token = f"{_pid_namespace()} {os.getpid()} {os.urandom(4).hex()}"
        self._released = threading.Event()

    def try_acquire(self) -> bool:
        """Return True if we are to build, and False once another process has finished the build."""
        if not self._create(self.path) and not self._wait_or_take_over():
            return False
        threading.Thread(target=self._keep_touching, daemon=True).start()
        return True

    def wait(self) -> None:
        """Do nothing: `try_acquire` has waited already."""

    def release(self) -> None:
        self._released.set()
        folder, name = os.path.split(self.path)
        with contextlib.suppress(OSError):
            if self._read_state()[0] == self._token:
                os.remove(self.path)
            for claim in os.listdir(folder):
                if claim.startswith(f"{name}.claim-"):
                    os.remove(os.path.join(folder, claim))

    def _create(self, path: str) -> bool:
        try:
            with open(path, "x") as stream:
                stream.write(self._token)
        except FileExistsError:
            return False
        return True

    def _read_state(self) -> tuple[str, int]:
        """Return the lock file's content and time. It is opened, as that makes NFS ask its server."""
        with open(self.path) as stream:
            return stream.read(), os.fstat(stream.fileno()).st_mtime_ns

    def _wait_or_take_over(self) -> bool:
        """Wait, and return whether we took the lock over.

        Silence is timed on our own clock, as nodes' clocks differ.
        """
        last, since = ("", 0), time.monotonic()
        while True:
            try:
                state = self._read_state()
            except FileNotFoundError:
                return False
            except OSError:  # NFS's word for a file that was just replaced
                state = last
            if state != last:
                last, since = state, time.monotonic()
            silences = int((time.monotonic() - since) / SILENT_SECONDS)
            if (silences or _has_ended(state[0])) and self._take_over(state, silences):
                return True
            time.sleep(0.1)

    def _take_over(self, state: tuple[str, int], silences: int) -> bool:
        """Try to become the holder, and return whether that worked.

        One waiter wins the claim. If that one is killed too, the next spell of silence brings a new claim.
        The lock file never goes away meanwhile, or the other waiters would take the build for finished.
        """
        claim = f"{self.path}.claim-{zlib.crc32(repr(state).encode()):08x}-{silences}"
        if not self._create(claim):
            return False
        draft = f"{claim}-draft"
        self._create(draft)
        try:
            if self._read_state() != state:
                return False
            os.replace(draft, self.path)
        except FileNotFoundError:
            return False
        sys.stderr.write(f"dsenv: the build that held {self.path} was killed, so this process takes it over\n")
        return True

    def _keep_touching(self) -> None:
        while not self._released.wait(TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self.path)
