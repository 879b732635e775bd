"""Lightning's Trainer, under either of its two names."""

from __future__ import annotations

import importlib
from typing import Any

from ..training import (
    ACCUMULATION,
    BATCH,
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

RUNS = [
    Run("Lightning", "train", needs=("lightning",)),
    Run("PyTorch Lightning", "train_under_old_name", needs=("pytorch-lightning",)),
]


def train(setup: Setup) -> str:
    return _train(importlib.import_module("lightning.pytorch"), setup)


def train_under_old_name(setup: Setup) -> str:
    return _train(importlib.import_module("pytorch_lightning"), setup)


def _train(lightning: Any, setup: Setup) -> str:
    if not setup.gpu:
        setup.without_deepspeed("Lightning can do that only on a GPU")
    if setup.config:
        become_rank_0()
    losses = _fit(lightning, setup, seed=0)
    return judge(setup, losses, _fit(lightning, setup, seed=1, ckpt_path="checkpoints/epoch=0.ckpt"))


def _fit(lightning: Any, setup: Setup, seed: int, **options: str) -> list[float]:
    """Train for two epochs, of which the first ends at the step that is saved. Return the losses."""
    import torch

    losses = []

    class Model(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.layers = small_model(seed)

        def training_step(self, batch: Any, batch_idx: int) -> Any:
            loss = small_loss(self.layers)
            losses.append(loss.item())
            return loss

        def configure_optimizers(self) -> Any:
            optimizer = setup.optimizer(self.parameters())
            return [optimizer], [{"scheduler": scheduler_for(optimizer), "interval": "step"}]

    trainer = lightning.Trainer(
        accelerator="gpu" if setup.gpu else "cpu",
        devices=1,
        max_epochs=STEPS // SAVED_STEP,
        accumulate_grad_batches=ACCUMULATION,
        logger=False,
        callbacks=[lightning.callbacks.ModelCheckpoint("checkpoints", filename="{epoch}", save_top_k=-1)],
        **_deepspeed_options(lightning, setup),
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(range(SAVED_STEP * ACCUMULATION * BATCH), BATCH), **options)
    return losses


def _deepspeed_options(lightning: Any, setup: Setup) -> dict[str, Any]:
    if not setup.config:
        return {}
    config = setup.filled_config()
    for lightnings_own in ("gradient_accumulation_steps", "train_batch_size"):
        config.pop(lightnings_own, None)
    precision = "bf16" if setup.is_enabled("bf16") else 32
    if setup.is_enabled("fp16"):
        precision = 16
    return {"strategy": lightning.strategies.DeepSpeedStrategy(config=config), "precision": precision}
