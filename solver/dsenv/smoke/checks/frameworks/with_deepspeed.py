"""A plain DeepSpeed engine."""

from __future__ import annotations

from typing import Any

from ..training import (
    ACCUMULATION,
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

RUNS = [Run("DeepSpeed", "train", needs=("deepspeed",), only_with_deepspeed=True)]


def train(setup: Setup) -> str:
    become_rank_0()
    engine = _engine(setup, seed=0)
    losses = _steps(engine, SAVED_STEP)
    engine.save_checkpoint("checkpoint")
    losses += _steps(engine, STEPS - SAVED_STEP)

    engine = _engine(setup, seed=1)
    engine.load_checkpoint("checkpoint")
    return judge(setup, losses, _steps(engine, STEPS - engine.global_steps))


def _engine(setup: Setup, seed: int) -> Any:
    import deepspeed

    model = small_model(seed)
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=model.parameters(),
        optimizer=None if setup.has("optimizer") else setup.optimizer(model.parameters()),
        lr_scheduler=None if setup.has("scheduler") else scheduler_for,
        config=setup.filled_config(),
    )
    return engine


def _steps(engine: Any, count: int) -> list[float]:
    losses = []
    for _ in range(count * ACCUMULATION):
        loss = small_loss(engine)
        losses.append(loss.item())
        engine.backward(loss)
        engine.step()
    return losses
