"""Reach a partition's nodes with srun."""

from __future__ import annotations

import math
import os
import random
import re
import shutil
import time
from dataclasses import dataclass
from functools import cached_property

from dsenv.cluster.launcher import Cluster, whole
from dsenv.errors import InputError, SurroundingsError
from dsenv.model.machine import NODE_NAME
from dsenv.util import process

_FORMAT = "%N|%T|%c|%m|%G|%E"
_USABLE = ("idle", "mixed", "allocated", "completing", "planned", "reserved")
_SUFFIXES = {"*": "not responding", "~": "powered down", "%": "powering down", "$": "in maintenance"}
_BUILD_CORES, _BUILD_MEGABYTES, _BUILD_MINUTES = 4, 8192, 30
# The user's own choices. Any other variable describes the job that we run in, and would shape ours.
_SETTINGS = re.compile(r"SLURM_(CONF\w*|ACCOUNT|QOS|RESERVATION|CLUSTERS|WCKEY|JWT)")


@dataclass(frozen=True)
class Listed:
    cores: int
    megabytes: int
    gres: tuple[str, ...]  # one GPU of each type
    problem: str
    asleep: bool


def parse_sinfo(text: str) -> dict[str, Listed]:
    nodes = {}
    for line in text.splitlines():
        if found := re.fullmatch(
            rf"({NODE_NAME})\|([\w+-]+?)(\W?)\|(\d{{1,9}})\+?\|(\d{{1,12}})\+?\|([^|]*)\|(.*)", line.strip(), re.ASCII
        ):
            name, state, suffix, cores, megabytes, gres, reason = found.groups()
            types = re.findall(r"(?:^|,)gpu(:[\w.+-]+)?:[1-9]\d*(?=,|$)", re.sub(r"\([^)]*\)", "", gres), re.ASCII)
            problem = _SUFFIXES.get(suffix, "" if state.lower() in _USABLE else state.lower())
            because = f" ({reason.strip()[:200]})" if problem and reason.strip() not in ("", "none") else ""
            asleep = suffix == "~" and state.lower() in _USABLE
            wanted = tuple(dict.fromkeys(f"gpu{kind}:1" for kind in types))
            nodes[name] = Listed(
                int(cores), int(megabytes), wanted, problem and f"Slurm lists it as {problem}{because}", asleep
            )
    return nodes


class Slurm:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    @cached_property
    def _listed(self) -> dict[str, Listed]:
        cluster = self.cluster
        if not shutil.which("sinfo") or not shutil.which("srun"):
            raise InputError("no-slurm", "sinfo and srun are not on PATH.", "Run this on the cluster's login node.")
        only = [f"--nodes={cluster.nodelist}"] if cluster.nodelist else []
        listed = parse_sinfo(self._sinfo("--Node", f"--partition={cluster.slurm}", *only, f"--format={_FORMAT}"))
        if not listed:
            partitions = ", ".join(dict.fromkeys(self._sinfo("--format=%R").split()))
            which = f"none of the nodes {cluster.nodelist}" if cluster.nodelist else "no nodes"
            message = f"Slurm lists {which} in a partition {cluster.slurm!r}."
            raise InputError("unknown-partition", message, f"The partitions are: {partitions}.")
        return listed

    def _sinfo(self, *options: str) -> str:
        env = {name: value for name, value in os.environ.items() if not name.startswith("SINFO_")}
        result = process.run(["sinfo", "--noheader", *options], env=env, timeout=self.cluster.timeout)
        if not result.ok:
            raise SurroundingsError("slurm-failed", f"sinfo failed: {result.why_it_failed()}.")
        return result.stdout

    @property
    def nodes(self) -> dict[str, str]:
        """Waking a node can cost money, so that is done only for one that is named."""
        named = bool(self.cluster.nodelist)
        return {name: "" if node.asleep and named else node.problem for name, node in self._listed.items()}

    def promises_gpu(self, node: str, *, has_smi: bool) -> bool:
        """CPU nodes often run the same image as the others, nvidia-smi included."""
        return bool(self._listed[node].gres)

    @cached_property
    def _allocated(self) -> list[str]:
        """The nodes of the job that we run in."""
        nodes = os.environ.get("SLURM_JOB_NODELIST") if os.environ.get("SLURM_JOB_ID") else None
        return process.run(["scontrol", "show", "hostnames", nodes], timeout=30).stdout.split() if nodes else []

    def run(self, node: str, script: str, seconds: float, *, compiles: bool = False) -> process.Result:
        env = {
            name: value
            for name, value in os.environ.items()
            if _SETTINGS.fullmatch(name) or not name.startswith(("SLURM_", "SRUN_"))
        }
        if node in self._allocated:  # a new job would wait for our own to end
            request = [f"--jobid={os.environ['SLURM_JOB_ID']}", "--overlap"]
        else:
            request = self._new_job(self._listed[node], compiles)
        one_task = ["--job-name=dsenv", f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--chdir=/", "--export=ALL"]
        command = ["srun", *one_task, *request, *self.cluster.launcher_args, "sh", "-s"]
        deadline = time.monotonic() + self.cluster.timeout
        while True:  # a site may limit how many jobs one user has queued
            result = process.run(command, env=env, stdin=whole(script), timeout=seconds)
            if "MaxSubmitJob" not in result.stderr or time.monotonic() > deadline:
                return result
            time.sleep(random.uniform(1, 5))

    def _new_job(self, node: Listed, compiles: bool) -> list[str]:
        """Where Slurm confines devices, a job sees only the GPUs that it asks for."""
        given = {word.partition("=")[0] if word.startswith("--") else word[:2] for word in self.cluster.launcher_args}
        request = [f"--partition={self.cluster.slurm}", f"--immediate={math.ceil(self.cluster.timeout)}"]
        request += [f"--time={_BUILD_MINUTES if compiles else 5}"]
        if node.gres and not given & {"--gres", "-G", "--gpus", "--gpus-per-node", "--gpus-per-task"}:
            request += [f"--gres={','.join(node.gres)}"]
        if compiles and "--cpus-per-gpu" not in given:
            request += [f"--cpus-per-task={min(node.cores, _BUILD_CORES)}"]
        if compiles and not given & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}:
            request += [f"--mem={min(node.megabytes, _BUILD_MEGABYTES)}M"]
        return request
