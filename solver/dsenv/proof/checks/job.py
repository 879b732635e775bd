"""One process of checks. It prints a line as each check starts, and another with its result."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import sys
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Callable

from . import launch, network
from .entry import import_as
from .explain import explain
from .gpus import take_gpus
from .lookups import Lookups
from .process import Skipped, forget_launcher, keep_bytecode_out_of_projects, leave, room_for_cpu_ranks
from .training import Setup

MARK = "dsenv-check: "


@dataclass(frozen=True)
class Check:
    """One of: `imports`, a `script`'s imports and then those, a `command`, or a framework's function that trains."""

    name: str
    imports: list[str] = field(default_factory=list)  # each is MODULE or MODULE:ATTRIBUTE
    framework: str = ""
    function: str = ""
    configs: list[dict[str, Any]] = field(default_factory=list)  # without any, it trains without DeepSpeed
    known: dict[str, str] = field(default_factory=dict)  # the reason, for each part of training that is known to fail
    ranks: int = 1
    variables: dict[str, str] = field(default_factory=dict)
    script: dict[str, Any] = field(default_factory=dict)  # the arguments of `import_as`
    command: str = ""  # for a shell. It gets no job, and runs in `folder`.
    folder: str = ""

    @property
    def is_of_a_package(self) -> bool:
        return bool(self.imports and not self.script)


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # "started", "passed", "skipped" or "failed"
    detail: str = ""
    seconds: float = 0
    gaps: list[str] = field(default_factory=list)  # what a check that passed had to leave out
    looked_for: list[str] = field(default_factory=list)  # by the process, up to the end of a check
    # The rest describes a failure.
    errors: list[str] = field(default_factory=list)  # the root cause first
    files: list[str] = field(default_factory=list)  # of the traceback, the innermost first
    modules: list[str] = field(default_factory=list)  # that the error is about
    missing: str = ""  # a module that could not be found
    needs_network: bool = False
    is_wrong_result: bool = False
    part: str = ""  # the part of training that failed, if all before it was right


def main(checks: list[dict[str, Any]], gpu: bool, seconds: int, variables: dict[str, str], hidden: list[str]) -> None:
    """Run the checks in order, and exit. One that takes over `seconds` ends the process, with its stack printed."""
    os.chdir(tempfile.mkdtemp(dir=os.getcwd()))
    forget_launcher()
    os.environ.update(variables)
    if gpu:
        with contextlib.suppress(Skipped):
            take_gpus(checks[0]["ranks"])
    lookups, output = _watch(hidden)
    for check in (Check(**fields) for fields in checks):
        _report(output, Result(check.name, "started"))
        # A rank that hangs is to speak before its launcher does.
        faulthandler.dump_traceback_later(seconds + (30 if check.framework else 0), exit=True, file=output)
        setup = Setup(check.configs, gpu, check.known, check.ranks, seconds)
        result = _run(check, partial(_start_training, check, setup, hidden) if check.framework else None)
        faulthandler.cancel_dump_traceback_later()
        _report(output, replace(result, looked_for=sorted({*result.looked_for, *lookups.names()})))
    leave(0)


def rank_main(check: dict[str, Any], setup: dict[str, Any], hidden: list[str]) -> None:
    """Train as one rank of a job that a framework's launcher has started."""
    if not setup["gpu"]:  # DeepSpeed's launcher numbers a CPU's ranks in this variable too
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    lookups, output = _watch(hidden)
    faulthandler.dump_traceback_later(setup["seconds"], exit=True, file=output)
    result = _run(Check(**check), partial(_train, Check(**check), Setup(**setup)))
    launch.end_rank(asdict(replace(result, looked_for=lookups.names())))


def _watch(hidden: list[str]) -> tuple[Lookups, int]:
    """Prepare this process for other people's code. Return what notes its imports, and a descriptor of stdout."""
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    sys.argv = ["train.py"]  # some packages parse it on import
    network.cut_off()
    keep_bytecode_out_of_projects()
    lookups = Lookups()
    sys.meta_path.insert(0, lookups)
    output = os.dup(1)  # a package may close or replace stdout
    faulthandler.enable(output, all_threads=False)
    return lookups, output


def _run(check: Check, train: Callable[[], Result] | None) -> Result:
    start = time.time()
    network.attempts.clear()
    try:
        refused = import_as(**check.script) if check.script else []
        _import_all(check.imports)
        if refused:
            raise refused[0]
        result = train() if train else Result(check.name, "passed")
    except Skipped as reason:
        return Result(check.name, "skipped", str(reason))
    except BaseException as error:  # an import may call sys.exit
        traceback.print_exc()
        result = Result(check.name, "failed", **explain(error))
    return replace(result, seconds=round(time.time() - start, 1))


def _import_all(targets: list[str]) -> None:
    for target in targets:
        name, _, attribute = target.partition(":")
        module = importlib.import_module(name)
        # dir() lists a lazy module's names without loading them. An old release may not have this one.
        if attribute in dir(module):
            getattr(module, attribute)


def _start_training(check: Check, setup: Setup, hidden: list[str]) -> Result:
    """Train through the framework's launcher, or in this process if it needs none."""
    folders = {"HF_HOME": os.path.abspath("hub"), "HF_DATASETS_CACHE": os.path.abspath("datasets")}
    os.environ.update(folders, OMP_NUM_THREADS="1", **check.variables)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if setup.configs and not setup.gpu and room_for_cpu_ranks() < setup.ranks:
        raise Skipped("/dev/shm is too small or too full for DeepSpeed's ranks on a CPU")
    launcher = _framework(check).launcher(setup)
    if not launcher:
        return _train(check, setup)
    return Result(**launch.run(launcher, {"check": asdict(check), "setup": asdict(setup), "hidden": hidden}))


def _train(check: Check, setup: Setup) -> Result:
    detail = getattr(_framework(check), check.function)(setup)
    return Result(check.name, "passed", detail, gaps=setup.gaps)


def _framework(check: Check) -> Any:
    return importlib.import_module(f"{__package__}.frameworks.{check.framework}")


def _report(output: int, result: Result) -> None:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os.write(output, f"\n{MARK}{json.dumps(asdict(result))}\n".encode())
