"""Locking, beside pixi and conda-lock. No run starts from an earlier lock."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import tomli_w

import dsenv
from bench.measure import Row, Sample, against, in_turns, remove, timed
from bench.setting import DSENV, TARGET, Setting
from dsenv.table.load import shipped_data

LARGE_PROJECT = "accelerate datasets evaluate jupyterlab matplotlib mlflow peft scikit-learn tensorboard transformers"


def with_dsenv(
    setting: Setting, extras: Sequence[str] = (), options: Sequence[str | Path] = TARGET, *, cold: bool = False
) -> Sample:
    folder = setting.work / "solve-dsenv"
    remove(folder / "env.lock", *([folder / "cache"] if cold else []))
    command = [DSENV, "solve", *options, *setting.pins, *extras, "--default-sources-only", "-o", "env.lock"]
    return timed(command, cwd=folder, env={"DSENV_CACHE_DIR": folder / "cache"})


def with_pixi(setting: Setting, extras: Sequence[str] = (), *, cold: bool = False) -> Sample:
    folder = setting.work / "solve-pixi"
    remove(folder / "pixi.lock", *([folder] if cold else []))
    write_pixi_project(setting, folder, extras)
    return timed([setting.peers["pixi"], "lock"], cwd=folder, env=pixi_variables(folder))


def pixi_variables(folder: Path) -> dict[str, object]:
    return {"PIXI_CACHE_DIR": folder / "cache", "PIXI_HOME": folder / "home", "PIXI_TLS_ROOT_CERTS": "system"}


def write_pixi_project(
    setting: Setting, folder: Path, extras: Sequence[str], mirror: tuple[str, str] | None = None
) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "names.json").write_text("{}")  # a local name map keeps pixi off the internet
    channel = mirror[1] if mirror else "conda-forge"
    workspace = {"channels": [channel], "platforms": ["linux-64"], "conda-pypi-map": {channel: "names.json"}}
    if mirror:
        workspace["pypi-options"] = {"index-url": mirror[0]}
    manifest = {
        "workspace": workspace,
        "dependencies": setting.toolchain,
        "pypi-dependencies": {name: f"=={version}" for name, version in setting.wheels.items()}
        | dict.fromkeys(extras, "*"),
    }
    (folder / "pixi.toml").write_text(tomli_w.dumps(manifest))


def with_conda_lock(setting: Setting, *, cold: bool = False) -> Sample:
    folder = setting.work / "solve-conda-lock"
    remove(folder / "conda-lock.yml", *([folder] if cold else []))
    folder.mkdir(exist_ok=True)
    pip = {"pip": [f"{name}=={version}" for name, version in setting.wheels.items()]}
    dependencies = [*(f"{name}={version}" for name, version in setting.toolchain.items()), "pip", pip]
    files = {
        "environment.yml": {"channels": ["conda-forge"], "platforms": ["linux-64"], "dependencies": dependencies},
        "virtual.yml": {"subdirs": {"linux-64": {"packages": {"__glibc": "2.28", "__unix": "0", "__linux": "4.18"}}}},
        "names.json": {},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    command = [
        *(setting.peers["conda-lock"], "lock", "-f", "environment.yml", "--conda", setting.peers["micromamba"]),
        *("--virtual-package-spec", "virtual.yml", "--pypi_to_conda_lookup_file", (folder / "names.json").as_uri()),
    ]
    return timed(command, cwd=folder, env={"XDG_CACHE_HOME": folder / "cache", "MAMBA_ROOT_PREFIX": folder / "mamba"})


def solve(setting: Setting) -> Iterator[Row]:
    contenders = {"dsenv": with_dsenv, "pixi": with_pixi, "conda-lock": with_conda_lock}
    cold = in_turns(setting.runs, {name: partial(run, setting, cold=True) for name, run in contenders.items()})
    with_dsenv(setting)  # the slowest peer's cold run may have outlasted the time for which answers are trusted
    warm = in_turns(setting.runs + 2, {name: partial(run, setting) for name, run in contenders.items()})
    yield against("`solve`, warm", warm["dsenv"], "pixi", warm["pixi"], 0.5)
    yield against("`solve`, warm", warm["dsenv"], "conda-lock", warm["conda-lock"], 0.2)
    asking = in_turns(setting.runs, {"dsenv": partial(with_dsenv, setting, (), (*TARGET, "--refresh"))})
    yield against("`solve --refresh`, warm", asking["dsenv"], "pixi", warm["pixi"], None)
    yield against("`solve`, cold", cold["dsenv"], "pixi", cold["pixi"], 1)
    yield against("`solve`, cold", cold["dsenv"], "conda-lock", cold["conda-lock"], None)
    peak = max(cold["dsenv"].megabytes, warm["dsenv"].megabytes)
    yield Row("peak memory in `solve`", f"{peak:.0f} MB", "", "", "300 MB", peak <= 300)


def scale(setting: Setting) -> Iterator[Row]:
    extras = LARGE_PROJECT.split()
    contenders = {"dsenv": partial(with_dsenv, setting, extras), "pixi": partial(with_pixi, setting, extras)}
    in_turns(1, contenders)
    large = in_turns(setting.runs, contenders)
    packages = len(dsenv.read_lock(setting.work / "solve-dsenv/env.lock").pypi)
    yield against(f"`solve`, warm, {packages} PyPI packages", large["dsenv"], "pixi", large["pixi"], 1)

    cases = {
        "20 machines": _machines(setting.work, 20),
        "200 machines": _machines(setting.work, 200),
        "the table": TARGET,
        "ten times the rows": (*TARGET, "--table", _tenfold_table(setting.work)),
    }
    with_dsenv(setting)
    found = in_turns(setting.runs, {name: partial(with_dsenv, setting, (), options) for name, options in cases.items()})
    for small, big in (("20 machines", "200 machines"), ("the table", "ten times the rows")):
        yield against(f"`solve`, warm, {big}", found[big], small, found[small], 10)


def _machines(work: Path, count: int) -> list[str | Path]:
    """All different, so that none is dropped as a repeat."""
    options: list[str | Path] = []
    for number in range(count):
        gpus = [{"name": f"GPU {number}", "capability": ("8.0", "8.6", "8.9", "9.0")[number % 4]}]
        profile = {"format": 1, "platform": "linux-64", "glibc": "2.28", "driver": f"580.{65 + number}", "gpus": gpus}
        (work / f"machine-{number}.toml").write_text(tomli_w.dumps(profile))
        options += ["--machine", work / f"machine-{number}.toml"]
    return options


def _tenfold_table(work: Path) -> Path:
    """Nine further releases for each torch and DeepSpeed."""

    def copies(rows: dict[str, object]) -> dict[str, object]:
        return {f"{version}.post{number}": row for version, row in rows.items() for number in range(1, 10)}

    data = shipped_data("compat.toml")
    torch = {platform: copies(rows) for platform, rows in data["torch"].items()}
    (work / "rows.toml").write_text(
        tomli_w.dumps({"format": 1, "torch": torch, "deepspeed": copies(data["deepspeed"])})
    )
    return work / "rows.toml"
