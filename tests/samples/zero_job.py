"""A small ZeRO offload job, one rank for each Slurm task. Each rank prints what it saw as JSON."""

import json
import os

os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"], LOCAL_RANK="0")

import deepspeed
import torch

torch.manual_seed(0)
model = torch.nn.Linear(16, 16)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 4096},
}
engine, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
torch.manual_seed(1 + engine.global_rank)
batch, losses = torch.randn(4, 16), []
for _ in range(10):
    loss = engine(batch).pow(2).mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
seen = {
    "node": os.environ["SLURMD_NODENAME"],
    "ranks": engine.world_size,
    "optimizer": type(optimizer.optimizer).__name__,
    "losses": losses,
    "weights": model.weight.sum().item(),
    "environ": {name: os.environ[name] for name in ("CUDA_HOME", "CXX", "TORCH_EXTENSIONS_DIR")},
}
os.write(1, f"\nseen: {json.dumps(seen)}\n".encode())
