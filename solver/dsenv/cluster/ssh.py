"""Reach the hosts of a DeepSpeed hostfile with ssh."""

from __future__ import annotations

import math
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dsenv.cluster.launcher import as_one_command
from dsenv.errors import InputError
from dsenv.model.machine import NODE_NAME
from dsenv.util import process
from dsenv.util.text import read_text

_HOST_LINE = re.compile(rf"({NODE_NAME})(\s+(max[_-])?slots\s*=\s*\d+)*", re.ASCII | re.IGNORECASE)


def parse_hostfile(text: str, origin: str) -> list[str]:
    """Return the hosts' names. The slots do not matter here, so a bare name will do."""
    hosts = []
    for number, line in enumerate(text.split("\n"), 1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        found = _HOST_LINE.fullmatch(entry)
        if not found:
            message = f"{origin}:{number}: {entry[:80]!r} is not a line such as `worker-1 slots=8`."
            raise InputError("bad-hostfile", message)
        hosts.append(found[1])
    if not hosts:
        raise InputError("bad-hostfile", f"{origin} names no host.")
    return list(dict.fromkeys(hosts))


@dataclass
class Ssh:
    hostfile: Path
    nodelist: str
    ssh_args: tuple[str, ...]
    timeout: float

    @cached_property
    def nodes(self) -> dict[str, str]:
        hosts = parse_hostfile(read_text(self.hostfile, "hostfile"), str(self.hostfile))
        named = self.nodelist.replace(",", " ").split()
        for name in named:
            if name not in hosts:
                raise InputError("bad-target", f"{self.hostfile} has no host {name!r}.")
        if not shutil.which("ssh"):
            raise InputError("no-ssh", "ssh is not on PATH.")
        return dict.fromkeys(named or hosts, "")

    def promises_gpu(self, node: str, *, has_smi: bool) -> bool:
        return has_smi

    def run(self, node: str, script: str, seconds: float, *, compiles: bool = False) -> process.ProcessResult:
        wait = math.ceil(self.timeout)
        ours = ["-oBatchMode=yes", f"-oConnectTimeout={wait}", f"-oServerAliveInterval={math.ceil(wait / 3)}"]
        command = ["ssh", *self.ssh_args, *ours, "-T", "--", node, "sh -s"]  # an option's first value counts
        return process.run(command, stdin=as_one_command(script), timeout=seconds, hold_locks=False)
