"""What the frameworks' training runs share. Each trains on one batch, saves halfway, and resumes from there."""

from __future__ import annotations

import copy
import inspect
import math
import os
import socket
from dataclasses import dataclass, field
from typing import Any

STEPS = 6
SAVED_STEP = 3
BATCH = 2
ACCUMULATION = 2
RATE = 0.01
WIDTH = 32
# What a framework that knows "auto" would fill in.
_AUTO: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    "train_batch_size": BATCH * ACCUMULATION,
    "gradient_clipping": 1.0,
    "lr": RATE,
    "betas": [0.9, 0.999],
    "eps": 1e-8,
    "weight_decay": 0.0,
    "warmup_min_lr": 0,
    "warmup_max_lr": RATE,
    "warmup_num_steps": 2,
    "total_num_steps": STEPS,
    "reduce_bucket_size": WIDTH * WIDTH,
    "stage3_prefetch_bucket_size": WIDTH * WIDTH,
    "stage3_param_persistence_threshold": WIDTH,
}
_OF_LAUNCHERS = ("SLURM_", "OMPI_", "PMI_", "PMIX_", "ACCELERATE_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "NODE_RANK")


@dataclass(frozen=True)
class Run:
    """One training run that a framework's file offers, in its list RUNS."""

    title: str
    function: str  # in that file. It takes a Setup, and returns what `judge` does.
    needs: tuple[str, ...]  # the run is made if one of these packages is installed
    uses: tuple[str, ...] = ()  # further packages that it uses where they are installed
    zero_stage: int = 2  # if the user names no config
    only_with_deepspeed: bool = False


@dataclass
class Setup:
    config: dict[str, Any] | None  # DeepSpeed's, with "auto" values. None trains without DeepSpeed.
    gpu: bool
    gaps: list[str] = field(default_factory=list)  # what the run could not try

    def without_deepspeed(self, reason: str) -> None:
        if self.config:
            self.gaps.append(f"running under DeepSpeed: {reason}")
        self.config = None

    def has(self, section: str) -> bool:
        return bool(self.config and self.config.get(section))

    def is_enabled(self, section: str) -> bool:
        return bool(self.config and self.config.get(section, {}).get("enabled") is True)

    def filled_config(self) -> dict[str, Any]:
        """Return the config with no "auto" left, for a framework that does not fill those in."""
        assert self.config
        return _filled(self.config)

    def optimizer(self, parameters: Any) -> Any:
        """Return the optimizer that a program passes where the config has none."""
        import torch

        zero = self.config.get("zero_optimization", {}) if self.config else {}
        is_offloaded = zero.get("offload_optimizer", {}).get("device", "none") != "none"
        if self.config and is_offloaded and self.config.get("zero_force_ds_cpu_optimizer", True):
            from deepspeed.ops.adam import DeepSpeedCPUAdam

            return DeepSpeedCPUAdam(parameters, lr=RATE)
        return torch.optim.AdamW(parameters, lr=RATE)


def _filled(section: dict[str, Any]) -> dict[str, Any]:
    filled = {}
    for key, value in section.items():
        if isinstance(value, dict):
            filled[key] = _filled(value)
        elif value != "auto":
            filled[key] = copy.copy(value)
        elif key in _AUTO:
            filled[key] = _AUTO[key]
    return filled


def prepare_process(setup: Setup) -> None:
    """Make this process a job of its own on one device, whatever started it."""
    for name in list(os.environ):
        if name.startswith(_OF_LAUNCHERS) or name in ("RANK", "WORLD_SIZE"):
            del os.environ[name]
    if setup.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(
        HF_HOME=os.path.abspath("hub"), HF_DATASETS_CACHE=os.path.abspath("datasets"), OMP_NUM_THREADS="1"
    )


def become_rank_0() -> None:
    """Set what a launcher sets for a job with one rank."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["LOCAL_SIZE"] = "1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def small_model(seed: int) -> Any:
    import torch

    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 1))


def small_loss(model: Any) -> Any:
    """Return the loss of a small model, wrapped or not, on the one batch."""
    import torch

    weights = next(model.parameters())
    batch = torch.linspace(-1, 1, BATCH * WIDTH).reshape(BATCH, WIDTH).to(weights.device, weights.dtype)
    return (model(batch).float() - 10).pow(2).mean()


def scheduler_for(optimizer: Any) -> Any:
    import torch

    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 100))


def accepted(function: Any, **arguments: Any) -> dict[str, Any]:
    """Return those of the arguments that this release of the function or class takes."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in names}


def judge(setup: Setup, losses: list[float], resumed: list[float]) -> str:
    """Raise unless the loss fell, and the resumed run went on from the checkpoint. Return a line for the report."""
    if not losses or not resumed or not all(map(math.isfinite, losses + resumed)):
        raise RuntimeError(f"training gave no finite loss: {losses}, and after resuming {resumed}")
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"training did not lower the loss: {losses}")
    went_on = len(resumed) > 1 and len(resumed) * STEPS == len(losses) * (STEPS - SAVED_STEP)
    at_checkpoint = losses[len(losses) - len(resumed)] if went_on else math.nan
    # The first loss after resuming must be nearer to the checkpoint's than to an untrained model's.
    if not abs(resumed[0] - at_checkpoint) < abs(losses[0] - at_checkpoint) / 2:
        raise RuntimeError(f"the resumed run did not go on from the checkpoint: {losses}, and then {resumed}")
    how = f"ZeRO-{setup.config.get('zero_optimization', {}).get('stage', 0)}" if setup.config else "no DeepSpeed"
    return f"{how}; loss {losses[0]:.3f} to {losses[-1]:.3f}; saved and resumed"
