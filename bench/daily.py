"""A project from day to day: real lists of packages, and changes beside pixi."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import tomli_w

import dsenv
from bench.measure import Row, Sample, against, in_turns, median, remove, timed, within
from bench.setting import DRIVER, DSENV, GPU, TARGET, Setting
from bench.solving import pixi_variables, write_pixi_project

PROJECT = ("transformers", "trl", "peft")
LARGER = (*PROJECT, "accelerate", "datasets", "evaluate", "scikit-learn", "sentencepiece", "tensorboard", "wandb")
SMALL = ("emoji", "humanize", "inflection", "termcolor", "toolz")  # none of PROJECT's packages looks for these
LOOKED_FOR = "tabulate"  # torch does
GPUS = ("h100", "a100", "l40s", "RTX 4090", "RTX 3090", "a10", "t4", "b200", "RTX 5090", "none")


def _solve(setting: Setting, *arguments: str, folder: str = "lists") -> Sample:
    work = setting.work / folder
    remove(work / "env.lock")
    return timed([DSENV, "solve", *arguments, "--default-sources-only", "--no-prebuilt", "-o", "env.lock"], cwd=work)


def _compile(setting: Setting, packages: Sequence[str]) -> Sample:
    work = setting.work / "lists"
    (work / "in.txt").write_text("\n".join((*packages, "deepspeed")))
    target = ("--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28")
    command = [setting.peers["uv"], "pip", "compile", "in.txt", *target, "--system-certs"]
    return timed(command, cwd=work, env={"UV_CACHE_DIR": setting.work / "uv-cache"})


def lists(setting: Setting) -> Iterator[Row]:
    for packages, title, seconds in ((LARGER, "transformers and 9 others", 2.1), (("vllm", "trl"), "`vllm trl`", None)):
        contenders = {
            "warm": partial(_solve, setting, *TARGET, *packages),
            "changed": partial(_changed, setting, packages, iter(SMALL * 9)),
            "uv": partial(_compile, setting, packages),
        }
        in_turns(1, contenders)
        found = in_turns(setting.runs, contenders)
        count = len(dsenv.read_lock(setting.work / "lists/env.lock").pypi) - 1
        if seconds:
            yield within(f"`solve`, warm, {title} ({count} PyPI packages)", found["warm"], seconds)
        else:
            yield against(f"`solve`, warm, {title} ({count} PyPI packages)", found["warm"], "uv", found["uv"], 1)
        yield against("the same with one more package", found["changed"], "uv", found["uv"], None)
    for name, gpus in (("one", GPUS[:1]), ("ten", GPUS)):
        environments = {f"e{at}": {"gpu": gpu, "driver": DRIVER} for at, gpu in enumerate(gpus)}
        (setting.work / name).mkdir(exist_ok=True)
        manifest = tomli_w.dumps({"packages": PROJECT, "environments": environments})
        (setting.work / name / "dsenv.toml").write_text(manifest)
    contenders = {name: partial(_solve, setting, folder=name) for name in ("one", "ten")}
    in_turns(1, contenders)
    found = in_turns(setting.runs, contenders)
    yield against("`solve`, warm, ten environments", found["ten"], "one", found["one"], 10)


def _changed(setting: Setting, packages: Sequence[str], others: Iterator[str]) -> Sample:
    """With another package each time, none of uv's earlier answers fits."""
    return _solve(setting, *TARGET, *packages, next(others))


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
