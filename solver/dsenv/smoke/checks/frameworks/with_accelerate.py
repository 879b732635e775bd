"""A training loop under accelerate."""

from __future__ import annotations

import os
from typing import Any

from ..training import (
    ACCUMULATION,
    BATCH,
    RATE,
    SAVED_STEP,
    STEPS,
    Run,
    Setup,
    become_rank_0,
    judge,
    scheduler_for,
    small_loss,
    small_model,
)

RUNS = [Run("accelerate", "train", needs=("accelerate",))]
_FIRST_FOR_CPU = (0, 29)  # earlier releases take DeepSpeed to mean CUDA


def start_accelerate(setup: Setup) -> None:
    """Set the process up as `accelerate launch` does on several GPUs, or turn DeepSpeed off if that cannot be."""
    import accelerate

    if not setup.gpu and tuple(map(int, accelerate.__version__.split(".")[:2])) < _FIRST_FOR_CPU:
        setup.without_deepspeed(f"accelerate {accelerate.__version__} can do that only on a GPU")
    if setup.config:
        become_rank_0()
        _act_as_distributed(True)


def _act_as_distributed(is_distributed: bool) -> None:
    """With one rank, accelerate would leave out what every larger job does, such as no_sync."""
    import accelerate

    state = getattr(accelerate.state, "PartialState", None)
    if state and isinstance(vars(state).get("use_distributed"), property):
        state.use_distributed = property(lambda self: is_distributed)


def train(setup: Setup) -> str:
    start_accelerate(setup)
    if setup.config:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    loop = _Loop(setup, seed=0)
    # Most projects use accelerate only through a Trainer, and never call `accumulate` themselves.
    refusal = loop.why_no_accumulation()
    if refusal:
        setup.gaps.append(f"Accelerator.accumulate on several GPUs: it fails ({refusal})")
        _act_as_distributed(False)
    losses = loop.steps(SAVED_STEP)
    loop.accelerator.save_state("checkpoint")
    losses += loop.steps(STEPS - SAVED_STEP)

    type(loop.accelerator.state)._reset_state()  # as in a new process
    loop = _Loop(setup, seed=1)
    loop.accelerator.load_state("checkpoint")
    return judge(setup, losses, loop.steps(STEPS - SAVED_STEP))


class _Loop:
    def __init__(self, setup: Setup, seed: int) -> None:
        import accelerate
        import torch
        from accelerate.utils import DeepSpeedPlugin, DummyOptim, DummyScheduler

        options: dict[str, Any] = {"gradient_accumulation_steps": ACCUMULATION}
        if setup.config:
            options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=_config(setup))
            options["mixed_precision"] = next((kind for kind in ("fp16", "bf16") if setup.is_enabled(kind)), "no")
        self.accelerator = accelerate.Accelerator(**options)

        model = small_model(seed)
        if setup.has("optimizer"):
            optimizer = DummyOptim(model.parameters(), lr=RATE)
            scheduler = DummyScheduler(optimizer, total_num_steps=STEPS, warmup_num_steps=2)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)  # accelerate swaps it for offload
            scheduler = scheduler_for(optimizer)
        loader = torch.utils.data.DataLoader(range(STEPS * ACCUMULATION * BATCH), batch_size=BATCH)
        self.model, self.optimizer, _, self.scheduler = self.accelerator.prepare(model, optimizer, loader, scheduler)

    def why_no_accumulation(self) -> str:
        """Return DeepSpeed's objection to the way in which this accelerate skips the exchange of gradients, or ""."""
        try:
            with self.accelerator.no_sync(self.model):
                return ""
        except AssertionError as error:
            return str(error)

    def steps(self, count: int) -> list[float]:
        losses = []
        for _ in range(count * ACCUMULATION):
            with self.accelerator.accumulate(self.model):
                loss = small_loss(self.model)
                losses.append(loss.item())
                self.accelerator.backward(loss)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return losses


def _config(setup: Setup) -> dict[str, Any]:
    """accelerate takes the optimizer and the scheduler both from the config, or both from the program."""
    config = setup.filled_config()
    config.setdefault("zero_optimization", {"stage": 0})
    if setup.has("optimizer"):
        config.setdefault("scheduler", {"type": "WarmupLR", "params": {"warmup_max_lr": RATE, "warmup_num_steps": 2}})
    else:
        config.pop("scheduler", None)
    return config
