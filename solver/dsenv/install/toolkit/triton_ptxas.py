"""Give triton the toolkit's ptxas where its own does not fit.

triton compiles with a ptxas from its wheel. One of a newer CUDA major version makes code that the driver refuses, and
an older one may not know the GPU. The toolkit's was chosen to fit both.
"""

from __future__ import annotations

import re
from pathlib import Path

from packaging.version import Version

from dsenv.install.environment import Environment
from dsenv.install.toolkit.cuda_links import link_all
from dsenv.lock.model import Lock
from dsenv.model.machine import Capability
from dsenv.util import process
from dsenv.util.log import log

_FOR_BLACKWELL = "ptxas-blackwell"


def link_ptxas(environment: Environment, lock: Lock, cuda_home: str) -> None:
    """Put a link into `dsenv/triton` for each of triton's programs to replace. The hook makes variables of them."""
    ours = Path(cuda_home or environment.prefix, "bin/ptxas")
    triton = environment.site_packages(lock.stack.python) / "triton"
    if not lock.stack.cuda or not ours.exists():
        return
    theirs = {path.name: path for path in triton.glob("*/*/bin/ptxas*")}
    for name, program in theirs.items():
        gpus = [gpu.capability for gpu in lock.target.gpus]
        if _FOR_BLACKWELL in theirs:
            gpus = [gpu for gpu in gpus if (gpu.major >= 10) == (name == _FOR_BLACKWELL)]
        if why := _misfit(program, Version(lock.stack.cuda), gpus):
            log.debug("decided: triton gets the toolkit's ptxas in place of its %s, which %s", name, why)
            link_all(environment, environment.own / "triton", [(name, ours)])


def _misfit(program: Path, toolkit: Version, gpus: list[Capability]) -> str:
    version = re.search(r"release (\d+)\.\d+", process.run([program, "--version"], timeout=60).stdout)
    if version and gpus and int(version[1]) > toolkit.major:
        return f"needs a driver for CUDA {version[1]}"
    known = set(map(Capability.parse, re.findall(r"\bsm_\d+\b", process.run([program, "--help"], timeout=60).stdout)))
    return next((f"does not know compute capability {gpu}" for gpu in gpus if gpu not in known), "")
