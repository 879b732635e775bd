"""Reach the hosts of a DeepSpeed hostfile with ssh, and run a job on them with DeepSpeed's launcher."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dsenv.cluster.launcher import JobToStart, as_one_command
from dsenv.errors import InputError, SurroundingsError
from dsenv.machine.host import has_device_files
from dsenv.model.machine import NODE_NAME
from dsenv.proof.runner import scratch_folder
from dsenv.runtime.settings import FORWARDED_KEEP, deepspeed_env_files
from dsenv.util import process
from dsenv.util.text import read_text

_HOST_LINE = re.compile(rf"({NODE_NAME})(\s+(max[_-])?slots\s*=\s*\d+)*", re.ASCII | re.IGNORECASE)
_VARIABLE_LINE = re.compile(r"(?:export +)?([A-Za-z_]\w*)=(.*)", re.ASCII)
# triton may need a GPU to be imported, and a login node has none. On a signal, the launcher would end every DeepSpeed
# job of this user on all the nodes, so it gets no handler: our own ranks end by themselves.
_DEEPSPEED = """\
import signal, sys
sys.modules["triton"] = None
from deepspeed.launcher.runner import main
signal.signal = lambda *_: None
main()"""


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


def parse_deepspeed_env(text: str, origin: str) -> dict[str, str]:
    """DeepSpeed takes every line for a variable. It raises on one without a =, and a comment hides its command."""
    variables = {}
    for number, line in enumerate(text.splitlines(), 1):
        found = _VARIABLE_LINE.fullmatch(line.strip())
        if not found:
            message = f"{origin}:{number} is not NAME=VALUE, and DeepSpeed's launcher fails on that."
            raise InputError(
                "bad-deepspeed-env", message, "The file can have no comment, empty line or byte order mark."
            )
        variables[found[1]] = found[2].strip().strip("\"'")
    return variables


def _include(slots: dict[str, list[int]]) -> str:
    if any(re.search("[@:]", node) for node in slots):
        message = "some GPUs are busy, and DeepSpeed cannot choose among those of a host whose name has @ or :"
        raise SurroundingsError("no-nodes", message)
    return "--include=" + "@".join(f"{node}:{','.join(map(str, numbers))}" for node, numbers in slots.items())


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
        command = ["ssh", *self._options, "-T", "--", node, "sh -s"]
        return process.run(command, stdin=as_one_command(script), timeout=seconds, hold_locks=False)

    @property
    def _options(self) -> list[str]:
        """An option's first value counts, so the user's come first."""
        wait = math.ceil(self.timeout)
        return [
            *self.ssh_args,
            "-oBatchMode=yes",
            f"-oConnectTimeout={wait}",
            f"-oServerAliveInterval={math.ceil(wait / 3)}",
        ]

    @contextmanager
    def holding(self, nodes: Sequence[str]) -> Iterator[tuple[Ssh, Sequence[str]]]:
        if not shutil.which("pdsh"):
            message = "pdsh is not on PATH. DeepSpeed's launcher needs it on the machine that starts a job."
            raise SurroundingsError("pdsh-missing", message, "Install pdsh, for example with `apt install pdsh`.")
        yield self, nodes

    def passed_on(self) -> dict[str, str]:
        """The launcher passes NCCL's variables on only from a machine that has a GPU."""
        prefixes = ("PYTHON", "MV2", "UCX", *(("NCCL",) if has_device_files() else ()))
        of_files: dict[str, str] = {}
        for file in map(Path, deepspeed_env_files()):
            of_files |= parse_deepspeed_env(file.read_text("utf-8", "replace"), str(file)) if file.is_file() else {}
        own = {name: value for name, value in os.environ.items() if name.startswith(prefixes) and name != "PYTHONHOME"}
        return own | of_files | {FORWARDED_KEEP: ",".join(of_files)}

    def master_address(self, node: str, first_address: str) -> str:
        return first_address or node

    def start(self, job: JobToStart) -> process.ProcessResult:
        slots = {
            node: [int(one) if one.isdigit() else at for at, one in enumerate(ids)] for node, ids in job.devices.items()
        }
        chosen = [] if all(numbers == list(range(len(numbers))) for numbers in slots.values()) else [_include(slots)]
        ssh_options = f"{shlex.join(self._options)} {os.environ.get('PDSH_SSH_ARGS_APPEND', '')}"
        with scratch_folder() as scratch:
            hostfile = scratch / "hostfile"
            hostfile.write_text("".join(f"{node} slots={max(numbers) + 1}\n" for node, numbers in slots.items()))
            options = [f"--hostfile={hostfile}", f"--master_addr={job.master}", f"--master_port={job.port}"]
            options += ["--no_ssh_check"] if self.ssh_args else []  # that check would not get them
            command = [str(job.python), "-B", "-c", _DEEPSPEED, *options, *chosen, "--no_local_rank", *job.program]
            env = os.environ | {"PDSH_SSH_ARGS_APPEND": ssh_options}
            ended = process.run(command, env=env, timeout=job.seconds, merge=True, hold_locks=False)
        # It logs its command, which holds all the values of .deepspeed_env.
        return replace(ended, stdout=re.sub(r"(?m)cmd = pdsh .*", "cmd = pdsh ...", ended.stdout))
