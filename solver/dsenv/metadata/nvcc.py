"""Read a toolkit row from an installed nvcc."""

from __future__ import annotations

import re
from pathlib import Path

from packaging.version import Version

from dsenv.errors import InputError
from dsenv.model.machine import Capability
from dsenv.util import process


def nvcc_version(home: Path) -> Version:
    result = process.run([home / "bin/nvcc", "--version"], timeout=60)
    found = re.search(r"release (\d+\.\d+)", result.stdout)
    if not found:
        hint = "--cuda-home takes the folder that holds bin/nvcc. Load the site's CUDA module first."
        # People name Debian's empty /usr/lib/cuda, the bin folder, or the folder that pip installed into.
        near = (*home.glob("nvidia/cu*"), *home.glob("lib/python*/site-packages/nvidia/cu*"), *home.parents[:2])
        if meant := next((folder for folder in near if (folder / "bin/nvcc").is_file()), None):
            hint = f"--cuda-home takes the folder that holds bin/nvcc. Did you mean {meant}?"
        message = f"{home} is not a CUDA toolkit: {result.tail(1) or 'bin/nvcc gives no version'}."
        raise InputError("bad-cuda-home", message, hint)
    return Version(found[1])


def read_row(home: Path) -> dict[str, str]:
    """Return the toolkit's targets and the newest g++ that it accepts. A column that cannot be read is left out."""
    row = {}
    listed = process.run([home / "bin/nvcc", "--list-gpu-code"], timeout=60)
    if not listed.ok:  # before CUDA 11.1
        listed = process.run([home / "bin/nvcc", "--help"], timeout=60)
    if targets := sorted({Capability.parse(code) for code in re.findall(r"\bsm_\d+\b", listed.stdout)}):
        row["targets"] = " ".join(map(str, targets))
    for header in (*home.glob("include/crt/host_config.h"), *home.glob("targets/*/include/crt/host_config.h")):
        if ceiling := re.search(r"#if __GNUC__ > (\d+)\s+#error", header.read_text(errors="replace")):
            row["gxx"] = ceiling[1]
    return row
