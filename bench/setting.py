"""The stack that every contender is given, and the peers, which come from the registries."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

import dsenv
from bench.measure import timed
from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site

ROOT = Path(__file__).parents[1]
DSENV = Path(sys.executable).with_name("dsenv")
GPU, DRIVER = "h100", "580.95.05"
TARGET = ("--gpu", GPU, "--driver", DRIVER)


@dataclass
class Setting:
    work: Path
    pins: tuple[str, ...]
    runs: int
    lists: tuple[Path, ...] = ()

    @cached_property
    def stack(self) -> dsenv.Stack:
        return dsenv.plan(dsenv.target(GPU, driver=DRIVER), dsenv.Request(requirements=self.pins)).stack

    @property
    def wheels(self) -> dict[str, str]:
        return {"torch": self.stack.torch.partition("+")[0], "deepspeed": self.stack.deepspeed}

    @property
    def toolchain(self) -> dict[str, str]:
        """The conda packages that dsenv asks for, so that the peers have no more to solve."""
        stack = self.stack
        versions = {"python": stack.python, "gxx": stack.gxx, "sysroot_linux-64": "2.28"}
        versions |= dict.fromkeys(("cuda-version", "cuda-nvcc-impl", "cuda-cudart-dev"), str(stack.cuda))
        return {name: f"{version}.*" for name, version in versions.items()}

    @cached_property
    def peers(self) -> dict[str, Path]:
        root, site = self.work / "peers", load_site()
        if not (root / "venv/bin/conda-lock").exists():
            install_from_conda_forge(
                DownloadCache(site), "linux-64", ["pixi", "micromamba"], Version("2.28"), root / "conda"
            )
            timed(
                [find_uv_bin(), "venv", "--clear", "-p", sys.executable, "venv"],
                [find_uv_bin(), "pip", "install", "--compile-bytecode", "-p", "venv", "conda-lock"],
                cwd=root,
            )
        found = {name: root / "conda/bin" / name for name in ("pixi", "micromamba")}
        return found | {"conda-lock": root / "venv/bin/conda-lock", "uv": Path(find_uv_bin())}

    def versions(self) -> str:
        said = {name: timed([path, "--version"], cwd=self.work).output for name, path in self.peers.items()}
        return ", ".join(
            f"{name} {next(word for word in text.split() if word[0].isdigit())}" for name, text in said.items()
        )
