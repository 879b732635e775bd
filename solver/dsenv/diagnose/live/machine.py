"""Look at the machine itself: whether CUDA starts, and what a job of several ranks would die of here."""

from __future__ import annotations

import os
from dataclasses import replace

from dsenv.diagnose.live.trial import Trial
from dsenv.errors import SurroundingsError
from dsenv.model.finding import Finding
from dsenv.proof.checks.gpus import BUSY
from dsenv.proof.node import NodeFacts, act, faults_of, said_in
from dsenv.proof.runner import LocalRunner
from dsenv.proof.shipping import run_shipped
from dsenv.runtime.settings import is_shared


def has_usable_gpu(trial: Trial) -> bool:
    runner = LocalRunner(trial.scratch, trial.own_variables)
    try:
        arguments = {"is_expected": runner.must_have_gpu} if runner.may_have_gpu else None
        return bool(arguments and run_shipped(runner, trial.environment.python, "gpus", arguments, 180).ok)
    except SurroundingsError as error:
        finding = Finding(error.code, "warning" if error.code == BUSY else "error", error.message, "", "")
        trial.evidence.observed.append(finding)
        return False


def check_node(trial: Trial) -> None:
    """One process meets none of this, so each is a warning. Most workstations' names resolve to loopback."""
    runner = LocalRunner(trial.scratch, {"PYTHONDONTWRITEBYTECODE": "1"})
    for said in said_in(act(runner, trial.environment.python, "describe", {}, 60).stdout):
        facts = NodeFacts(**said)
        for finding in faults_of(facts, "nccl"):
            if finding.code != "hostname-loopback" or trial.evidence.failures:
                trial.evidence.suspected.append(replace(finding, severity="warning"))
        cache = (
            facts.variables.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME") or os.path.expanduser("~/.triton")
        )
        if is_shared(cache):
            trial.observe("cache-on-nfs", f"{cache} is on a network filesystem", "warning")
