"""Prove several ranks on one machine: by NCCL on its free GPUs, or else by gloo on its CPU."""

from __future__ import annotations

from dataclasses import replace

from dsenv.proof.blame import Blame
from dsenv.proof.checks.job import Check
from dsenv.proof.project_proof import CheckOutcome, ProjectProof, skipped
from dsenv.proof.training.plan import PlannedCheck

# Each of these takes one of NCCL's paths out of use.
_CURES = {
    "NCCL_P2P_DISABLE=1": "Direct transfers between its GPUs do not work, often because ACS or the IOMMU is on",
    "NCCL_SHM_DISABLE=1": "NCCL cannot use /dev/shm. Enlarge that, for example with docker's --shm-size=8g",
    "NCCL_IB_DISABLE=1": "Its InfiniBand does not work",
    "NCCL_SOCKET_IFNAME=lo": "NCCL picks a network interface that does not work",
}


def run_on_ranks(proof: ProjectProof, why_no_nccl: str) -> list[CheckOutcome]:
    """`proof` is for the device that has the ranks. `why_no_nccl` is empty if that is a GPU, or no GPU is meant."""
    planned = list(proof.plan.on_ranks())
    if not planned:
        reason = proof.device.why_no_deepspeed or "deepspeed is named in --skip-import"
        return [skipped(Check("training on several ranks"), reason)]
    connected = proof.run_training(planned[0])
    if connected.blame:
        return [replace(connected, blame=_between_ranks(proof, planned[0], connected.blame))]
    if why_no_nccl:
        connected = replace(connected, gaps=(*connected.gaps, ("NCCL", f"gloo stood in for it, as {why_no_nccl}")))
    return [connected, *map(proof.run_training, planned[1:])]


def _between_ranks(proof: ProjectProof, planned: PlannedCheck, found: Blame) -> Blame:
    """Look for the setting with which the collectives work."""
    cures = _CURES if proof.device.is_gpu else {}
    for setting, cause in cures.items():
        name, _, value = setting.partition("=")
        check = replace(planned.check, name=f"collectives with {setting}", variables={name: value})
        if proof.run_training(replace(planned, check=check)).status == "passed":
            return replace(found, between_ranks=f"They can with {setting}. {cause}.")
    return replace(found, between_ranks="No usual setting cures it. NCCL_DEBUG=INFO may say more.")
