"""A project from day to day: real lists of packages, and changes beside pixi."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import tomli_w

import dsenv
from bench.measure import Row, Sample, against, in_turns, median, remove, timed, within
from bench.mirror import caching_mirror
from bench.setting import DRIVER, DSENV, GPU, TARGET, Setting
from bench.solving import pixi_variables, with_pixi, write_pixi_project

PROJECT = ("transformers", "trl", "peft")
LARGER = (*PROJECT, "accelerate", "datasets", "evaluate", "scikit-learn", "sentencepiece", "tensorboard", "wandb")
SMALL = ("emoji", "humanize", "inflection", "roman", "toolz")  # none of PROJECT's packages looks for these
GPUS = ("h100", "a100", "l40s", "RTX 4090", "RTX 3090", "a10", "t4", "b200", "RTX 5090", "none")


def _solve(setting: Setting, *arguments: str | Path, folder: str = "lists", cold: bool = False) -> Sample:
    work = setting.work / folder
    remove(work / "env.lock", work / "cache")
    command = [DSENV, "solve", *arguments, "--default-sources-only", "--no-prebuilt", "-o", "env.lock"]
    return timed(command, cwd=work, env={"DSENV_CACHE_DIR": work / "cache"} if cold else {})


def _compile(setting: Setting, lines: Sequence[str], *, cold: bool = False) -> Sample:
    """Run uv alone, for the Python of dsenv's last lock."""
    work, cache = setting.work / "lists", setting.work / "uv-cache"
    remove(*([cache] if cold else []))
    (work / "in.txt").write_text("\n".join((*lines, "deepspeed")))
    python = dsenv.read_lock(work / "env.lock").stack.python
    target = ("--python-version", python, "--python-platform", "x86_64-manylinux_2_28")
    command = [setting.peers["uv"], "pip", "compile", "in.txt", *target, "--system-certs"]
    return timed(command, cwd=work, env={"UV_CACHE_DIR": cache})


def _runs_of_uv(setting: Setting, title: str, arguments: Sequence[str | Path], most: int | None) -> Row:
    runs = _solve(setting, *arguments, "-v").output.count(" pip compile ")
    return Row(f"runs of uv for {title}", str(runs), "", "", str(most or ""), runs <= (most or runs))


def _warm(setting: Setting, packages: Sequence[str], title: str) -> Iterator[Row]:
    contenders = {
        "warm": partial(_solve, setting, *TARGET, *packages),
        "refresh": partial(_solve, setting, *TARGET, *packages, "--refresh"),
        "uv": partial(_compile, setting, packages),
        "pixi": partial(_lock_with_pixi, setting, packages),
    }
    in_turns(1, contenders)
    found = in_turns(setting.runs, contenders)
    count = len(dsenv.read_lock(setting.work / "lists/env.lock").pypi) - 1
    yield against(f"`solve`, warm, {title} ({count} PyPI packages)", found["warm"], "uv", found["uv"], 1)
    yield against("the same", found["warm"], "pixi", found["pixi"], None)
    yield against("the same with `--refresh`", found["refresh"], "uv", found["uv"], None)
    yield _runs_of_uv(setting, title, (*TARGET, *packages), 10)


def _lock_with_pixi(setting: Setting, packages: Sequence[str]) -> Sample:
    """Give pixi the torch of dsenv's last lock."""
    torch = dsenv.read_lock(setting.work / "lists/env.lock").stack.torch.partition("+")[0]
    return with_pixi(replace(setting, pins=(f"torch=={torch}",)), packages)


def _cold(setting: Setting, file: Path) -> Iterator[Row]:
    arguments = ("--gpu", "a100", "--driver", "550.54.15", "-r", file.resolve())
    contenders = {
        "dsenv": partial(_solve, setting, *arguments, cold=True),
        "uv": partial(_compile, setting, [f"-r {file.resolve()}"], cold=True),
    }
    found = in_turns(setting.runs, contenders)
    yield against(f"`solve`, cold, {file.stem}", found["dsenv"], "uv", found["uv"], 1.5)
    yield _runs_of_uv(setting, file.stem, arguments, None)


def lists(setting: Setting) -> Iterator[Row]:
    yield from _warm(setting, LARGER, "transformers and 9 others")
    yield from _warm(setting, ("vllm", "trl"), "`vllm trl`")
    for file in setting.lists:
        yield from _cold(setting, file)
    for name, gpus in (("one", GPUS[:1]), ("ten", GPUS)):
        environments = {f"e{at}": {"gpu": gpu, "driver": DRIVER} for at, gpu in enumerate(gpus)}
        (setting.work / name).mkdir(exist_ok=True)
        manifest = tomli_w.dumps({"packages": PROJECT, "environments": environments})
        (setting.work / name / "dsenv.toml").write_text(manifest)
    contenders = {name: partial(_solve, setting, folder=name) for name in ("one", "ten")}
    in_turns(1, contenders)
    found = in_turns(setting.runs, contenders)
    yield against("`solve`, warm, ten environments", found["ten"], "one", found["one"], 10)


def changes(setting: Setting) -> Iterator[Row]:
    """Each package is new to all. They go in the order in which they came, so no state comes twice."""
    ours, plain, caching = (setting.work / f"daily-{name}" for name in ("dsenv", "pixi", "pixi-caching"))
    remove(ours, plain, caching)
    ours.mkdir()
    timed([DSENV, "init", "--gpu", GPU, "--driver", DRIVER, *setting.pins], [DSENV, "add", *PROJECT], cwd=ours)

    def pixi(folder: Path, *arguments: str) -> Sample:
        return timed([setting.peers["pixi"], *arguments], cwd=folder, env=pixi_variables(folder))

    def compare(title: str, command: str, names: Sequence[str], most: float | None) -> Iterator[Row]:
        runs = [
            (timed([DSENV, command, name], cwd=ours), *(pixi(at, command, "--pypi", name) for at in (caching, plain)))
            for name in names
        ]
        own, with_cache, without = map(median, zip(*runs, strict=True))
        yield against(title, own, "pixi, caching", with_cache, most)
        yield against("the same", own, "pixi", without, None)

    with caching_mirror() as mirror:
        for folder in (plain, caching):
            write_pixi_project(setting, folder, PROJECT, mirror if folder == caching else None)
            pixi(folder, "install")
        timed([DSENV, "lock"], cwd=ours)  # pixi's installs have outlasted the trust in the indexes' pages
        yield from compare("`add` of a small package", "add", SMALL, 0.5)
        yield from compare("`remove` of a small package", "remove", SMALL, None)
    yield within("`rollback`", median([timed([DSENV, "rollback"], cwd=ours) for _ in range(4)]), None)
    yield _run_overhead(ours)
    yield within("`add tabulate`, which torch imports to print with", timed([DSENV, "add", "tabulate"], cwd=ours), 17)
    yield within("`add optree`, which torch computes with", timed([DSENV, "add", "optree"], cwd=ours), None)
    yield _start_of_a_job(ours)
    remove(ours, plain, caching)


def _start_of_a_job(folder: Path) -> Row:
    command = [folder / ".dsenv/bin/python", "-B", "-c", "import deepspeed; from transformers import Trainer"]
    sample = median([timed(command, cwd=folder) for _ in range(3)])
    return within("importing DeepSpeed and Trainer, where no bytecode can be written", sample, None)


def _run_overhead(folder: Path) -> Row:
    timed([DSENV, "run", "true"], cwd=folder)
    return within("`run true`", median([timed([DSENV, "run", "true"], cwd=folder) for _ in range(15)]), 0.1)
