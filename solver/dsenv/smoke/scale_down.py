"""Turn a DeepSpeed config into one for a tiny model on one device, which writes only into its own folder."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass

from dsenv.smoke.checks.training import RATE, STEPS
from dsenv.table.model import Table
from dsenv.table.settings import DsConfig, value_at

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# These only report or plan, and would write to the user's folders or to a service.
_REPORTING = ("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "autotuning", "elasticity", "nebula")
# These need several ranks, or a model or data of a certain kind.
_NOT_FOR_A_TINY_JOB = (
    "tensor_parallel",
    "sequence_parallel_size",
    "expert_parallel",
    "hybrid_engine",
    "data_efficiency",
    "curriculum_learning",
    "compression_training",
    "progressive_layer_drop",
    "sparse_attention",
    "checkpoint.load_universal",
    "zero_optimization.zero_hpz_partition_size",
    "zero_optimization.mics_shard_size",
)
# DeepSpeed's defaults are for large models too, so these are set even where the config has none.
_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
_SMALL = 1 << 16
_WARM_UP = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto"}
_SCHEDULERS: dict[str, DsConfig] = {
    "WarmupLR": _WARM_UP,
    "WarmupDecayLR": {**_WARM_UP, "total_num_steps": "auto"},
    "WarmupCosineLR": {"warmup_num_steps": "auto", "total_num_steps": "auto"},
    "OneCycle": {"cycle_min_lr": RATE / 2, "cycle_max_lr": RATE, "cycle_first_step_size": STEPS},
    "LRRangeTest": {"lr_range_test_min_lr": RATE},
}


@dataclass(frozen=True)
class Scaled:
    config: DsConfig
    left_out: tuple[str, ...]  # each setting that is not tried, and why


def default_config(zero_stage: int, *, offload: bool) -> DsConfig:
    """Return a config like those that the frameworks' manuals offer."""
    zero: DsConfig = {"stage": zero_stage}
    if zero_stage == 3:
        zero |= dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto")
        zero |= {"stage3_param_persistence_threshold": "auto", "stage3_gather_16bit_weights_on_model_save": True}
    if not offload:
        return {"zero_optimization": zero}
    zero["offload_optimizer"] = {"device": "cpu"}
    return {"zero_optimization": zero, "optimizer": {"type": "AdamW"}}


def scale_down(original: DsConfig, table: Table, ops: Collection[str], *, on_gpu: bool) -> Scaled:
    """`ops` are those that this machine has built. A setting that needs another is left out."""
    config = copy.deepcopy(original)
    left_out = []
    for key in _REPORTING:
        config.pop(key, None)
    for path in _NOT_FOR_A_TINY_JOB:
        if _is_on(_remove(config, path)):
            left_out.append(f"{path}, which a tiny job cannot use")
    while setting := next((one for one in table.settings if one.op not in ops and one.is_in(config)), None):
        if _remove(config, setting.drop) is None:
            break
        left_out.append(f"{setting.drop}, as the op {setting.op} was not built for this machine")
    left_out += _set_precision(config, on_gpu=on_gpu)
    config |= dict.fromkeys((*_BATCH_KEYS, "gradient_clipping"), "auto")
    _shorten_schedule(config)
    _shrink_buffers(config.setdefault("zero_optimization", {"stage": 0}), on_gpu=on_gpu)
    return Scaled(config, tuple(left_out))


def without_zero_3(scaled: Scaled) -> Scaled:
    """Return the same config with ZeRO-2 in place of ZeRO-3."""
    zero = scaled.config["zero_optimization"]
    if zero.get("stage") != 3:
        return scaled
    kept = {key: value for key, value in zero.items() if not key.startswith(("stage3_", "offload_param"))}
    config = scaled.config | {"zero_optimization": kept | {"stage": 2}}
    return Scaled(config, (*scaled.left_out, "ZeRO-3, which this torch can run only on a GPU"))


def _remove(config: DsConfig, path: str) -> object:
    parent, _, key = path.rpartition(".")
    section = value_at(config, parent)
    return section.pop(key, None) if isinstance(section, dict) else None


def _is_on(value: object) -> bool:
    if isinstance(value, dict):
        return bool(value.get("enabled", value))
    return value is True or value not in (None, 0, 1, -1)


def _set_precision(config: DsConfig, *, on_gpu: bool) -> list[str]:
    """Keep half precision only on a GPU, and only where the config itself turns it on. Return what was left out."""
    left_out = []
    if "bfloat16" in config:  # its older name
        config.setdefault("bf16", config.pop("bfloat16"))
    for kind in ("fp16", "bf16", "amp"):
        is_enabled = value_at(config, f"{kind}.enabled") is True
        if is_enabled and not on_gpu:
            left_out.append(f"{kind}, which is tried only on a GPU")
        if not (is_enabled and on_gpu):
            config.pop(kind, None)
    if "fp16" in config:  # a large scale would overflow, and all of the few steps would be skipped
        config["fp16"] |= {"loss_scale": 0, "initial_scale_power": 2}
    return left_out


def _shorten_schedule(config: DsConfig) -> None:
    if optimizer := config.get("optimizer"):
        params = optimizer["params"] = optimizer.get("params") or {}
        params |= {key: "auto" for key in ("betas", "eps", "weight_decay") if key in params} | {"lr": "auto"}
    if scheduler := config.get("scheduler"):
        scheduler["params"] = (scheduler.get("params") or {}) | _SCHEDULERS.get(str(scheduler.get("type")), {})


def _shrink_buffers(zero: DsConfig, *, on_gpu: bool) -> None:
    for key in _BUCKETS:
        if zero.get(key) != "auto":
            zero[key] = _SMALL
    for what in ("offload_optimizer", "offload_param"):
        offload = zero.get(what)
        if not isinstance(offload, dict):
            zero.pop(what, None)
            continue
        if not on_gpu:
            offload["pin_memory"] = False
        if offload.get("device") == "nvme":
            offload["nvme_path"] = what
            if what == "offload_param":
                offload["buffer_size"] = 1 << 20
