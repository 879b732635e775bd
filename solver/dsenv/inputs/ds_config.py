"""Read the project's DeepSpeed configs, and find the ops that they load."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dsenv.errors import InputError
from dsenv.table.model import Table
from dsenv.table.settings import DsConfig
from dsenv.util.schema import Element
from dsenv.util.text import read_text

BAD_CONFIG = "bad-ds-config"
_SECTIONS = ("zero_optimization", "optimizer", "scheduler", "fp16", "bf16")
_OWN_KEYS = (*_SECTIONS, "train_batch_size", "train_micro_batch_size_per_gpu")


def read_ds_config(name: str, base: Path) -> DsConfig:
    """Return the DeepSpeed config that a file means. The file may also be accelerate's, and `name` starts at `base`."""
    root = _parse(base / name)
    if root["deepspeed_config"] or root["distributed_type"]:
        return _from_accelerate(root, base / name, base)
    return _checked(root)


def ops_loaded_by(config: DsConfig, table: Table) -> list[str]:
    return list(dict.fromkeys(setting.op for setting in table.settings if setting.is_in(config)))


def ops_to_build(names: Iterable[str], base: Path, table: Table, *, has_gpu: bool) -> dict[str, str]:
    """Return each op that these configs load, with the config's name. Without a GPU, CUDA ops are left out."""
    ops: dict[str, str] = {}
    for name in names:
        for op in ops_loaded_by(read_ds_config(name, base), table):
            if has_gpu or not table.ops[op].cuda:
                ops.setdefault(op, name)
    return ops


def _parse(path: Path) -> Element:
    origin = os.path.relpath(path)
    text = read_text(Path(origin), "DeepSpeed config")
    if path.suffix.lower() in (".yaml", ".yml"):
        data = _parse_yaml(text, origin)
    else:
        data = _parse_hjson(text, origin)
    if not isinstance(data, dict):
        raise InputError(BAD_CONFIG, f"{origin} is not a DeepSpeed config: it is not a mapping of settings.")
    return Element(data, origin, BAD_CONFIG)


def _parse_yaml(text: str, origin: str) -> object:
    import yaml

    from dsenv.util.yaml_text import parse_yaml

    parse_yaml(text, origin, BAD_CONFIG)  # this names the line of a mistake, and bounds the size
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(BAD_CONFIG, f"{origin} is not plain YAML: {str(error).splitlines()[0]}.") from error


def _parse_hjson(text: str, origin: str) -> object:
    import hjson

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise InputError(BAD_CONFIG, f"{origin} repeats the key {key!r}, which DeepSpeed refuses.")
            mapping[key] = value
        return mapping

    try:
        return hjson.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise InputError(BAD_CONFIG, f"{origin} is not valid JSON or Hjson: {error}.") from error


def _checked(root: Element) -> DsConfig:
    """Refuse what is no DeepSpeed config, and spell out the old ways to write ZeRO, offload and bf16."""
    if not any(root[key] for key in _OWN_KEYS):
        root.fail(f"is not a DeepSpeed config: it has none of the keys {', '.join(_OWN_KEYS)}")
    config = {key.text(): value.value for key, value in root.items()}
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(bool(config["zero_optimization"]))}
    root = Element(config, root.origin, BAD_CONFIG)
    for section in (*(root[key] for key in _SECTIONS), root["optimizer"]["params"], root["scheduler"]["params"]):
        section.items()  # it must be a mapping
    for name in (root["optimizer"]["type"], root["scheduler"]["type"]):
        if name:
            name.matching(r"[A-Za-z][A-Za-z0-9_]*", "a name such as AdamW or WarmupLR")
    zero = config.get("zero_optimization")
    if isinstance(zero, dict) and zero.pop("cpu_offload", False):
        zero.setdefault("offload_optimizer", {"device": "cpu"})
    return config


def _from_accelerate(root: Element, path: Path, base: Path) -> DsConfig:
    own = root["deepspeed_config"]
    if not own.items() and root["distributed_type"].value != "DEEPSPEED":
        root.fail("is a config of accelerate that does not use DeepSpeed")
    if own["deepspeed_config_file"]:
        return _checked(_parse(_find_named_file(own["deepspeed_config_file"], path, base)))
    zero: dict[str, Any] = {"stage": own["zero_stage"].integer() if own["zero_stage"] else 2}
    for what in ("optimizer", "param"):
        if own[f"offload_{what}_device"].text("none") != "none":
            zero[f"offload_{what}"] = {"device": own[f"offload_{what}_device"].choice(("cpu", "nvme"))}
    config: DsConfig = {"zero_optimization": zero}
    if root["mixed_precision"].value in ("fp16", "bf16"):
        config[root["mixed_precision"].text()] = {"enabled": True}
    return config


def _find_named_file(named: Element, path: Path, base: Path) -> Path:
    """accelerate looks in the folder where it is started. That is usually the project's, or one above the file."""
    places = [folder / named.text() for folder in (base, *path.resolve().parents)]
    existing = [place for place in places if place.is_file()]
    if not existing:
        named.fail(f"{named.text()} does not exist")
    return existing[0]
