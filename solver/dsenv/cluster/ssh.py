"""Reach the hosts of a DeepSpeed hostfile with ssh."""

from __future__ import annotations

import math
import re
import shutil
from functools import cached_property
from pathlib import Path

from dsenv.cluster.launcher import Cluster, whole
from dsenv.errors import InputError
from dsenv.model.machine import NODE_NAME
from dsenv.util import process
from dsenv.util.text import read_text

_CODE = "bad-hostfile"


def parse_hostfile(text: str, origin: str) -> list[str]:
    """The slots do not matter here, so a bare name will do."""
    hosts = []
    for number, line in enumerate(text.split("\n"), 1):
        if entry := line.partition("#")[0].strip():
            found = re.fullmatch(rf"({NODE_NAME})(\s+(max[_-])?slots\s*=\s*\d+)*", entry, re.ASCII | re.IGNORECASE)
            if not found:
                raise InputError(_CODE, f"{origin}:{number}: {entry[:80]!r} is not a line such as `worker-1 slots=8`.")
            hosts.append(found[1])
    if not hosts:
        raise InputError(_CODE, f"{origin} names no host.")
    return list(dict.fromkeys(hosts))


class Ssh:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    @cached_property
    def nodes(self) -> dict[str, str]:
        path = Path(self.cluster.hostfile)
        hosts = parse_hostfile(read_text(path, "hostfile"), str(path))
        only = self.cluster.nodelist.replace(",", " ").split()
        for name in only:
            if name not in hosts:
                raise InputError("bad-target", f"{path} has no host {name!r}.")
        if not shutil.which("ssh"):
            raise InputError("no-ssh", "ssh is not on PATH.")
        return dict.fromkeys(only or hosts, "")

    def promises_gpu(self, node: str, *, has_smi: bool) -> bool:
        return has_smi

    def run(self, node: str, script: str, seconds: float, *, compiles: bool = False) -> process.Result:
        """The first value of an option counts, so the user's come first."""
        wait = math.ceil(self.cluster.timeout)
        options = ("BatchMode=yes", f"ConnectTimeout={wait}", f"ServerAliveInterval={math.ceil(wait / 3)}")
        command = ["ssh", *self.cluster.launcher_args, *(f"-o{option}" for option in options), "-T", "--", node]
        return process.run([*command, "sh -s"], stdin=whole(script), timeout=seconds, hold_locks=False)
