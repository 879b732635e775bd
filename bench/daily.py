"""A project from day to day: real lists of packages, and changes beside pixi."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import tomli_w

import dsenv
from bench.measure import Row, Sample, against, in_turns, median, remove, timed, within
from bench.setting import DRIVER, DSENV, GPU, TARGET, Setting
from bench.solving import pixi_variables, with_pixi, write_pixi_project

PROJECT = ("transformers", "trl", "peft")
LARGER = (*PROJECT, "accelerate", "datasets", "evaluate", "scikit-learn", "sentencepiece", "tensorboard", "wandb")
SMALL = ("emoji", "humanize", "inflection", "termcolor", "toolz")  # none of PROJECT's packages looks for these
LOOKED_FOR = "tabulate"  # torch does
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
    """Each package is new to both tools. They go in the order in which they came, so no state comes twice."""
    ours, theirs = setting.work / "daily-dsenv", setting.work / "daily-pixi"
    remove(ours, theirs)
    timed([DSENV, "init", "--gpu", GPU, "--driver", DRIVER, *setting.pins], [DSENV, "add", *PROJECT], cwd=ours)
    write_pixi_project(setting, theirs, PROJECT)

    def pixi(*arguments: str) -> Sample:
        return timed([setting.peers["pixi"], *arguments], cwd=theirs, env=pixi_variables(setting.work / "pixi"))

    pixi("install")
    timed([DSENV, "solve", "-o", "env.lock"], cwd=ours)  # pixi's install has outlasted the trust in the indexes' pages
    pixis = {}
    for command in ("add", "remove"):
        pairs = [(timed([DSENV, command, name], cwd=ours), pixi(command, "--pypi", name)) for name in SMALL]
        pixis[command] = median([pair[1] for pair in pairs])
        yield against(f"`{command}` of a small package", median([pair[0] for pair in pairs]), "pixi", pixis[command], 1)
    rollbacks = [timed([DSENV, "rollback"], cwd=ours) for _ in range(4)]
    yield against("`rollback`", median(rollbacks), "pixi remove", pixis["remove"], 1)
    yield _run_overhead(ours)
    looked_for = timed([DSENV, "add", LOOKED_FOR], cwd=ours)
    yield against("`add` of a package that torch looks for", looked_for, "pixi", pixis["add"], None)


def _run_overhead(folder: Path) -> Row:
    timed([DSENV, "run", "true"], cwd=folder)
    return within("`run true`", median([timed([DSENV, "run", "true"], cwd=folder) for _ in range(15)]), 0.1)
