"""From nothing to cpu_adam and fused_adam built and loaded, beside the by-hand recipe."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dsenv
from bench.measure import Row, Sample, against, in_turns, remove, timed, within
from bench.setting import DSENV, ROOT, TARGET, Setting
from dsenv.fetch.conda.channels import CONDA_FORGE, Channels
from dsenv.fetch.settings.load import load_site

# The usual advice for the headers that torch's own headers include.
DEV_PACKAGES = ("cuda-profiler-api", "libcublas-dev", "libcurand-dev", "libcusolver-dev", "libcusparse-dev")
STEP = """
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
weights = torch.nn.Parameter(torch.ones(8))
weights.grad = torch.ones(8)
DeepSpeedCPUAdam([weights]).step()
assert weights[0] < 1
"""
# This works without a GPU, as dsenv's proof does. One process, so that torch is imported only once.
JIT_BUILDS = f"""
import unittest.mock, torch, torch.utils.cpp_extension
torch.cuda.get_device_capability = lambda *_: (9, 0)
from deepspeed.ops.op_builder import FusedAdamBuilder
with unittest.mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1):
    FusedAdamBuilder().load()
{STEP}
"""


def by_hand(setting: Setting, *, cold: bool) -> Sample:
    """micromamba, uv, then the JIT builds, in a new prefix. Warm, both tools have their caches."""
    folder, peers = setting.work / "by-hand", setting.peers
    env = folder / "env"
    remove(folder if cold else env)
    cuda, compiler = env / "targets/x86_64-linux", env / "bin/x86_64-conda-linux-gnu"
    settings = {
        "CUDA_HOME": env,
        "CC": f"{compiler}-gcc",
        "CXX": f"{compiler}-g++",
        "CPATH": f"{cuda}/include:{cuda}/include/cccl",
        "PATH": f"{env}/bin:{os.environ['PATH']}",
        "DS_ACCELERATOR": "cuda",
        "TORCH_CUDA_ARCH_LIST": "9.0",
        "TORCH_EXTENSIONS_DIR": env / "extensions",
    }
    specs = [*(f"{name}={version}" for name, version in setting.toolchain.items()), *DEV_PACKAGES]
    wheels = [*(f"{name}=={version}" for name, version in setting.wheels.items()), "setuptools"]
    return timed(
        [peers["micromamba"], "create", "-y", "-q", "-p", env, "--override-channels", "-c", "conda-forge", *specs],
        [peers["uv"], "pip", "install", "-p", env, *wheels, *setting.stack.constraints],
        ["env", *(f"{name}={value}" for name, value in settings.items()), env / "bin/python", "-c", JIT_BUILDS],
        cwd=folder,
        env={"MAMBA_ROOT_PREFIX": folder / "mamba", "UV_CACHE_DIR": folder / "uv", "XDG_CACHE_HOME": folder / "cache"},
    )


def with_dsenv(setting: Setting, prefix: str, *, cold: bool = False, new: bool = True, team: Path | str = "") -> Sample:
    folder = setting.work / "create-dsenv"
    if cold:
        remove(folder)
    elif new:
        remove(folder / prefix)
    command = [DSENV, "create", setting.work / "create.lock", "-p", prefix, "--ignore-gpu"]
    return timed(command, cwd=folder, env={"DSENV_CACHE_DIR": folder / "cache", "DSENV_BUILD_CACHE": team})


def create(setting: Setting) -> Iterator[Row]:
    work = setting.work
    timed([DSENV, "solve", *TARGET, *setting.pins, "--upgrade", "-o", "create.lock"], cwd=work)
    cold = in_turns(
        setting.runs,
        {"dsenv": partial(with_dsenv, setting, "first", cold=True), "by hand": partial(by_hand, setting, cold=True)},
    )
    yield against("first `create`, cold", cold["dsenv"], "by hand", cold["by hand"], 1)
    yield _first_step(work / "create-dsenv", "first")
    team = work / "team"
    shutil.copytree(work / "create-dsenv/cache/ops", team / "ops", dirs_exist_ok=True)
    shared = in_turns(setting.runs, {"team": partial(with_dsenv, setting, "first", cold=True, team=team)})
    yield against("first `create`, with a team's cache", shared["team"], "by hand", cold["by hand"], 0.3)
    warm = in_turns(
        setting.runs,
        {
            "another prefix": partial(with_dsenv, setting, "second"),
            "the same prefix": partial(with_dsenv, setting, "second", new=False),
            "by hand": partial(by_hand, setting, cold=False),
        },
    )
    yield against("`create` at another prefix", warm["another prefix"], "by hand, warm", warm["by hand"], 0.3)
    yield within("`create` at the same prefix", warm["the same prefix"], 1)
    ours = _conda_bytes(dsenv.read_lock(work / "create.lock"))
    theirs = sum(json.loads(path.read_text())["size"] for path in work.glob("by-hand/env/conda-meta/*.json"))
    other = f"by hand: {theirs / 1e6:.0f} MB"
    yield Row("conda download", f"{ours / 1e6:.0f} MB", other, f"{ours / theirs:.2f}", "400 MB", ours <= 400e6)
    most = max(_conda_bytes(dsenv.read_lock(path)) for path in ROOT.glob("envs/*.lock"))
    yield Row("conda download, largest of `envs/`", f"{most / 1e6:.0f} MB", "", "", "400 MB", most <= 400e6)
    remove(work / "create-dsenv", work / "by-hand", team)


def _conda_bytes(lock: dsenv.Lock) -> int:
    records = Channels(load_site(), lock.target.platform).records(CONDA_FORGE, [file.name for file in lock.conda])
    sizes = {record.file_name: record.size or 0 for record in records}
    return sum(sizes[file.file] for file in lock.conda)


def _first_step(folder: Path, prefix: str) -> Row:
    def objects() -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in (folder / prefix).glob("dsenv/extensions/*/*/*.o")}

    before = objects()
    timed([folder / prefix / "bin/python", "-c", STEP], cwd=folder, env={"DSENV_CACHE_DIR": folder / "no-cache"})
    compiled = len(objects() - before)
    work = "first DeepSpeedCPUAdam step after `create`"
    return Row(work, f"{compiled} files compiled", "", "", "0", bool(before) and not compiled)
