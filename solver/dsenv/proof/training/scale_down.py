"""Turn a DeepSpeed config into one for a tiny model on one device, which writes only into its own folder."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass

from packaging.version import Version

from dsenv.proof.checks.training import INEXACT, STEPS, Run, Trial
from dsenv.proof.jobs import Device
from dsenv.table.model import Table
from dsenv.table.settings import DsConfig, value_at

HALF = ("bf16", "fp16")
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
_FIRST_TORCH_WITH_ZERO_3_ON_CPU = Version("2.2")  # before it, Gloo cannot gather into one tensor
_ADAMS_OWN = ("torch_adam", "adam_w_mode")  # these choose the code that takes the step


@dataclass(frozen=True)
class Scaled:
    configs: list[DsConfig]
    left_out: list[str]  # each setting that is not tried, and why


def default_configs(run: Run, device: Device) -> list[DsConfig]:
    """Return what a run trains with if the user names no config. fp32 is the sharper test, and half the usual one."""
    half = {kind: {"enabled": "auto"} for kind in HALF if device.is_gpu}
    if not run.is_deepspeed:
        return [_default_config(run.zero_stage) | half]
    configs = []
    for stage in (2, 1, 3):
        offloaded = _default_config(stage)
        offloaded["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        has_op = "cpu_adam" in device.ops
        offloaded |= {"optimizer": {"type": "AdamW"}} if has_op else {"zero_force_ds_cpu_optimizer": False}
        configs += [offloaded, _default_config(stage)]
    return [*configs, _default_config(2) | half] if half else configs


def _default_config(stage: int) -> DsConfig:
    """Return a config like those that the frameworks' manuals offer."""
    zero: DsConfig = {"stage": stage}
    if stage == 3:
        zero |= dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto")
        zero |= {"stage3_param_persistence_threshold": "auto", "stage3_gather_16bit_weights_on_model_save": True}
    return {"zero_optimization": zero, "gradient_clipping": "auto"}


def scale_down(original: DsConfig, table: Table, run: Run, device: Device, torch: Version) -> Scaled:
    """Return the config for a tiny job. One that no twin can follow comes after a relative that one can."""
    config: DsConfig = json.loads(json.dumps(original, default=str))  # a deep copy would keep YAML's aliases
    left_out = []
    for key in _REPORTING:
        config.pop(key, None)
    for path in _NOT_FOR_A_TINY_JOB:
        if _is_on(_remove(config, path)):
            left_out.append(f"{path}, which a tiny job cannot use")
    while setting := next((row for row in table.settings if row.op not in device.ops and row.is_in(config)), None):
        if _remove(config, setting.drop) is None:
            break
        left_out.append(f"{setting.drop}, as the op {setting.op} was not built for this machine")
    left_out += _set_precision(config, run, device)
    config |= dict.fromkeys(_BATCH_KEYS, "auto")
    config["gradient_clipping"] = "auto" if config.get("gradient_clipping") else 0.0
    zero = config.setdefault("zero_optimization", {"stage": 0})
    if zero.get("stage") == 3 and not device.is_gpu and torch < _FIRST_TORCH_WITH_ZERO_3_ON_CPU:
        kept = {key: value for key, value in zero.items() if not key.startswith(("stage3_", "offload_param"))}
        zero = config["zero_optimization"] = kept | {"stage": 2}
        left_out.append("ZeRO-3, which this torch can run only on a GPU")
    _shrink_buffers(zero, on_gpu=device.is_gpu)
    for section in ("optimizer", "scheduler"):
        if not config.get(section):
            config.pop(section, None)
    configs = [config]
    if not Trial(config).has_twin:
        configs.insert(0, _with_twin(config))
        left_out.append("arithmetic with its own optimizer and quantization, which only had to lower the loss")
    for scaled in configs:
        _shorten_schedule(scaled)
    return Scaled(configs, left_out)


def _with_twin(original: DsConfig) -> DsConfig:
    """Return the config with torch's own AdamW, and without what is inexact on purpose."""
    config: DsConfig = copy.deepcopy(original) | {"zero_force_ds_cpu_optimizer": False}
    config.pop("optimizer", None)
    for key in (*INEXACT, "reflow"):
        config["zero_optimization"].pop(key, None)
    return config


def _remove(config: DsConfig, path: str) -> object:
    parent, _, key = path.rpartition(".")
    section = value_at(config, parent)
    return section.pop(key, None) if isinstance(section, dict) else None


def _is_on(value: object) -> bool:
    if isinstance(value, dict):
        return bool(value.get("enabled", value))
    return value is True or value not in (None, 0, 1, -1)


def _set_precision(config: DsConfig, run: Run, device: Device) -> list[str]:
    """Keep half precision where the run can use it, and return what was left out. "auto" is what the GPU would use."""
    left_out = []
    states = {kind: value_at(config, f"{kind}.enabled") for kind in HALF}
    open_to = [kind for kind in HALF if states[kind] == "auto" and (kind == "fp16" or device.has_bf16)]
    if open_to and True not in states.values():
        config[open_to[0]]["enabled"] = True
    for kind in (*HALF, "amp"):
        is_enabled = value_at(config, f"{kind}.enabled") is True
        is_usable = device.is_gpu or (kind == "bf16" and run.is_deepspeed)
        if is_enabled and not is_usable:
            left_out.append(f"{kind} with {run.title}, which is tried only on a GPU")
        if not (is_enabled and is_usable):
            config.pop(kind, None)
    if "fp16" in config:  # a large scale would overflow, and all of the few steps would be skipped
        config["fp16"] |= {"loss_scale": 0, "initial_scale_power": 2}
    return left_out


def _shorten_schedule(config: DsConfig) -> None:
    trial = Trial(config)
    if optimizer := config.get("optimizer"):
        params = optimizer.get("params") or {}
        if trial.has_twin:
            params = {key: params[key] for key in _ADAMS_OWN if key in params} | {"eps": "auto", "weight_decay": "auto"}
        params |= {key: "auto" for key in ("betas", "eps", "weight_decay") if key in params}
        optimizer["params"] = params | {"lr": "auto"}
    if scheduler := config.get("scheduler"):
        short = _short_schedules(trial.rate).get(str(scheduler.get("type")), {})
        scheduler["params"] = (scheduler.get("params") or {}) | short


def _short_schedules(rate: float) -> dict[str, DsConfig]:
    warm_up = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto"}
    cycle = {"cycle_min_lr": rate / 2, "cycle_max_lr": rate, "cycle_first_step_size": STEPS}
    return {
        "WarmupLR": warm_up,
        "WarmupDecayLR": {**warm_up, "total_num_steps": "auto"},
        "WarmupCosineLR": {"warmup_num_steps": "auto", "total_num_steps": "auto"},
        "OneCycle": {**cycle, "cycle_momentum": False},
        "LRRangeTest": {"lr_range_test_min_lr": rate},
    }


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
                offload |= {"buffer_size": 1 << 21, "max_in_cpu": 0}
