"""A plain DeepSpeed engine."""

from __future__ import annotations

from typing import Any

from ..small_model import small_exercise, small_loss, small_model
from ..training import SAVED_STEP, STEPS, Run, Setup, Trial, become_rank_0, own_batches, scheduler_for
from ..twin import Trained, prove, rate_of, weights_of

RUNS = [Run("DeepSpeed", "train", needs=("deepspeed",), is_deepspeed=True)]


def train(setup: Setup) -> str:
    become_rank_0()
    return prove(setup, small_exercise(), _fit)


def start_engine(trial: Trial, model: Any) -> Any:
    import deepspeed

    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=model.parameters(),
        optimizer=None if "optimizer" in trial.config else trial.optimizer(model.parameters()),
        lr_scheduler=None if "scheduler" in trial.config else scheduler_for,
        config=trial.filled_config(),
    )
    return engine


def _fit(trial: Trial) -> Trained:
    engine = start_engine(trial, small_model())
    if trial.resumes:
        engine.load_checkpoint("checkpoint")
    rates = []
    for step in range(engine.global_steps + 1, STEPS + 1):
        rates.append(rate_of(engine.optimizer))
        for number in own_batches():
            engine.backward(small_loss(engine, number))
            engine.step()
        if trial.saves and step == SAVED_STEP:
            engine.save_checkpoint("checkpoint")
    return Trained(weights_of(engine.module), rates)
